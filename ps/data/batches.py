"""Which rows, and which random numbers, belong to each step. All are functions of the seed."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def step_seed(seed: int, epoch: int, step: int, rank: int) -> int:
    digest = hashlib.blake2b(repr((seed, epoch, step, rank)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class EpochOrder:
    """One worker's rows for one epoch, shuffled and spread evenly over the epoch's steps.

    Rows that do not divide evenly go to the steps in turn, each worker going on where the one
    before left off. So whole batches differ by at most one row, and none is empty.
    """

    def __init__(
        self, rows: Sequence[int], rank: int, batch_size: int, seed: int, epoch: int
    ) -> None:
        self.epoch = epoch
        self._all_rows = sum(rows)
        self.steps = steps = steps_per_epoch(self._all_rows, batch_size)
        first_extra = sum(count % steps for count in rows[:rank])
        extra = (np.arange(steps) - first_extra) % steps < rows[rank] % steps
        self._bounds = np.concatenate([[0], np.cumsum(rows[rank] // steps + extra)])
        # Unlike a Generator's, RandomState's stream is the same in every NumPy release.
        bits = np.random.MT19937(step_seed(seed, epoch, -1, rank))
        self._order = np.random.RandomState(bits).permutation(rows[rank])

    def rows(self, step: int) -> NDArray[np.int64]:
        return self._order[self._bounds[step] : self._bounds[step + 1]]

    def batch_rows(self, step: int) -> int:
        """The rows of this step on all workers together."""
        return self._all_rows // self.steps + (step < self._all_rows % self.steps)
