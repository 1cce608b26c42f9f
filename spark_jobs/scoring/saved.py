"""A saved model: weights as safetensors, and all else as JSON. Code, if needed, lies apart."""

import copy
import hashlib
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from torch import Tensor, nn

from ps import SettingsError, StorageError
from ps.mapping import map_safetensors, stream_safetensors
from ps.messages import Payload
from ps.modules import build_model, skeleton
from ps.passes.feed import Collate
from ps.passes.losses import Objective
from ps.shipping import pickle_code, unpickle_code
from ps.state.checkpoint import checksum
from ps.state.progress import Record
from ps.state.storage import Folder
from spark_jobs.columns.inputs import Inputs, name_label
from spark_jobs.scoring.builders import Builder, import_name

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
    collated: bool = False


@dataclass
class Trained:
    model: nn.Module
    usage: Usage
    objective: Objective | None  # None if it was code that has not been loaded
    metrics: dict[str, Any]
    builder: Builder | None
    history: list[Record]
    collate: Collate | None = None  # likewise None if it has not been loaded
    memos: dict[str, Any] = field(default_factory=dict)  # of work that scoring need not repeat


class _Version(msgspec.Struct):
    format: int


class _Description(_Version):
    usage: Usage
    loss: str | None
    metrics: dict[str, str]
    builder: Builder | None
    history: list[Record]
    checksums: dict[str, str]
    collate: str | None = None  # its import path


def save(trained: Trained, folder: Folder) -> None:
    """Replaces a model that is there. The description goes last, and holds the checksums."""
    objective, collate, code = trained.objective, Builder.of(trained.collate), None
    named = {name: metric for name, metric in trained.metrics.items() if isinstance(metric, str)}
    unnamed = (objective and not objective.name) or (trained.collate and not collate)
    if not trained.builder or unnamed or named != trained.metrics:
        hollow = None if trained.builder else _hollow(trained.model)
        loss = objective and (objective.name or objective.function)
        code = pickle_code((hollow, loss, trained.metrics, trained.collate))
    # Tied weights stand under each of their names, as `load_state_dict` expects.
    tensors = {k: v for k, v in trained.model.state_dict().items() if isinstance(v, Tensor)}
    digest = hashlib.sha256()
    folder.write(WEIGHTS, _digesting(stream_safetensors(tensors), digest.update))
    checksums = {WEIGHTS: digest.hexdigest()}
    if code:
        folder.write(CODE, code)
        checksums[CODE] = checksum(code)
    description = _Description(
        format=FORMAT,
        usage=trained.usage,
        loss=objective.name if objective else None,
        metrics=named,
        builder=trained.builder,
        history=trained.history,
        checksums=checksums,
        collate=collate.path if collate else None,
    )
    folder.write(DESCRIPTION, msgspec.json.format(msgspec.json.encode(description)))
    if not code:
        folder.delete(CODE)


def load(
    folder: Folder,
    model: nn.Module | Callable[[], nn.Module] | None,
    collate: Collate | None,
    loss: Any,
) -> Trained:
    found = _describe(folder)
    if collate is not None and not found.usage.collated:
        raise SettingsError(f"the model in {folder} was trained without collate: leave it out")
    weights = _map_weights(folder, found)
    metrics: dict[str, Any] = found.metrics
    stored_loss: Any = found.loss
    if model is None and CODE in found.checksums:
        code = b"".join(_checked(folder, CODE, found))
        model, stored_loss, metrics, *rest = unpickle_code(code, ())
        collate = collate or next(iter(rest), None)  # the earliest models have no entry for it
        for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
            parameter.data = weights[name]
    elif model is None and collate is None and found.collate:
        collate = import_name(found.collate)
    source = found.builder if model is None else model
    if source is None:
        raise StorageError(f"{folder} does not say how to build its model: pass model=")
    built = build_model(source, found.usage.seed).eval()
    _put_weights(built, weights, folder)
    loss, inputs = stored_loss if loss is None else loss, found.usage.inputs
    label = name_label({key: each.columns for key, each in inputs.items()})
    objective = None if loss is None else Objective(loss, label, "weight" in inputs)
    builder = Builder.of(source)
    return Trained(built, found.usage, objective, metrics, builder, found.history, collate)


def _digesting(pieces: Iterable[Payload], update: Callable[[Payload], None]) -> Iterator[Payload]:
    for piece in pieces:
        update(piece)
        yield piece


def _checked(folder: Folder, name: str, found: _Description) -> Iterator[Payload]:
    if name not in folder.names():
        raise StorageError(f"{folder / name} is missing")
    digest = hashlib.sha256()
    yield from _digesting(folder.stream(name), digest.update)
    if digest.hexdigest() != found.checksums.get(name):
        raise StorageError(f"{folder / name} is damaged")


def _map_weights(folder: Folder, found: _Description) -> dict[str, Tensor]:
    """A file that is not on this host is copied here first."""
    pieces = _checked(folder, WEIGHTS, found)
    try:
        if path := (folder / WEIGHTS).local_path:
            deque(pieces, maxlen=0)
            with open(path, "rb") as file:
                return map_safetensors(file)
        with tempfile.TemporaryFile() as copied:
            copied.writelines(pieces)
            copied.flush()
            return map_safetensors(copied)
    except OSError as error:
        raise StorageError(f"cannot map {folder / WEIGHTS}: {error}") from None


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
