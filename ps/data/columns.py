"""Rows as named columns. In a ragged one, rows differ in length: lists, strings or objects."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.tensors.hashing import Hashes, factors, hash_rows, mix, sum_rows

_LONG_ROW = 200  # values, from which it is quicker to copy a row at a time


@dataclass(frozen=True)
class Ragged:
    """Row i is `values[starts[i]:stops[i]]`. Like an array, it has a length and is indexed."""

    values: NDArray[Any]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    # "numbers"; or "text", "bytes" or "objects" (pickles), whose values are bytes; or "sparse",
    # whose values have the fields `index` and `value`, and stand for rows of `width` numbers.
    kind: str = "numbers"
    width: int = 0

    @classmethod
    def of(
        cls, values: NDArray[Any], lengths: NDArray[Any], kind: str = "numbers", width: int = 0
    ) -> "Ragged":
        offsets = _offsets(lengths)
        return cls(values, offsets[:-1], offsets[1:], kind, width)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Ragged":
        return replace(self, starts=self.starts[rows], stops=self.stops[rows])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        bounds = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return (self.values[start:stop] for start, stop in bounds)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.stops - self.starts

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) * self.values.itemsize + self.stops.nbytes

    def joined(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """A copy of the rows' values end to end, and where each row begins and the last ends."""
        offsets = _offsets(self.lengths)
        if offsets[-1] > _LONG_ROW * len(self):
            return np.concatenate(list(self)), offsets
        shifts = np.repeat(self.starts - offsets[:-1], self.lengths)
        return self.values.take(np.arange(offsets[-1]) + shifts), offsets


Column = NDArray[Any] | Ragged  # rows come first
# A key is a role: "features", "label" or "weight". A dot and a name follow if a role has several.
Columns = Mapping[str, Column]


def role_of(key: str) -> str:
    return key.partition(".")[0]


def count_rows(columns: Columns) -> int:
    return next(map(len, columns.values()), 0)


def count_bytes(columns: Columns) -> int:
    return sum(column.nbytes for column in columns.values())


def row_shape(column: Column) -> tuple[int, ...]:
    if isinstance(column, Ragged):
        return (column.width,) if column.width else ()
    return column.shape[1:]


def take_rows(columns: Columns, rows: NDArray[np.int64]) -> Columns:
    return {k: c[rows] if isinstance(c, Ragged) else c.take(rows, 0) for k, c in columns.items()}


def join_rows(parts: Sequence[Columns]) -> Columns:
    """Copies the parts end to end."""
    return {key: _join([part[key] for part in parts]) for key in parts[0]}


def sparse_rows(
    count: int, width: int, rows: NDArray[Any], indices: NDArray[Any], values: NDArray[Any]
) -> Ragged:
    """A column of `count` sparse rows, from entries in any order."""
    order = np.argsort(rows, kind="stable")
    entries = np.empty(len(values), [("index", np.int32), ("value", values.dtype)])
    entries["index"], entries["value"] = indices[order], values[order]
    return Ragged.of(entries, np.bincount(rows, minlength=count), "sparse", width)


def densify(column: Column) -> Column:
    if not isinstance(column, Ragged) or column.kind != "sparse":
        return column
    entries, _ = column.joined()
    dense = np.zeros((len(column), column.width), entries["value"].dtype)
    dense[np.repeat(np.arange(len(column)), column.lengths), entries["index"]] = entries["value"]
    return dense


def fingerprints(columns: Columns) -> Hashes:
    """Hashes each row. Checkpoints store sums of these, so this is part of their format."""
    hashes = np.zeros(count_rows(columns), np.uint64)
    for _, column in sorted(columns.items()):
        hashes = mix(hashes + _fingerprints(column))
    return hashes


def _fingerprints(column: Column) -> Hashes:
    if not isinstance(column, Ragged):
        flat = np.ascontiguousarray(column).reshape(len(column), math.prod(column.shape[1:]))
        return hash_rows(flat.view(np.uint32))
    if column.kind != "sparse":
        digests = (hashlib.blake2b(row.data, digest_size=8).digest() for row in column)
        return np.frombuffer(b"".join(digests), np.uint64)
    entries, offsets = column.joined()  # zeros add nothing, so the hash is that of the dense row
    words = np.ascontiguousarray(entries["value"])[:, None].view(np.uint32)
    places = entries["index"].astype(np.int64)[:, None] * words.shape[1] + np.arange(words.shape[1])
    return sum_rows((words * factors(places)).sum(1, dtype=np.uint64), offsets)


def _join(parts: list[Any]) -> Column:
    if not isinstance(first := parts[0], Ragged):
        return np.concatenate(parts)
    values = np.concatenate([part.joined()[0] for part in parts])
    return Ragged.of(values, np.concatenate([p.lengths for p in parts]), first.kind, first.width)


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
