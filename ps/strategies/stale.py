"""`stale` and `async`: a worker goes on with the newest weights it has. See `StaleServer` too."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ps.mesh import lead
from ps.messages import Gauge, Train
from ps.server.machine import Gradient
from ps.server.shards import Shards
from ps.worker.worker import Worker

_AGE_MEMORY = 0.9  # how slowly the mean age follows the latest


class StaleWorker(Worker):
    in_lockstep = False

    def _finish_step(self, loss: Tensor | None, weight: float, leg: Train) -> None:
        self._gauges.setdefault("staleness", Gauge()).add(self.step - self._servers.clock)
        last = self.step + 1 == leg.base + leg.stop
        if self._spec.clip_norm is not None:  # there is no whole gradient here, only pushes
            self._replica.complete(loss, self._spec.clip_norm)
            loss = None
        self._push_gradients(loss, weight, last=last)
        self.step += 1
        self.pull(self.step - (0 if last else lead(self._spec.mesh) or 0))


class LookaheadShards(Shards):
    """Publishes the weights where momentum is about to carry them.

    A gradient is some updates old when it is applied. Meanwhile the weights have moved by the last
    update times β + β² + ..., so that is where workers should compute it.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._before: dict[int, Tensor] = {}  # the weights before the latest update
        self._ages = dict.fromkeys(self._masters, 0.0)

    def update(self, step: int, gradients: Mapping[int, Gradient[Tensor]], scale: float) -> None:
        self._before = {shard: self._masters[shard].clone() for shard in gradients}
        super().update(step, gradients, scale)

    def weights(self, shard: int, ahead: float | None = None) -> Tensor:
        """Always a copy, as the next update may come while this one is still being sent."""
        master = self._masters[shard]
        if ahead is None:
            return master.clone()
        age = self._ages[shard] = _AGE_MEMORY * self._ages[shard] + (1 - _AGE_MEMORY) * ahead
        beta = self.optimizers.momentum()
        reach = beta * (1 - beta**age) / (1 - beta) if beta < 1 else age
        return self._before.pop(shard).lerp_(master, 1 + reach)
