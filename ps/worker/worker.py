"""The training loop of one worker."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ps.data.batches import EpochOrder, step_seed
from ps.data.feed import Batch
from ps.data.loader import Loader, Request
from ps.data.spool import Partition
from ps.errors import TrainingError
from ps.messages import Gauge, LossSum, Push, Train
from ps.model.digests import digest_attributes, digest_tensors
from ps.model.modes import start_training
from ps.model.untrained import Entries, Untrained, read_untrained
from ps.plan.model import Plan
from ps.spec import TrainSpec
from ps.step.forward import Forward
from ps.step.metrics import Scores
from ps.step.replica import Replica
from ps.tables.lookups import Lookups
from ps.tables.rows import Ids, Values
from ps.tensors.seeding import seed_generators
from ps.worker.graph import check_gradient, check_leaves
from ps.worker.scale import LossScale
from ps.worker.watch import Watch


class Servers(Protocol):
    """All that a worker knows of the mesh."""

    def push(self, push: Push, gradient: Values | None) -> None: ...

    def fetch(self, table: int, ids: Sequence[Ids]) -> Tensor:
        """A table's rows, given each owner's numbers for them."""

    def pull(self, clock: float, take: Callable[[int, Tensor], None]) -> Iterator[int]:
        """Gives each shard's weights to `take` as they arrive, and then yields the shard, until
        every shard's clock has reached this."""

    def unsent(self, shard: int) -> Tensor | None:
        """What a codec has held back of this worker's change, if its weights are to keep that."""

    clock: int  # as of the last pull: every worker had pushed for so many steps
    skipped: int  # the latest step that was not applied, since some worker's gradient overflowed


class _Loss(NamedTuple):
    mean: Tensor
    weight: float
    epoch: int
    step: int


