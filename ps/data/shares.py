"""Gives a worker its share of each step's batch."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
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
    find_workers: Callable[[], list[int]]  # those that have rows in it


class Shares:
    """Steps are taken in order, so that the loader can work ahead."""

    def __init__(
        self,
        loader: Loader,
        assign: Assign,
        rank: int,
        batch_size: int,
        forward_rows: int,
        seed: int,
    ) -> None:
        """A forward pass takes at most `forward_rows`."""
        self._loader = loader
        self._assign = assign
        self._rows = sum(assign.rows)
        self._rank = rank
        self._batch_size = batch_size
        self._forward_rows = forward_rows
        self._seed = seed
        self.span = span = Span(*assign.spans[rank])
        self._order_of = partial(EpochOrder, assign.rows, assign.windows, span, batch_size, seed)
        self._order: EpochOrder | None = None
        self._upcoming: Iterator[Batch] = iter(())
        self.seconds = 0.0  # spent waiting for batches

    def take(self, epoch: int, step: int) -> Share:
        if self._batch_size == ALL_ROWS:
            self._upcoming = self._loader.in_order(True, self.span, self._forward_rows, seed=0)
            rows = len(self._places[self._rank])
            return Share(epoch, step, self._batches(rows), rows, self._rows, list)
        if self._order is None or self._order.epoch != epoch:
            self._order = self._order_of(epoch, self._loader.rows_before(self.span))
            self._upcoming = self._loader.batches(self._requests(self._order, step))
        own = self._order.rows(step)
        rows, count = len(own.rows), partial(self._order.count, own)

        def find_workers() -> list[int]:
            return [rank for rank, places in enumerate(self._places) if count(places)]

        return Share(epoch, step, self._batches(rows), rows, count(range(self._rows)), find_workers)

    def validating(self, size: int, index: int) -> list[int]:
        """The workers that have a validation batch of this number, if each takes `size` rows."""
        return [rank for rank, places in enumerate(self._held) if len(places) > size * index]

    @cached_property
    def _places(self) -> list[range]:
        return self._divided(self._assign.rows)

    @cached_property
    def _held(self) -> list[range]:
        return self._divided(self._assign.validation_rows)

    def _divided(self, sizes: tuple[int, ...]) -> list[range]:
        return [Span(*span).rows(dict(enumerate(sizes))) for span in self._assign.spans]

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
