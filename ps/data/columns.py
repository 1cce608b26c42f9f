"""Rows as named columns. In a ragged one, rows differ in length: lists, strings or objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ragged:
    """Row i is `values[starts[i]:stops[i]]`. Like an array, it has a length and is indexed."""

    values: NDArray[Any]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    kind: str = "numbers"  # or "text", "bytes" or "objects" (pickles), whose values are bytes

    @classmethod
    def of(cls, values: NDArray[Any], lengths: NDArray[Any], kind: str = "numbers") -> "Ragged":
        offsets = _offsets(lengths)
        return cls(values, offsets[:-1], offsets[1:], kind)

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

    def joined(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """A copy of the rows' values end to end, and where each row begins and the last ends."""
        offsets = _offsets(self.lengths)
        shifts = np.repeat(self.starts - offsets[:-1], self.lengths)
        return self.values[np.arange(offsets[-1]) + shifts], offsets


Column = NDArray[Any] | Ragged  # rows come first
# A key is a role: "features", "label" or "weight". A dot and a name follow if a role has several.
Columns = Mapping[str, Column]


def role_of(key: str) -> str:
    return key.partition(".")[0]


def count_rows(columns: Columns) -> int:
    return next(map(len, columns.values()), 0)


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