class Worker:
    """Lives as long as its node. `join` starts it on a generation.

    This one is `sync`. Other modes change what follows the forward passes, `_finish_step`, and
    solvers all of `_take_step`.
    """

    in_lockstep = True  # then a step that overflows on one worker is skipped by all
    keeps_own_weights = False  # else what the model writes to them reaches the servers

    def __init__(
        self,
        spec: TrainSpec,
        partition: Partition,
        rank: int,
        device: torch.device,
        scratch: str | None,
    ) -> None:
        self._spec = spec
        self._loader = Loader(spec.feed, partition, device)
        self._rank = rank
        self._device = device
        self._model = spec.model.to(device)
        spec.objective.to(device)
        self._forward = Forward(self._model, device, spec.precision)
        start_training(self._model, spec.in_eval)
        self._trained = {parameter.name for parameter in spec.layout.parameters}
        self._untrained = Untrained(self._model, spec.objective.function, self._trained, scratch)
        self._first_attributes = digest_attributes(self._model)
        self._joined = self._graph_checked = False
        self.tally = LossSum()
        self._unread: list[_Loss] = []
        self._gauges: dict[str, Gauge] = {}
        self._data_seconds = 0.0
        self.step = 0  # of the run: how many are done

    def close(self) -> None:
        self._loader.close()
        self._untrained.close()

    def join(
        self,
        plan: Plan,
        rows: Sequence[int],
        servers: Servers,
        state: Mapping[str, Any],
        total_steps: int,
    ) -> None:
        lookups = Lookups(self._model, plan, self._rank, servers.fetch, self._device)
        overlap = self._spec.mesh.overlap
        self._replica: Replica = Replica(self._model, plan, self._rank, overlap, lookups)
        self._watch = Watch(self._model, self._trained, total_steps)
        self._joined = True
        self._plan = plan
        self._rows = rows
        self._servers = servers
        self._batches: EpochOrder | None = None
        self.take_readings()
        self._restore(state, total_steps)

    def leave(self) -> None:
        """Lets go of the generation, and so of its memory."""
        if self._joined:
            self._replica.close()
            del self._replica, self._servers
        self._joined = False
        self._unread = []

    def _restore(self, state: Mapping[str, Any], total_steps: int) -> None:
        start_training(self._model, self._spec.in_eval)
        self._untrained.load(state.get("buffers", {}), self._device)
        # Digests by which the driver checks the model that it returns. Only a scored leg has them.
        self._digests: dict[str, dict[str, str]] = state.get("digests", {})
        self.tally = LossSum(*state.get("tally", ()))
        scaled = self._spec.precision == "fp16"
        self._scale = LossScale(*state.get("scale", ())) if scaled else None
        self._overflowed = False

    def state(self) -> dict[str, Any]:
        return {
            "buffers": self._untrained.changed(),
            "digests": self._digests,
            "tally": msgspec.structs.astuple(self.tally),
            "scale": dataclasses.astuple(self._scale) if self._scale else (),
        }

    def take_readings(self) -> tuple[dict[str, Gauge], float]:
        """The gauges, and the seconds spent fetching rows, since the last call."""
        taken = self._gauges, self._data_seconds
        self._gauges, self._data_seconds = {}, 0.0
        return taken

    def notices(self) -> Iterator[str]:
        """Why the result will not be that of one PyTorch process."""
        yield from self._watch.of_unfreezing()
        if not self.keeps_own_weights:
            yield from self._watch.of_writes()
        if len(self._rows) > 1 or self._spec.splits_shares(1):
            yield from self._watch.of_hooks()

    def observe(self, score: float) -> None:
        """An epoch's score, for a worker that runs a scheduler."""

    def pull(self, clock: float) -> None:
        self._expect(clock)
        self._replica.arrivals.finish()

    def _expect(self, clock: float) -> None:
        """Weights enter the model only so: before their use, and never during backward."""

        def incoming() -> Iterator[int]:
            yield from self._servers.pull(clock, self._take)
            if self._scale and self.in_lockstep:
                self._scale.settle(int(clock), self._servers.skipped == clock)

        self._replica.arrivals.expect(incoming())

    def _take(self, shard: int, weights: Tensor) -> None:
        self._replica.write(shard, weights)

    def train(self, leg: Train) -> Entries | None:
        """If the leg closes a record, returns the untrained state that has changed."""
        if leg.opens:
            self.tally = LossSum()
        self.step = leg.base + leg.start
        for step in range(leg.start, leg.stop):
            self._take_step(leg, step)
        self._read_losses()
        self._digests = {"attributes": self._changed_attributes()} if leg.scored else {}
        return self._untrained.changed() if leg.closes else None

    def _changed_attributes(self) -> dict[str, str]:
        now, first = digest_attributes(self._model), self._first_attributes
        return {name: digest for name, digest in now.items() if digest != first.get(name, "")}

    @torch.no_grad()
    def validate(self, merged: Entries) -> bytes:
        spec = self._spec
        self._untrained.load(merged, self._device)
        self._model.eval()
        seed = self._seed(0, self.step)
        scores = Scores(spec.objective, spec.metrics)
        size = min(spec.forward_rows, -(-spec.batch_size // len(self._rows)))
        for batch in self._loader.in_order(training=False, size=size, seed=seed + 1):
            scores.add(self._forward(batch))
        if self._digests and self._rank == 0:
            # Under a codec the result has the servers' weights, without the last packet's rounding.
            rounded = self._trained if spec.mesh.codec != "none" else ()
            self._digests["tensors"] = digest_tensors(read_untrained(self._model, rounded))
        start_training(self._model, spec.in_eval)
        return scores.packed()

    def _take_step(self, leg: Train, step: int) -> None:
        spec = self._spec
        if self._batches is None or self._batches.epoch != leg.epoch:
            self._batches = EpochOrder(
                self._rows, self._rank, spec.batch_size, spec.seed, leg.epoch
            )
            self._upcoming = self._loader.batches(self._requests(self._batches, step))
        compares = self.step + 1 in self._watch.steps and not self.keeps_own_weights
        # An optimizer that we do not know may draw random numbers, and must be done with them.
        if compares or self._plan.layout.single_owner:
            self._replica.arrivals.finish()
        self._seed(leg.epoch, step)
        with self._watch.comparing_weights() if compares else nullcontext():
            loss, weight = self._forward_passes(self._batches, step)
        if self._scale:
            loss, weight = None, self._unscale(self._scale, loss, weight)
        self._finish_step(loss, weight, leg)

    def _forward_passes(self, batches: EpochOrder, step: int) -> tuple[Tensor | None, float]:
        """The loss whose backward pass completes the share's mean gradient, and its weight."""
        replica, objective = self._replica, self._spec.objective
        rows = batches.rows(step)
        # A summed loss is its mean times the rows of the whole batch.
        scale = batches.whole_size(step) if objective.summed else 1
        replica.clear_gradients()
        loss: Tensor | None = None
        total = 0.0
        for _ in self._split(rows):
            if loss is not None:
                loss.backward()
            outcome = replica.arrivals.run(partial(self._forward, self._next_batch(self._upcoming)))
            mean, weight = objective(objective.match(outcome))
            if not weight:
                loss = None
                continue
            self._check_graph(mean)
            # A copy, since the next pass of a CUDA graph would overwrite the loss itself.
            self._unread.append(_Loss(mean.detach().clone(), weight, batches.epoch, step))
            if mean.is_cpu:  # on a GPU that would be a wait, and is left to the leg's end
                self._read_losses()
            if total:  # keep the gradients so far a share of the mean over all rows so far
                replica.scale_gradients(total / (total + weight))
            total += weight
            factor = scale * weight / total * (self._scale.value if self._scale else 1)
            loss = mean if factor == 1 else mean * factor
        replica.arrivals.finish()
        self.tally = LossSum(
            self.tally.rows + len(rows), self.tally.loss, self.tally.weight + total
        )
        return loss, total

    def _unscale(self, scale: LossScale, loss: Tensor | None, weight: float) -> float:
        """Nothing is pushed until all is known to be finite, as a codec would remember a NaN."""
        self._replica.complete(loss, None)
        self._replica.scale_gradients(1 / scale.value)
        self._overflowed = not self._replica.has_finite_gradients()
        if self._overflowed:
            self._read_losses()  # no scale would help a loss that is not finite
        if not self.in_lockstep:
            scale.settle(self.step + 1, self._overflowed)
        return 0.0 if self._overflowed else weight

    def _check_graph(self, loss: Tensor) -> None:
        check_gradient(loss)
        if not self._graph_checked:
            check_leaves(loss, self._model)
            self._graph_checked = True

    def _read_losses(self) -> None:
        """Adds the losses since the last call to the tally, with one wait for the device."""
        unread, self._unread = self._unread, []
        values = torch.stack([each.mean for each in unread]).tolist() if unread else []
        summed = self.tally.loss
        for value, (_, weight, epoch, step) in zip(values, unread, strict=True):
            if not math.isfinite(value):
                self._replica.arrivals.suspect_unseen_read()
                raise TrainingError(
                    f"the loss became {value} in epoch {epoch}, step {step + 1}: lower the "
                    "learning rate, set clip_norm, or look for extreme values in the data"
                )
            summed += value * weight
        self.tally = LossSum(self.tally.rows, summed, self.tally.weight)

    def _finish_step(self, loss: Tensor | None, weight: float, leg: Train) -> None:
        """Counts the step before any wait, so that the coordinator sees who is behind."""
        self._push_gradients(loss, weight)
        self.step += 1
        self._expect(self.step)

    def _push_gradients(self, loss: Tensor | None, weight: float, last: bool = False) -> None:
        def push(shard: int, gradient: Values | None, unused: tuple[int, ...]) -> None:
            label = Push(shard, self.step, weight, unused, last=last, overflow=self._overflowed)
            self._servers.push(label, gradient)

        if weight:
            self._replica.backward(loss, push)
        else:
            for shard in range(len(self._plan.owners)):
                push(shard, None, ())

    def _requests(self, batches: EpochOrder, start: int) -> Iterator[Request]:
        """For each forward pass from this step to the epoch's end."""
        for step in range(start, batches.steps):
            seed = step_seed(self._spec.seed, batches.epoch, step, self._rank)
            for number, rows in enumerate(self._split(batches.rows(step)), 1):
                yield Request(True, rows, seed + number)

    def _next_batch(self, batches: Iterator[Batch]) -> Batch:
        began = time.perf_counter()
        batch = next(batches)
        self._data_seconds += time.perf_counter() - began
        return batch

    def _split(self, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        passes = -(-len(rows) // self._spec.forward_rows)
        return np.array_split(rows, passes) if passes > 1 else [rows] * passes

    def _seed(self, epoch: int, step: int) -> int:
        seed = step_seed(self._spec.seed, epoch, step, self._rank)
        seed_generators(seed, self._device)
        return seed
