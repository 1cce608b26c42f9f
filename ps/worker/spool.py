"""A partition's rows on local disk, so that memory stays flat and every epoch reads them fast."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ps.hashing import mix
from ps.messages import Census

Columns = Mapping[str, NDArray[Any]]  # "features", "label" and perhaps "weight"; rows come first


@dataclass(frozen=True)
class Chunk:
    """Some rows, as a node's source yields them."""

    columns: Columns
    validation: bool = False
    skipped: int = 0  # invalid rows that the source left out


class Spool:
    """Rows in an order that follows from their content, since Spark's can differ on a refetch."""

    def __init__(self, columns: Columns, hashes: NDArray[np.uint64]) -> None:
        self._columns = columns
        self._order = np.argsort(hashes, kind="stable")
        self.fingerprint = int(hashes.sum(dtype=np.uint64))

    def __len__(self) -> int:
        return len(self._order)

    def take(self, rows: NDArray[np.int64] | slice) -> Columns:
        places = self._order[rows]
        return {name: column.take(places, axis=0) for name, column in self._columns.items()}


@dataclass(frozen=True)
class Partition:
    training: Spool
    validation: Spool
    census: Census


def spool_partition(chunks: Iterable[Chunk], directory: str | None = None) -> Partition:
    with ExitStack() as files:
        writers = [_Writer(files, directory), _Writer(files, directory)]
        skipped = 0
        for chunk in chunks:
            writers[chunk.validation].append(chunk.columns)
            skipped += chunk.skipped
        training, validation = (writer.finish() for writer in writers)
    census = Census(
        rows=len(training),
        validation_rows=len(validation),
        skipped=skipped,
        fingerprint=(training.fingerprint + 3 * validation.fingerprint) % 2**64,
        shapes={name: shape for w in writers for name, (_, _, shape) in w.files.items()},
    )
    return Partition(training, validation, census)


class _Writer:
    """The files have no name, so they vanish with the process however it ends."""

    def __init__(self, stack: ExitStack, directory: str | None) -> None:
        self._stack = stack
        self._directory = directory
        self._hashes = [np.empty(0, np.uint64)]
        self.files: dict[str, tuple[IO[bytes], np.dtype[Any], tuple[int, ...]]] = {}

    def append(self, columns: Columns) -> None:
        if not columns or not len(columns["features"]):
            return
        hashes = np.zeros(len(columns["features"]), np.uint64)
        for name, column in sorted(columns.items()):
            column = np.ascontiguousarray(column)
            if name not in self.files:
                file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
                self.files[name] = file, column.dtype, column.shape[1:]
            self.files[name][0].write(column.data)
            hashes = mix(hashes + _hash_rows(column))
        self._hashes.append(hashes)

    def finish(self) -> Spool:
        hashes = np.concatenate(self._hashes)
        columns = {}
        for name, (file, dtype, shape) in self.files.items():
            file.flush()
            columns[name] = np.asarray(np.memmap(file, dtype, "r", shape=(len(hashes), *shape)))
        return Spool(columns, hashes)


def _hash_rows(column: NDArray[Any]) -> NDArray[np.uint64]:
    """Checkpoints store sums of these hashes, so this function is part of their format."""
    words = column.reshape(len(column), math.prod(column.shape[1:])).view(np.uint32)
    factors = mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes: NDArray[np.uint64] = np.einsum("ij,j->i", words, factors)
    return hashes
