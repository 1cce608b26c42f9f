"""How a solver runs: as `sync`, but a step is a pass over all rows, and pushes their statistics."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ps.data.feed import map_tensors
from ps.errors import DataError
from ps.messages import LossSum, Push, Train
from ps.optim.optimizers import Optimizers
from ps.server.machine import Gradient
from ps.server.shards import Shards
from ps.solvers.solver import Update
from ps.spec import TrainSpec
from ps.worker.worker import Worker


class SummingWorker(Worker):
    @torch.no_grad()
    def _take_step(self, leg: Train, step: int) -> None:
        solver, size = self._spec.solver, self._spec.forward_rows
        assert solver
        self._replica.arrivals.finish()
        sums = torch.zeros(solver.size, dtype=torch.float64, device=self._device)
        weight = sums.new_zeros(())
        batches = self._loader.in_order(training=True, size=size, seed=0)
        for _ in range(0, rows := self._rows[self._rank], size):
            batch = map_tensors(Tensor.double, self._next_batch(batches)._replace(host=None))
            importance = sums.new_ones(batch.rows) if batch.weight is None else batch.weight
            sums += solver.statistics(self._model, batch, importance)
            weight += importance.sum()
        if not sums.isfinite().all():
            raise DataError("the rows hold values that are too large to square: scale them down")
        self.tally = LossSum(rows, float(sums[0]), float(weight))
        self._servers.push(Push(0, self.step, float(weight)), sums / weight if weight else None)
        self.step += 1
        self._expect(self.step)


class SolvingShards(Shards):
    def _make_optimizers(self, spec: TrainSpec, model: nn.Module, total_steps: int) -> Optimizers:
        self._update: Update = spec.optimizer(model)
        return Optimizers(model, lambda _: self._update, None, total_steps)

    def average(self, shard: int, parts: Sequence[tuple[Tensor, float]]) -> Tensor:
        return self._streams.average(parts, torch.empty_like(parts[0][0], device=self._device))

    def update(self, step: int, gradients: Mapping[int, Gradient[Tensor]], scale: float) -> None:
        (mean,) = gradients.values()
        if mean.values is not None:
            self._update.apply(mean.values * mean.weight)
