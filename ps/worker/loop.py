"""The training loop, which joins the data, the step and the strategy."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import msgspec

from ps.data.shares import Shares
from ps.exchange.exchange import Exchange
from ps.messages import Assign, LossSum, Train
from ps.model.modes import start_training
from ps.model.untrained import Entries
from ps.model.watch import Watch
from ps.step.passes import LossScale, Passes
from ps.step.replica import Replica
from ps.strategies.strategy import WorkerContext
from ps.tables.lookups import FetchRows, Lookups
from ps.worker.worker import Worker


class TrainingLoop:
    """Trains a worker's model for one generation, from the `state` of a snapshot."""

    def __init__(
        self,
        worker: Worker,
        assign: Assign,
        exchange: Exchange,
        fetch: FetchRows,
        state: Mapping[str, Any],
        total_steps: int,
    ) -> None:
        spec, model, rank, plan = worker.spec, worker.model, worker.rank, assign.plan
        self._worker = worker
        self._plan = plan
        self._pushes_own_writes = spec.strategy.pushes_own_writes
        lookups = Lookups(model, plan, rank, fetch, worker.device)
        self._replica = replica = Replica(model, plan, rank, spec.mesh.overlap, lookups, exchange)
        self._watch = Watch(model, worker.trained, total_steps)
        start_training(model, spec.in_eval)
        worker.untrained.load(state.get("buffers", {}), worker.device)
        # The driver compares the returned model with these. They are taken when a leg is scored.
        self._digests: dict[str, dict[str, str]] = state.get("digests", {})
        scale = LossScale(*state.get("scale", ())) if spec.precision == "fp16" else None
        loss_sum = LossSum(*state.get("tally", ()))
        optimizers = partial(spec.make_optimizers, total_steps=total_steps)
        self.shares = Shares(
            worker.loader, assign, worker.span, rank, spec.batch_size, spec.forward_rows, spec.seed
        )
        self.passes = Passes(replica, worker.forward, spec.objective, loss_sum, scale)
        self.pusher = spec.strategy.pusher(
            WorkerContext(plan, replica, self.passes, exchange, spec.clip_norm, optimizers, state)
        )
        self.step = 0  # of the run: how many are done

    def close(self) -> None:
        self._replica.close()

    def train(self, leg: Train) -> None:
        if leg.opens:
            self.passes.loss_sum = LossSum()
        for step in range(leg.start, leg.stop):
            share = self.shares.take(leg.epoch, step)
            compares = self.step + 1 in self._watch.steps and not self._pushes_own_writes
            # An optimizer that we do not know may draw random numbers, and must be done with them.
            if compares or self._plan.layout.single_owner:
                self._replica.weights.finish()
            self._worker.seed(leg.epoch, step)
            with self._watch.comparing_weights() if compares else nullcontext():
                gradient = self.pusher.compute(share)
            self.pusher.push(gradient, self.step, leg)
            self.step += 1  # before any wait, so that the coordinator sees who is behind
            self.pusher.pull(self.step, leg)
        self.passes.read_losses()
        self._digests = {"attributes": self._worker.attribute_digests()} if leg.scored else {}
        self.take_weights(leg.end)

    def take_weights(self, step: int) -> None:
        """Copies the weights after `step` into the model."""
        self._replica.weights.expect(self.pusher.receive(step))
        self._replica.weights.finish()
        self.step = step

    def validate(self, untrained: Entries) -> bytes:
        worker = self._worker
        scores = worker.validate(untrained, self.step, self._plan.workers)
        if self._digests and worker.rank == 0:
            self._digests["tensors"] = worker.tensor_digests()
        start_training(worker.model, worker.spec.in_eval)
        return scores

    def state(self) -> dict[str, Any]:
        """Checkpoints store these keys. "buffers" is the untrained state; "tally" the loss sum."""
        scale = self.passes.scale
        return {
            "buffers": self._worker.untrained.changed(),
            "digests": self._digests,
            "tally": msgspec.structs.astuple(self.passes.loss_sum),
            "scale": dataclasses.astuple(scale) if scale else (),
            **self.pusher.state(),
        }

    def notices(self) -> Iterator[str]:
        """Says why the result will not be that of one PyTorch process."""
        yield from self._watch.unfreezing_notices()
        if not self._pushes_own_writes:
            yield from self._watch.write_notices()
        if self._plan.workers > 1 or self._worker.spec.splits_shares(1):
            yield from self._watch.hook_notices()
        yield from self.pusher.notices()
