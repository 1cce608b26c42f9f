"""A saved model: weights as safetensors, and all else as JSON. Code, if needed, lies apart."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from ps import SettingsError, StorageError
from ps.modules import build_model, skeleton
from ps.shipping import pickle_code, unpickle_code
from ps.state.checkpoint import checksum
from ps.state.progress import Record
from ps.state.storage import Folder
from ps.worker.losses import Objective
from spark_jobs.columns.inputs import Inputs
from spark_jobs.scoring.builders import Builder

FORMAT = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
CODE = "code.pickle"


class Usage(msgspec.Struct, frozen=True):
    """How to feed the model, and what its outputs mean."""

    inputs: Inputs
    outputs: str | None  # as in `Objective.outputs`
    forward_rows: int
    skip_invalid: bool
    device: str
    seed: int  # that built it: buffers which are not stored may be random


@dataclass
class Trained:
    model: nn.Module
    usage: Usage
    objective: Objective | None  # None if it was code that has not been loaded
    metrics: dict[str, Any]
    builder: Builder | None
    history: list[Record]


class _Version(msgspec.Struct):
    format: int


class _Description(_Version):
    usage: Usage
    loss: str | None
    metrics: dict[str, str]
    builder: Builder | None
    history: list[Record]
    checksums: dict[str, str]


def save(trained: Trained, folder: Folder) -> None:
    """Replaces a model that is there. The description goes last, and holds the checksums."""
    # Copies, so that tied weights stand under each of their names, as `load_state_dict` expects.
    state = trained.model.state_dict()
    tensors = {
        name: value.cpu().clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, Tensor)
    }
    files = {WEIGHTS: safetensors.torch.save(tensors, metadata={"format": "pt"})}
    objective = trained.objective
    named = {name: metric for name, metric in trained.metrics.items() if isinstance(metric, str)}
    if not trained.builder or (objective and not objective.name) or named != trained.metrics:
        hollow = None if trained.builder else _hollow(trained.model)
        loss = objective and (objective.name or objective.function)
        files[CODE] = pickle_code((hollow, loss, trained.metrics))
    description = _Description(
        FORMAT,
        trained.usage,
        objective.name if objective else None,
        named,
        trained.builder,
        trained.history,
        {name: checksum(data) for name, data in files.items()},
    )
    files[DESCRIPTION] = msgspec.json.format(msgspec.json.encode(description))
    for name, data in files.items():
        folder.write(name, data)
    if CODE not in files:
        folder.delete(CODE)


def load(folder: Folder, model: nn.Module | Callable[[], nn.Module] | None, loss: Any) -> Trained:
    found = _describe(folder)

    def read(name: str) -> bytes:
        data = folder.read(name)
        if data is None or checksum(data) != found.checksums.get(name):
            raise StorageError(f"{folder / name} is {'damaged' if data is not None else 'missing'}")
        return data

    weights = safetensors.torch.load(read(WEIGHTS))
    metrics: dict[str, Any] = found.metrics
    stored_loss: Any = found.loss
    if model is None and CODE in found.checksums:
        model, stored_loss, metrics = unpickle_code(read(CODE), ())
        for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
            parameter.data = weights[name]
    source = found.builder if model is None else model
    if source is None:
        raise StorageError(f"{folder} does not say how to build its model: pass model=")
    built = build_model(source, found.usage.seed)
    _put_weights(built, weights, folder)
    loss = stored_loss if loss is None else loss
    inputs = found.usage.inputs
    objective = None if loss is None else Objective(loss, str(inputs["label"]), "weight" in inputs)
    return Trained(built.eval(), found.usage, objective, metrics, Builder.of(source), found.history)


def _describe(folder: Folder) -> _Description:
    data = folder.read(DESCRIPTION)
    if data is None:
        hint = f"; did you mean {folder / 'model'}?" if "model" in folder.names() else ""
        raise SettingsError(f"{folder} holds no saved model: it has no {DESCRIPTION}{hint}")
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) > FORMAT:
            raise StorageError(f"{folder} has format {version}: upgrade psmesh to read it")
        return msgspec.json.decode(data, type=_Description)
    except (UnicodeError, RecursionError, msgspec.DecodeError) as error:
        raise StorageError(f"{folder / DESCRIPTION} is damaged: {error}") from None


def _hollow(model: nn.Module) -> nn.Module:
    """The model without its parameters' values, which are stored once, in the weights."""
    hollow = skeleton(model)
    for parameter in hollow.parameters():
        parameter.data = parameter.new_empty(0)
    return copy.deepcopy(hollow).cpu()


def _put_weights(model: nn.Module, weights: dict[str, Tensor], folder: Folder) -> None:
    extra = {k: v for k, v in model.state_dict().items() if not isinstance(v, Tensor)}
    try:
        model.load_state_dict({**extra, **weights})
    except RuntimeError as error:
        raise SettingsError(f"the weights in {folder} do not fit this model: {error}") from None
