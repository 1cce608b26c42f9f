"""The training loop, which joins the data, the step and the strategy."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import msgspec
import torch

from ps.data.shares import Share, Shares
from ps.exchange.exchange import Exchange
from ps.exchange.mailbox import Mailbox
from ps.messages import Assign, LossSum, Train
from ps.model.modes import start_training
from ps.model.untrained import Entries
from ps.model.watch import Watch
from ps.optim.factories import Length
from ps.step.context import Context, Logs, Phase, Position, current, using
from ps.step.group import Group
from ps.step.lightning import reset_metrics
from ps.step.metrics import Scores
from ps.step.passes import LossScale, Passes
from ps.step.replica import Replica
from ps.strategies.strategy import WorkerContext
from ps.tables.lookups import FetchRows, Lookups
from ps.worker.worker import Worker


def _gather_counts(counts: torch.Tensor) -> torch.Tensor:
    return group.all_gather(counts) if (group := current().group) else counts


class TrainingLoop:
    """Trains a worker's model for one generation, from the `state` of a snapshot."""

    def __init__(
        self,
        worker: Worker,
        assign: Assign,
        exchange: Exchange,
        mailbox: Mailbox,
        fetch: FetchRows,
        state: Mapping[str, Any],
        length: Length,
    ) -> None:
        spec, model, rank, plan = worker.spec, worker.model, worker.rank, assign.plan
        self._worker = worker
        self._plan = plan
        self._mailbox = mailbox
        self._length = length
        self._refusal = spec.gather_refusal
        self._epoch = 1
        self.logs = Logs()
        self._pushes_own_writes = spec.strategy.pushes_own_writes
        lookups = Lookups(model, plan, rank, fetch, _gather_counts, worker.device)
        self._replica = replica = Replica(model, plan, rank, spec.mesh.overlap, lookups, exchange)
        self._watch = Watch(model, worker.trained, length.total_steps)
        start_training(model, spec.in_eval)
        worker.untrained.load(state.get("buffers", {}), worker.device)
        # The driver compares the returned model with these. They are taken when a leg is scored.
        self._digests: dict[str, dict[str, str]] = state.get("digests", {})
        scale = LossScale(*state.get("scale", ())) if spec.precision == "fp16" else None
        loss_sum = LossSum(*state.get("tally", ()))
        optimizers = partial(spec.make_optimizers, length=length)
        self._assign = assign
        self.shares = self._open_shares(training=True)
        self.passes = Passes(replica, worker.forward, spec.objective, loss_sum, scale)
        self.pusher = spec.strategy.pusher(
            WorkerContext(plan, replica, self.passes, exchange, spec.clip_norm, optimizers, state)
        )
        self.step = 0  # of the run: how many are done

    def close(self) -> None:
        self._replica.close()

    def train(self, leg: Train) -> None:
        self._epoch = leg.epoch
        if leg.opens:
            self.passes.loss_sum = LossSum()
        for step in range(leg.start, leg.stop):
            share = self.shares.take(leg.epoch, step)
            compares = self.step + 1 in self._watch.steps and not self._pushes_own_writes
            # An optimizer that we do not know may draw random numbers, and must be done with them.
            if compares or self._plan.layout.single_owner:
                self._replica.weights.finish()
            self._worker.seed(leg.epoch, step)
            with using(self._context(Phase.TRAINING, share, self.logs)) as context:
                with self._watch.comparing_weights() if compares else nullcontext():
                    gradient = self.pusher.compute(share)
                if context.group and self._worker.sync_norms:
                    buffers = [b for layer in self._worker.sync_norms for b in layer.buffers()]
                    context.group.share_with_idle(buffers, self._plan.workers)
                self.pusher.push(gradient, self.step, leg)
            self.step += 1  # before any wait, so that the coordinator sees who is behind
            self.pusher.pull(self.step, leg)
        self.passes.read_losses()
        if self._worker.spec.feed.lightning:
            reset_metrics(self._worker.model)
        self._digests = {"attributes": self._worker.attribute_digests()} if leg.scored else {}
        self.take_weights(leg.end)

    def divide(self, spans: tuple[tuple[float, float], ...]) -> None:
        self._assign = msgspec.structs.replace(self._assign, spans=spans)
        self.shares = self._open_shares(training=True)

    def _open_shares(self, training: bool) -> Shares:
        loader, rank, spec = self._worker.loader, self._worker.rank, self._worker.spec
        return Shares(
            loader, self._assign, rank, spec.batch_size, spec.forward_rows, spec.seed, training
        )

    def take_weights(self, step: int) -> None:
        """Copies the weights after `step` into the model."""
        self._replica.weights.expect(self.pusher.receive(step))
        self._replica.weights.finish()
        self.step = step

    @torch.no_grad()
    def validate(self, untrained: Entries) -> bytes:
        """Scores this worker's validation rows, with the state that all workers have merged."""
        worker, spec = self._worker, self._worker.spec
        worker.untrained.load(untrained, worker.device)
        worker.model.eval()
        worker.seed(0, self.step)
        scores = Scores(spec.objective, spec.metrics, worker.model)
        shares = self._open_shares(training=False)
        for share in (shares.take(0, step) for step in range(shares.steps)):
            with using(self._context(Phase.VALIDATION, share, scores.logs)) as context:
                for batch in share.batches:
                    scores.add(worker.forward(batch))
                if context.group and share.rows:
                    context.group.end_pass(None, 0.0)
        packed = scores.packed()
        if self._digests and worker.rank == 0:
            self._digests["tensors"] = worker.tensor_digests()
        start_training(worker.model, worker.spec.in_eval)
        return packed

    def _context(self, phase: Phase, share: Share, logs: Logs) -> Context:
        refusal, group, length = self._refusal, None, self._length
        if self._plan.workers > 1 and not refusal:
            turn = self.step, int(phase is Phase.TRAINING), share.step
            group = Group(self._mailbox, self._worker.rank, turn, share.find_workers)
        position = Position(self._epoch, self.step, length.total_steps)
        return Context(phase, position, logs, group, refusal, share.step, length.steps_per_epoch)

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
        if self._refusal and self._plan.layout.counters:
            yield (
                f"counting ids for min_count {self._refusal}. So an id whose count is reached only "
                "with other rows of the same step gets its row the next time that it is met"
            )
        yield from self.pusher.notices()
