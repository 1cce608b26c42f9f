"""A saved model: weights as safetensors, beside its description."""

import hashlib
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from torch import Tensor, nn

from ps import SettingsError, StorageError
from ps.data.feed import Collate
from ps.messages import Payload
from ps.model.copies import build_model
from ps.state.checkpoint import CODE, DESCRIPTION, checksum
from ps.state.packing import pack, unpack
from ps.state.progress import Progress, Record
from ps.state.storage import Folder
from ps.tensors.files import map_safetensors, stream_safetensors
from ps.torch_internals import plain_name
from spark_jobs.scoring.description import Description, ModelSource, TrainedModel, describe, revive
from spark_jobs.scoring.weights import Rest, put_state, split_state

WEIGHTS = "model.safetensors"
REST = "state.safetensors"

log = logging.getLogger("psmesh")


def save(trained: TrainedModel, folder: Folder) -> None:
    """Saves a model over any that is there. The description, with the checksums, goes last."""
    tensors, rest = split_state(trained.model)
    description, code = describe(trained, rebuilt=bool(trained.builder and not rest.unstored))
    digest, checksums = hashlib.sha256(), description.checksums
    folder.write(WEIGHTS, _digesting(stream_safetensors(tensors), digest.update))
    checksums[WEIGHTS] = digest.hexdigest()
    optional = {REST: pack(tuple(rest)) if any(rest) else None, CODE: code}
    for name, content in optional.items():
        if content:
            folder.write(name, content)
            checksums[name] = checksum(content)
    folder.write(DESCRIPTION, description.encode())
    for name in optional.keys() - checksums.keys():
        folder.delete(name)


def holds(folder: Folder, history: list[Record]) -> bool:
    """Is there a whole model in `folder`, from the run that has this history?"""
    try:
        found = describe_stored(folder)
        if msgspec.json.encode(found.history) != msgspec.json.encode(history):
            return False
        for name in found.checksums:
            deque(_checked(folder, name, found), maxlen=0)
    except (SettingsError, StorageError):
        return False
    return True


def is_as_far(folder: Folder, progress: Progress) -> bool:
    """Is the model in `folder` from this point of its run, or from a later one?"""
    return len(describe_stored(folder).history) >= len(progress.history) + (not progress.is_closed)


def read(folder: Folder) -> tuple[Description, dict[str, Tensor], Rest]:
    """All but the code."""
    found = describe_stored(folder)
    weights = {plain_name(name): each for name, each in _map_weights(folder, found).items()}
    rest = Rest({}, {}, {}, [], {})
    if REST in found.checksums:
        rest = Rest(*unpack(b"".join(_checked(folder, REST, found))))
    weights |= {name: weights[first] for name, first in rest.tied.items()}
    return found, weights, rest


def load(
    folder: Folder, model: ModelSource | None, collate: Collate | None, loss: Any
) -> TrainedModel:
    found, weights, rest = read(folder)
    if rest.unstored and model is not None:
        log.warning(
            "%s is stored only with the model's code, so it stays as it is in the model given",
            ", ".join(rest.unstored),
        )

    def read_code() -> bytes:
        return b"".join(_checked(folder, CODE, found))

    def build(source: Any, is_hollow: bool) -> nn.Module:
        for name, parameter in source.named_parameters() if is_hollow else ():
            parameter.data = weights[plain_name(name)]
        built = build_model(source, found.usage.seed).eval()
        put_state(built, weights, rest, trusted=model is None)
        return built

    reader = read_code if CODE in found.checksums else None
    return revive(found, folder, reader, build, (model, collate, loss))


def _digesting(pieces: Iterable[Payload], update: Callable[[Payload], None]) -> Iterator[Payload]:
    for piece in pieces:
        update(piece)
        yield piece


def _checked(folder: Folder, name: str, found: Description) -> Iterator[Payload]:
    if name not in folder.names():
        raise StorageError(f"{folder / name} is missing")
    digest = hashlib.sha256()
    yield from _digesting(folder.stream(name), digest.update)
    if digest.hexdigest() != found.checksums.get(name):
        raise StorageError(f"{folder / name} is damaged")


def _map_weights(folder: Folder, found: Description) -> dict[str, Tensor]:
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


def describe_stored(folder: Folder) -> Description:
    if (data := folder.read(DESCRIPTION)) is None:
        raise SettingsError(
            f"{folder} holds no saved model, run or checkpoint: it has no {DESCRIPTION}"
        )
    return Description.decode(data, folder)
