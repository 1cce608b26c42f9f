"""Tables that no process holds whole, and finding all the tables of a model."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ps.errors import SettingsError
from ps.tables.origin import Origin
from ps.tables.remote import Remote, veil_nested
from ps.torch_internals import as_plain_tensors

Layer = nn.Embedding | nn.EmbeddingBag


class _Large(nn.Module):
    weight: Tensor
    padding_idx: int | None

    def __init__(self, num_embeddings: int, embedding_dim: int, *args: Any, **options: Any) -> None:
        if not options.pop("sparse", True):
            raise SettingsError(f"ps.{type(self).__name__} always has sparse gradients")
        like = torch.empty(0, dtype=options.pop("dtype", None), device=options.pop("device", None))
        shape = num_embeddings, embedding_dim
        super().__init__(*shape, *args, **options, sparse=True, device="meta")
        _check_options(f"a ps.{type(self).__name__}", self)
        if self.weight.is_meta:  # else it was given its rows
            trained = self.weight.requires_grad
            self.weight = Remote(shape, like, Origin(0, 1, True, 0, self.padding_idx))
            nn.init.normal_(self.weight.requires_grad_(trained))
        self.register_forward_pre_hook(veil_nested, with_kwargs=True)

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        """Unlike torch's, it gives a table that trains."""
        defaults = {"sparse": True} | ({} if len(args) > 1 else {"freeze": False})
        return super().from_pretrained(*args, **defaults | options)  # type: ignore[misc]

    def _fill_padding_idx_with_zero(self) -> None:
        if not isinstance(self.weight, Remote) and self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the given tensor's memory, which may be a file's. The weight stays one object, as
        other layers may be tied to it."""
        given = state.get(f"{prefix}weight")
        if given is None or given.shape != self.weight.shape:
            super()._load_from_state_dict(state, prefix, *rest)
        elif isinstance(given, Remote):
            _swap(self.weight, given.__deepcopy__({}))
        elif isinstance(self.weight, Remote):
            _swap(self.weight, nn.Parameter(given.detach().to(self.weight.dtype)))
        else:
            self.weight.data = given.detach().to(self.weight.dtype)


def _swap(weight: Tensor, other: Tensor) -> None:
    with as_plain_tensors():
        torch.utils.swap_tensors(weight, other)


class Embedding(_Large, nn.Embedding):
    """An `nn.Embedding(sparse=True)` whose rows are made on the servers, and then mapped."""


class EmbeddingBag(_Large, nn.EmbeddingBag):
    """An `nn.EmbeddingBag(sparse=True)` whose rows are made on the servers, and then mapped."""


def find_tables(model: nn.Module) -> dict[str, list[Layer]]:
    """By the weight's name: the layers that share it.

    A weight that is tied to a layer of another kind gets dense gradients, and so is no table.
    """
    users: defaultdict[int, list[nn.Module]] = defaultdict(list)
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False):
            users[id(parameter)].append(layer)
    tables = {}
    for name, parameter in model.named_parameters():
        layers = users[id(parameter)]
        sparse = [each for each in layers if isinstance(each, Layer) and each.sparse]
        sparse = [each for each in sparse if each.weight is parameter]
        if len(sparse) == len(layers):
            tables[name] = sparse
        elif is_large(sparse):
            raise SettingsError(f"{name} is a ps.Embedding, and cannot be tied to a dense layer")
    return tables


def is_large(layers: list[Layer]) -> bool:
    return any(isinstance(layer, _Large) for layer in layers)


def large_tables(model: nn.Module) -> dict[str, nn.Parameter]:
    """Their weights are never copied."""
    found = find_tables(model)
    return {name: model.get_parameter(name) for name in found if is_large(found[name])}


def _check_options(name: str, layer: nn.Module) -> None:
    refused = [option for option in ("max_norm", "scale_grad_by_freq") if getattr(layer, option)]
    for option in refused + ["mode='max'"] * (getattr(layer, "mode", None) == "max"):
        raise SettingsError(f"{option} cannot be used with a sparse table, such as {name}")


def stand_in(name: str, layers: list[Layer]) -> Remote:
    for layer in layers:
        _check_options(name, layer)
    weight = layers[0].weight
    origin = weight.origin if isinstance(weight, Remote) else None
    remote = Remote(weight.shape, torch.empty(0, dtype=weight.dtype), origin)
    remote.label = f"the table {name}"
    return remote


def put_tables(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """With no copy."""
    found = find_tables(model)
    for name, values in weights.items():
        parameter = values if isinstance(values, Remote) else nn.Parameter(values)
        for layer in found[name]:
            layer.weight = parameter
