"""The training loop of one worker."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ps.errors import TrainingError
from ps.messages import Gauge, Push, Tally, Train
from ps.plan.model import Plan
from ps.recipe import Recipe
from ps.tables.lookups import Lookups
from ps.tables.rows import Ids, Values
from ps.worker.batches import Batches, step_seed, steps_per_epoch
from ps.worker.buffers import Buffers
from ps.worker.forward import Forward
from ps.worker.graph import check_gradient, check_leaves
from ps.worker.metrics import Scores
from ps.worker.replica import Replica
from ps.worker.spool import Partition


class Servers(Protocol):
    """All that a worker knows of the mesh."""

    def push(self, push: Push, gradient: Values | None) -> None: ...

    def fetch(self, table: int, ids: Sequence[Ids]) -> Tensor:
        """A table's rows, given each owner's numbers for them."""

    def pull(self, clock: float) -> Iterator[tuple[int, Tensor]]:
        """Shards and their weights as they arrive, until every shard's clock has reached this."""

    def unsent(self, shard: int) -> Tensor | None:
        """What a codec has held back of this worker's pushes, if it `keeps_unsent`."""

    keeps_unsent: bool
    clock: int  # as of the last pull: every worker had pushed for so many steps


class Worker:
    """Lives as long as its node. `join` starts it on a generation.

    This one is `sync`. Other modes change what follows the forward passes: `_finish_step`.
    """

    def __init__(
        self, recipe: Recipe, partition: Partition, rank: int, device: torch.device
    ) -> None:
        self._recipe = recipe
        self._partition = partition
        self._rank = rank
        self._device = device
        self._model = recipe.model.to(device)
        recipe.objective.to(device)
        self._forward = Forward(self._model, device)
        self._buffers = Buffers(self._model)
        self._joined = self._graph_checked = False
        self.tally = Tally()
        self._gauges: dict[str, Gauge] = {}
        self._data_seconds = 0.0
        self.step = 0  # of the run: how many are done

    def join(
        self,
        plan: Plan,
        rows: Sequence[int],
        servers: Servers,
        state: Mapping[str, Any],
        total_steps: int,
    ) -> None:
        if self._joined:
            self._replica.close()
        lookups = Lookups(self._model, plan, self._rank, servers.fetch, self._device)
        overlap = self._recipe.mesh.overlap
        self._replica: Replica = Replica(self._model, plan, self._rank, overlap, lookups)
        self._joined = True
        self._plan = plan
        self._rows = rows
        self._servers = servers
        self._batches: Batches | None = None
        self.take_readings()
        self._restore(state, total_steps)

    def _restore(self, state: Mapping[str, Any], total_steps: int) -> None:
        self._buffers.load(state.get("buffers", {}), self._device)
        self.tally = Tally(*state.get("tally", ()))

    def state(self) -> dict[str, Any]:
        return {"buffers": self._buffers.changed(), "tally": msgspec.structs.astuple(self.tally)}

    def take_readings(self) -> tuple[dict[str, Gauge], float]:
        """The gauges, and the seconds spent fetching rows, since the last call."""
        taken = self._gauges, self._data_seconds
        self._gauges, self._data_seconds = {}, 0.0
        return taken

    def observe(self, score: float) -> None:
        """An epoch's score, for a worker that runs a scheduler."""

    def pull(self, clock: float) -> None:
        self._expect(clock)
        self._replica.arrivals.finish()

    def _expect(self, clock: float) -> None:
        """Weights enter the model only so: before their use, and never during backward."""

        def incoming() -> Iterator[int]:
            for shard, weights in self._servers.pull(clock):
                self._take(shard, weights)
                yield shard

        self._replica.arrivals.expect(incoming())

    def _take(self, shard: int, weights: Tensor) -> None:
        self._replica.write(shard, weights)

    def train(self, leg: Train) -> dict[str, Tensor] | None:
        """Returns the changed buffers if the leg ends its epoch."""
        recipe = self._recipe
        if self._batches is None or self._batches.epoch != leg.epoch:
            self._batches = Batches(
                self._rows, self._rank, recipe.batch_size, recipe.seed, leg.epoch
            )
        if leg.start == 0:
            self.tally = Tally()
        self.step = leg.base + leg.start
        self._model.train()
        for step in range(leg.start, leg.stop):
            self._seed(leg.epoch, step)
            self._finish_step(*self._forward_passes(self._batches, step), leg)
        ended = leg.stop == steps_per_epoch(sum(self._rows), recipe.batch_size)
        return self._buffers.changed() if ended else None

    @torch.no_grad()
    def validate(self, buffers: Mapping[str, Tensor]) -> bytes:
        self._buffers.load(buffers, self._device)
        self._model.eval()
        self._seed(0, self.step)
        scores = Scores(self._recipe.objective, self._recipe.metrics)
        spool = self._partition.validation
        size = min(self._recipe.forward_rows, -(-self._recipe.batch_size // len(self._rows)))
        for start in range(0, len(spool), size):
            scores.add(*self._forward(spool.take(slice(start, start + size))))
        return scores.packed()

    def _forward_passes(self, batches: Batches, step: int) -> tuple[Tensor | None, float]:
        """The loss whose backward pass completes the share's mean gradient, and its weight."""
        replica, objective = self._replica, self._recipe.objective
        rows = batches.rows(step)
        # A summed loss is its mean times the rows of the whole batch.
        scale = batches.whole_size(step) if objective.summed else 1
        replica.clear_gradients()
        loss: Tensor | None = None
        summed = total = 0.0
        for micro_batch in self._split(rows):
            if loss is not None:
                loss.backward()
            began = time.perf_counter()
            columns = self._partition.training.take(micro_batch)
            self._data_seconds += time.perf_counter() - began
            output, label, row_weights = replica.arrivals.run(partial(self._forward, columns))
            mean, weight = objective(output, objective.match(output, label), row_weights)
            if not weight:
                loss = None
                continue
            value = self._checked(mean, batches.epoch, step)
            if total:  # keep the gradients so far a share of the mean over all rows so far
                replica.scale_gradients(total / (total + weight))
            summed += value * weight
            total += weight
            factor = scale * weight / total
            loss = mean if factor == 1 else mean * factor
        replica.arrivals.finish()
        old = self.tally
        self.tally = Tally(old.rows + len(rows), old.loss + summed, old.weight + total)
        return loss, total

    def _checked(self, loss: Tensor, epoch: int, step: int) -> float:
        check_gradient(loss)
        if not self._graph_checked:
            check_leaves(loss, self._model)
            self._graph_checked = True
        if not math.isfinite(value := loss.item()):
            raise TrainingError(
                f"the loss became {value} in epoch {epoch}, step {step + 1}: lower the learning "
                "rate, set clip_norm, or look for extreme values in the data"
            )
        return value

    def _finish_step(self, loss: Tensor | None, weight: float, leg: Train) -> None:
        """Counts the step before any wait, so that the coordinator sees who is behind."""
        self._push_gradients(loss, weight)
        self.step += 1
        self._expect(self.step)

    def _push_gradients(self, loss: Tensor | None, weight: float, last: bool = False) -> None:
        def push(shard: int, gradient: Values | None, unused: tuple[int, ...]) -> None:
            self._servers.push(Push(shard, self.step, weight, unused, last=last), gradient)

        if weight:
            self._replica.backward(loss, push)
        else:
            for shard in range(len(self._plan.owners)):
                push(shard, None, ())

    def _split(self, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        passes = -(-len(rows) // self._recipe.forward_rows)
        return np.array_split(rows, passes) if passes > 1 else [rows] * passes

    def _seed(self, epoch: int, step: int) -> None:
        seed = step_seed(self._recipe.seed, epoch, step, self._rank)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
