"""One checkpoint: a folder of safetensors files, and a manifest that is written last."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

from ps.errors import SettingsError, StorageError
from ps.messages import Payload, RowCounts
from ps.plan.model import Plan
from ps.state.packing import unpack
from ps.state.parts import State
from ps.state.progress import Progress
from ps.state.storage import Folder
from ps.tables.blocks import Block
from ps.tensors.mapped import in_pieces

FORMAT = 2
MANIFEST = "manifest.json"
FIXED = "fixed.safetensors"  # frozen parameters, and the buffers as they were at the start
# What it takes to use a checkpoint as a model. Resuming reads neither.
DESCRIPTION, CODE = "model.json", "code.pickle"
SHARED = "checkpoint-files"  # beside `checkpoints`: large files that all have, named by checksum


def part_file(rank: int) -> str:
    return f"node-{rank}.safetensors"


def block_file(table: int, start: int) -> str:
    return f"table-{table}-{start}.safetensors"


def is_ours(file: str) -> bool:
    """Is this the name of a checkpoint's file, or of a draft of one?"""
    names = "|".join([FIXED, MANIFEST, DESCRIPTION, CODE])
    return bool(re.match(rf"\.?((node|table-\d+)-\d+\.safetensors|{names})", file))


def checksum(data: Payload) -> str:
    digest = hashlib.sha256()
    for piece in in_pieces(data):
        digest.update(piece)
    return digest.hexdigest()


class Manifest(msgspec.Struct, frozen=True):
    identity: dict[str, str]
    progress: Progress
    plan: Plan
    row_counts: tuple[RowCounts, ...] = msgspec.field(name="censuses")  # by slice
    checksums: dict[str, str]  # by file
    format: int = 1  # as read. It repeats the envelope's, which no checksum covers

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one row, by column."""
        return {name: shape for each in self.row_counts for name, shape in each.shapes.items()}

    def encode(self) -> bytes:
        body = msgspec.json.encode(msgspec.structs.replace(self, format=FORMAT))
        return msgspec.json.encode(_Envelope(FORMAT, checksum(body), msgspec.Raw(body)))

    @staticmethod
    def decode(data: bytes) -> "Manifest":
        try:
            envelope = msgspec.json.decode(data, type=_Envelope)
            if checksum(bytes(envelope.manifest)) != envelope.sha256:
                raise StorageError(f"{MANIFEST} fails its checksum")
            if msgspec.json.decode(envelope.manifest, type=_Version).format != envelope.format:
                raise StorageError(f"{MANIFEST} has a damaged format number")
            if envelope.format > FORMAT:
                raise SettingsError(
                    f"the checkpoint has format {envelope.format}, and this psmesh reads up to "
                    f"{FORMAT}: upgrade psmesh, or choose another run_dir"
                )
            return msgspec.json.decode(envelope.manifest, type=Manifest)
        except (UnicodeError, RecursionError, msgspec.DecodeError) as error:
            raise StorageError(f"{MANIFEST} is unreadable: {error}") from None


class _Version(msgspec.Struct):
    format: int = 1


class _Envelope(msgspec.Struct):
    format: int
    sha256: str
    manifest: msgspec.Raw


class Damaged(StorageError):
    """The checkpoint's bytes are wrong. Storage that is merely out of reach is not damage."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint | None":
        """Reads a checkpoint's manifest. None if the checkpoint was never finished."""
        data = folder.read(MANIFEST)
        try:
            return None if data is None else cls(folder, Manifest.decode(data))
        except StorageError as error:
            raise Damaged(str(error)) from None

    def fixed(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = self._load(FIXED)
        return tensors

    def state(self) -> State:
        plan = self.manifest.plan
        return State.join((self._load(part_file(rank)) for rank in range(plan.nodes)), plan)

    def blocks(self, only: int | None = None) -> Iterator[Block]:
        """Yields the blocks of all tables, or of `only` one, in order, reading each lazily."""
        found = (re.match(r"table-(\d+)-(\d+)", name) for name in self.manifest.checksums)
        for table, start in sorted((int(each[1]), int(each[2])) for each in found if each):
            if only in (None, table):
                stored = self._load(block_file(table, start))
                yield Block(table, start, *(stored if isinstance(stored, tuple) else [stored]))

    def verify(self) -> None:
        """Checks the files that `state` and `fixed` do not read."""
        for name in self.manifest.checksums:
            if name != FIXED and not name.startswith("node-"):
                self.read(name)

    def read(self, name: str) -> Payload:
        expected = self.manifest.checksums.get(name)
        data = self.folder.map(name)
        if data is None and re.fullmatch("[0-9a-f]{64}", expected or ""):
            data = (self.folder.parent.parent / SHARED).map(str(expected))
        if data is None:
            raise Damaged(f"{name} is missing")
        if checksum(data) != expected:
            raise Damaged(f"{name} fails its checksum")
        return data

    def _load(self, name: str) -> Any:
        return unpack(self.read(name))
