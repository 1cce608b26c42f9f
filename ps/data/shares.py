"""Gives a worker its share of each step's batch."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.data.batches import EpochOrder, step_seed
from ps.data.feed import Batch
from ps.data.loader import Loader, Request
from ps.data.slices import Span
from ps.messages import Assign

ALL_ROWS = sys.maxsize  # a batch size. Such a batch is not shuffled.


class Share(NamedTuple):
    """One worker's rows of one step."""

    epoch: int
    step: int  # within the epoch
    batches: Iterator[Batch]  # one for each forward pass
    rows: int
    batch_rows: int  # of all workers together


class Shares:
    """Steps are taken in order, so that the loader can work ahead."""

    def __init__(
        self,
        loader: Loader,
        assign: Assign,
        span: Span,
        rank: int,
        batch_size: int,
        forward_rows: int,
        seed: int,
    ) -> None:
        """A forward pass takes at most `forward_rows`."""
        self._loader = loader
        self._sizes = sizes = assign.rows
        self._span = span
        self._rank = rank
        self._batch_size = batch_size
        self._forward_rows = forward_rows
        self._seed = seed
        self._order_of = partial(EpochOrder, sizes, assign.windows, span, batch_size, seed)
        self._order: EpochOrder | None = None
        self._upcoming: Iterator[Batch] = iter(())
        self.seconds = 0.0  # spent waiting for batches

    def take(self, epoch: int, step: int) -> Share:
        if self._batch_size == ALL_ROWS:
            self._upcoming = self._loader.in_order(True, self._forward_rows, seed=0)
            rows = len(self._span.rows(dict(enumerate(self._sizes))))
            return Share(epoch, step, self._batches(rows), rows, sum(self._sizes))
        if self._order is None or self._order.epoch != epoch:
            self._order = self._order_of(epoch)
            self._upcoming = self._loader.batches(self._requests(self._order, step))
        own = self._order.rows(step)
        return Share(epoch, step, self._batches(len(own.rows)), len(own.rows), own.batch_rows)

    def _batches(self, rows: int) -> Iterator[Batch]:
        for _ in range(0, rows, self._forward_rows):
            began = time.perf_counter()
            batch = next(self._upcoming)
            self.seconds += time.perf_counter() - began
            yield batch

    def _requests(self, order: EpochOrder, start: int) -> Iterator[Request]:
        """Yields one for each forward pass from step `start` to the epoch's end."""
        for step in range(start, order.steps):
            seed = step_seed(self._seed, order.epoch, step, self._rank)
            own = order.rows(step)
            for number, rows in enumerate(self._split(own.rows), 1):
                yield Request(True, seed + number, own.runs, rows, own.next_runs)

    def _split(self, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        passes = -(-len(rows) // self._forward_rows)
        return np.array_split(rows, passes) if passes > 1 else [rows] * passes
