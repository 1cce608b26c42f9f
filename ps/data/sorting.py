"""Sorts any number of rows by their hashes, in bounded memory."""

import pickle
import tempfile
from collections.abc import Iterator

import numpy as np

from ps.data.columns import Columns, count_bytes, join_rows, take_rows
from ps.tensors.hashing import Hashes

SORT_BYTES = 64 << 20  # held at once
_PIECE_BYTES = 4 << 20
_BITS = 6  # of the hash, by which spilled rows are divided


class Sorter:
    """Rows that do not fit in memory go to a file, in buckets by the next bits of their hashes.
    Each bucket is then sorted in the same way."""

    def __init__(self, directory: str | None, shift: int = 64) -> None:
        """All hashes agree in the bits from `shift` up."""
        self._directory = directory
        self._shift = max(0, shift - _BITS)
        self._held: list[tuple[Hashes, Columns]] = []
        self._bytes = 0
        self._file = tempfile.SpooledTemporaryFile(1, dir=directory)  # noqa: SIM115
        self._buckets: dict[int, list[int]] = {}  # where the pieces of each lie in the file
        self._ends: set[int] = set()  # the least and the greatest hash of each spill

    def add(self, hashes: Hashes, columns: Columns) -> None:
        self._held.append((hashes, columns))
        self._bytes += hashes.nbytes + count_bytes(columns)
        if self._bytes > SORT_BYTES:
            self._spill()

    def drain(self) -> Iterator[Columns]:
        """Yields all rows in order, a piece at a time."""
        with self._file:
            if not self._buckets:
                yield from (columns for _, columns in self._sorted())
                return
            self._spill()
            for _, places in sorted(self._buckets.items()):
                if len(self._ends) == 1:  # all rows are equal
                    yield from (self._read(place)[1] for place in places)
                    continue
                inner = Sorter(self._directory, self._shift)
                for place in places:
                    inner.add(*self._read(place))
                yield from inner.drain()

    def _sorted(self) -> Iterator[tuple[Hashes, Columns]]:
        """Yields the held rows in order, and lets go of them."""
        if not self._held:
            return
        hashes = np.concatenate([hashes for hashes, _ in self._held])
        columns = join_rows([columns for _, columns in self._held])
        pieces, self._held, self._bytes = -(-self._bytes // _PIECE_BYTES), [], 0
        for order in np.array_split(np.argsort(hashes), min(pieces, len(hashes))):
            yield hashes[order], take_rows(columns, order)

    def _spill(self) -> None:
        for hashes, columns in self._sorted():
            self._ends = {*sorted(self._ends)[:2], int(hashes[0]), int(hashes[-1])}
            buckets, starts = np.unique(hashes >> np.uint64(self._shift), return_index=True)
            for bucket, start, stop in zip(buckets, starts, [*starts[1:], None], strict=True):
                piece = join_rows([{key: column[start:stop] for key, column in columns.items()}])
                self._buckets.setdefault(int(bucket), []).append(self._file.tell())
                pickle.dump((hashes[start:stop], piece), self._file, protocol=5)

    def _read(self, place: int) -> tuple[Hashes, Columns]:
        self._file.seek(place)
        piece: tuple[Hashes, Columns] = pickle.load(self._file)
        return piece
