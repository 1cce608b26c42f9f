"""A saved model: weights as safetensors, and all else as JSON. Code, if needed, lies apart."""

import copy
import hashlib
import logging
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import Tensor, nn

from ps import SettingsError, StorageError
from ps.data.feed import Collate
from ps.messages import Payload
from ps.model.copies import build_model, skeleton
from ps.model.shipping import pickle_code, unpickle_code
from ps.state.checkpoint import checksum
from ps.state.packing import pack, unpack
from ps.state.progress import Record
from ps.state.storage import Folder
from ps.step.losses import Objective
from ps.step.meaning import Meaning
from ps.tensors.files import map_safetensors, stream_safetensors
from spark_jobs.columns.inputs import Inputs, name_label
from spark_jobs.scoring.builders import Builder, import_name
from spark_jobs.scoring.weights import Rest, plain_name, put_state, split_state

FORMAT = 2
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
REST = "state.safetensors"
CODE = "code.pickle"
# From format 2 on, a description holds the digest of its own bytes, taken with zeros in its place.
_DIGEST = re.compile(rb'(?<="sha256": ")[0-9a-f]{64}')
_NO_DIGEST = "0" * 64

log = logging.getLogger("psmesh")


class Usage(msgspec.Struct, frozen=True):
    """How to feed the model, and what its outputs mean."""

    inputs: Inputs
    forward_rows: int
    skip_invalid: bool
    device: str
    seed: int  # that built the model, since unstored buffers may be random
    collated: bool = False
    meaning: Meaning = Meaning()


@dataclass
class TrainedModel:
    model: nn.Module
    usage: Usage
    objective: Objective | None  # None if it was code that has not been loaded
    metrics: dict[str, Any]
    builder: Builder | None
    history: list[Record]
    collate: Collate | None = None  # likewise None if it has not been loaded
    cache: dict[str, Any] = field(default_factory=dict)  # so that scoring broadcasts a model once


class _FormatNumber(msgspec.Struct):
    format: int


class _UsageV1(msgspec.Struct):
    outputs: str | None


class _DescriptionV1(msgspec.Struct):
    """All that format 1 knew of the output's meaning."""

    usage: _UsageV1


class _Description(_FormatNumber):
    usage: Usage
    loss: str | None
    metrics: dict[str, str]
    builder: Builder | None
    history: list[Record]
    checksums: dict[str, str]
    collate: str | None = None  # its import path
    sha256: str = _NO_DIGEST


def save(trained: TrainedModel, folder: Folder) -> None:
    """Saves a model over any that is there. The description, with the checksums, goes last."""
    objective, collate, code = trained.objective, Builder.of(trained.collate), None
    named = {name: metric for name, metric in trained.metrics.items() if isinstance(metric, str)}
    unnamed = (objective and not objective.name) or (trained.collate and not collate)
    tensors, rest = split_state(trained.model)
    rebuilt = trained.builder and not rest.unstored
    if not rebuilt or unnamed or named != trained.metrics:
        empty = None if rebuilt else _without_weights(trained.model)
        loss = objective and (objective.name or objective.function)
        code = pickle_code((empty, loss, trained.metrics, trained.collate))
    digest = hashlib.sha256()
    folder.write(WEIGHTS, _digesting(stream_safetensors(tensors), digest.update))
    checksums = {WEIGHTS: digest.hexdigest()}
    optional = {REST: pack(tuple(rest)) if any(rest) else None, CODE: code}
    for name, content in optional.items():
        if content:
            folder.write(name, content)
            checksums[name] = checksum(content)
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
    text = msgspec.json.format(msgspec.json.encode(description))
    folder.write(DESCRIPTION, _with_digest(text, checksum(text)))
    for name in optional.keys() - checksums.keys():
        folder.delete(name)


def holds(folder: Folder, history: list[Record]) -> bool:
    """Is there a whole model in `folder`, from the run that has this history?"""
    try:
        found = _describe(folder)
        if msgspec.json.encode(found.history) != msgspec.json.encode(history):
            return False
        for name in found.checksums:
            deque(_checked(folder, name, found), maxlen=0)
    except (SettingsError, StorageError):
        return False
    return True


