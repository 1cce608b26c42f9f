"""A partition's rows on local disk, so that memory stays flat and every epoch reads them fast."""

import hashlib
import math
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ps.data.columns import Column, Columns, Ragged, count_rows
from ps.messages import RowCounts
from ps.tensors.seeding import mix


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
        return {
            key: column[places] if isinstance(column, Ragged) else column.take(places, axis=0)
            for key, column in self._columns.items()
        }


@dataclass(frozen=True)
class Partition:
    training: Spool
    validation: Spool
    counts: RowCounts


def spool_partition(chunks: Iterable[Chunk], directory: str | None = None) -> Partition:
    with ExitStack() as files:
        writers = [_Writer(files, directory), _Writer(files, directory)]
        skipped = 0
        for chunk in chunks:
            writers[chunk.validation].append(chunk.columns)
            skipped += chunk.skipped
        training, validation = (writer.finish() for writer in writers)
    counts = RowCounts(
        rows=len(training),
        validation_rows=len(validation),
        skipped=skipped,
        fingerprint=(training.fingerprint + 3 * validation.fingerprint) % 2**64,
        shapes={key: shape for writer in writers for key, shape in writer.shapes().items()},
    )
    return Partition(training, validation, counts)


class _Writer:
    """Appends rows to a file for each column. The files are unnamed, and so never left behind."""

    def __init__(self, stack: ExitStack, directory: str | None) -> None:
        self._stack = stack
        self._directory = directory
        self._hashes = [np.empty(0, np.uint64)]
        self._files: dict[str, _ColumnFile] = {}

    def append(self, columns: Columns) -> None:
        if not count_rows(columns):
            return
        hashes = np.zeros(count_rows(columns), np.uint64)
        for key, column in sorted(columns.items()):
            if key not in self._files:
                file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
                self._files[key] = _ColumnFile(file, column)
            hashes = mix(hashes + self._files[key].append(column))
        self._hashes.append(hashes)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: file.shape for key, file in self._files.items()}

    def finish(self) -> Spool:
        columns = {key: file.mapped() for key, file in self._files.items()}
        return Spool(columns, np.concatenate(self._hashes))


class _ColumnFile:
    def __init__(self, file: IO[bytes], like: Column) -> None:
        self._file = file
        self._kind = like.kind if isinstance(like, Ragged) else None
        values = like.values if isinstance(like, Ragged) else like
        self._dtype = values.dtype
        self._count = 0  # of items of this shape
        self.shape: tuple[int, ...] = values.shape[1:]
        self._lengths: list[NDArray[np.int64]] = []

    def append(self, column: Column) -> NDArray[np.uint64]:
        """Writes the rows, and returns a hash of each."""
        if isinstance(column, Ragged):
            self._file.writelines(row.data for row in column)
            self._lengths.append(column.lengths)
            self._count += int(column.lengths.sum())
            digests = (hashlib.blake2b(row.data, digest_size=8).digest() for row in column)
            return np.frombuffer(b"".join(digests), np.uint64)
        column = np.ascontiguousarray(column)
        self._file.write(column.data)
        self._count += len(column)
        return _hash_rows(column)

    def mapped(self) -> Column:
        self._file.flush()
        shape = self._count, *self.shape
        values = np.empty(0, self._dtype)
        if self._count:  # an empty file cannot be mapped
            values = np.asarray(np.memmap(self._file, self._dtype, "r", shape=shape))
        if self._kind is None:
            return values
        return Ragged.of(values, np.concatenate(self._lengths), self._kind)


def _hash_rows(column: NDArray[Any]) -> NDArray[np.uint64]:
    """Hashes each row. Checkpoints store sums of these, so this is part of their format."""
    words = column.reshape(len(column), math.prod(column.shape[1:])).view(np.uint32)
    factors = mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes: NDArray[np.uint64] = np.einsum("ij,j->i", words, factors)
    return hashes
