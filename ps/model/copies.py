"""Building and copying the user's model."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ps import checks
from ps.errors import MeshError, SettingsError
from ps.tables.layers import large_tables
from ps.tables.remote import Remote
from ps.tensors.seeding import seeded
from ps.torch_internals import forward_hooks, gradient_hook_count

log = logging.getLogger("psmesh")


def build_model(model: nn.Module | Callable[[], nn.Module], seed: int) -> nn.Module:
    """A copy of `model` on the CPU, or what the function makes from `seed`."""
    original = model
    if callable(model) and not isinstance(model, nn.Module):
        with seeded(checks.integer("seed", seed, 0)):
            try:
                original = model()
            except MeshError:
                raise
            except Exception as error:
                raise SettingsError(f"the model could not be built: {error!r}") from error
    if not isinstance(original, nn.Module):
        raise SettingsError(
            f"model must be an nn.Module or a function that builds one, not {original!r}"
        )
    _check(original)
    large = large_tables(original)
    try:
        built = copy_but(original, large.values())
    except Exception as error:
        raise SettingsError(
            f"the model cannot be copied: {error}. If it uses torch.nn.utils.weight_norm or prune, "
            "use torch.nn.utils.parametrizations instead"
        ) from error
    built.zero_grad()
    return built.cpu()


def _check(model: nn.Module) -> None:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise SettingsError("a TorchScript module cannot be sent to executors: pass the plain one")
    for name, parameter in model.named_parameters():
        if gradient_hook_count(parameter):
            raise SettingsError(
                f"{name} has a gradient hook, which torch drops from every copy: register it in "
                "the model's first `forward`"
            )
    own = {id(each) for each in (*model.modules(), *model.parameters())}
    for name, layer in model.named_modules():
        hooks = forward_hooks(layer)
        for found in map(inspect.getclosurevars, filter(inspect.isfunction, hooks)):
            if not own.isdisjoint(map(id, [*found.nonlocals.values(), *found.globals.values()])):
                log.warning(
                    "a hook on %s refers to your own model, and not to the copy that trains: what "
                    "it reads there is never updated, and what it writes is lost. Make it a method",
                    name or "the model",
                )


def lazy_names(model: nn.Module) -> list[str]:
    """The parameters and buffers that have yet to take their size from a batch."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def skeleton(model: nn.Module) -> nn.Module:
    """A copy of `model` whose parameters are new objects over the same memory."""
    memo = {id(buffer): buffer for buffer in model.buffers()}
    return copy.deepcopy(model, memo | _twins(model.parameters()))


def copy_but(model: nn.Module, shared: Iterable[nn.Parameter]) -> nn.Module:
    """A copy, in which only the `shared` parameters have the original's memory."""
    blank: Any = nn.UninitializedBuffer  # torch cannot copy these
    lazy = filter(nn.parameter.is_lazy, model.buffers())
    blanks = {id(buffer): blank(dtype=buffer.dtype) for buffer in lazy}
    return copy.deepcopy(model, blanks | _twins(shared))


def _twins(parameters: Iterable[nn.Parameter]) -> dict[int, Any]:
    twins = {}
    for parameter in parameters:
        if not isinstance(parameter, Remote):  # which has no memory to share
            twins[id(parameter)] = twin = nn.Parameter(parameter.data, parameter.requires_grad)
            twin.__dict__.update(parameter.__dict__)
    return twins