def load(
    folder: Folder,
    model: nn.Module | Callable[[], nn.Module] | None,
    collate: Collate | None,
    loss: Any,
) -> TrainedModel:
    found = _describe(folder)
    if collate is not None and not found.usage.collated:
        raise SettingsError(f"the model in {folder} was trained without collate: leave it out")
    weights = {plain_name(name): each for name, each in _map_weights(folder, found).items()}
    rest, own = Rest({}, {}, {}, []), model is None
    if REST in found.checksums:
        rest = Rest(*unpack(b"".join(_checked(folder, REST, found))))
    if rest.unstored and not own:
        log.warning(
            "%s is stored only with the model's code, so it stays as it is in the model given",
            ", ".join(rest.unstored),
        )
    metrics: dict[str, Any] = found.metrics
    stored_loss: Any = found.loss
    if model is None and CODE in found.checksums:
        code = b"".join(_checked(folder, CODE, found))
        model, stored_loss, metrics, *more = unpickle_code(code, ())
        collate = collate or next(iter(more), None)  # the earliest models have no entry for it
        for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
            parameter.data = weights[plain_name(name)]
    elif model is None and collate is None and found.collate:
        collate = import_name(found.collate)
    source = found.builder if model is None else model
    if source is None:
        raise StorageError(f"{folder} does not say how to build its model: pass model=")
    built = build_model(source, found.usage.seed).eval()
    try:
        put_state(built, weights, rest, trusted=own)
    except RuntimeError as error:
        raise SettingsError(f"the weights in {folder} do not fit this model: {error}") from None
    objective = _objective(stored_loss if loss is None else loss, found.usage)
    builder = found.builder if own else Builder.of(source)
    return TrainedModel(built, found.usage, objective, metrics, builder, found.history, collate)


def _objective(loss: Any, usage: Usage) -> Objective | None:
    if loss is None:
        return None
    inputs, meaning = usage.inputs, usage.meaning
    label = name_label({key: each.columns for key, each in inputs.items()})
    objective = Objective(loss, label, "weight" in inputs)
    standing_in = objective.is_torch and "label" in inputs  # perhaps for a loss that was code
    if standing_in or meaning.classifies is None:
        meaning = replace(meaning, summed=False, ignored=objective.meaning.ignored)
    return objective.meant(replace(meaning, outputs=meaning.outputs or objective.outputs))


def _with_digest(text: bytes, digest: str) -> bytes:
    """Puts `digest` in place of the description's own, which is the last in `text`."""
    *_, found = _DIGEST.finditer(text)
    return text[: found.start()] + digest.encode() + text[found.end() :]


def _is_intact(text: bytes, version: int) -> bool:
    if not (digests := _DIGEST.findall(text)):
        return version == 1
    return bool(checksum(_with_digest(text, _NO_DIGEST)) == digests[-1].decode())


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
    """Checks the weights and maps them into memory. A remote file is first copied here."""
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
        version = msgspec.json.decode(data, type=_FormatNumber).format
        if not _is_intact(data, version):
            raise StorageError(f"{folder / DESCRIPTION} is damaged: its checksum does not match")
        if version > FORMAT:
            raise StorageError(f"{folder} has format {version}: upgrade psmesh to read it")
        found = msgspec.json.decode(data, type=_Description)
        if version == 1:
            outputs = msgspec.json.decode(data, type=_DescriptionV1).usage.outputs
            found.usage = replace(found.usage, meaning=Meaning(outputs))
        return found
    except (UnicodeError, RecursionError, msgspec.DecodeError) as error:
        raise StorageError(f"{folder / DESCRIPTION} is damaged: {error}") from None


def _without_weights(model: nn.Module) -> nn.Module:
    """The model without its parameters' values, which are stored once, in the weights."""
    empty = skeleton(model)
    for parameter in empty.parameters():
        parameter.data = parameter.new_empty(0)
    return copy.deepcopy(empty).cpu()
