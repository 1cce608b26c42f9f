"""A server's decisions when workers do not wait for each other.

1. With W workers, the owner of a shard applies every W pushes, from whomever, empty ones included.
2. It publishes a clock beside the weights: how many pushes have come from the slowest worker. A
   worker holds itself within its bound of that clock.
3. Each worker pushes once a step. So when all have ended a leg, nothing is left over.
"""

from ps.messages import Gauge, Publish, Push
from ps.plan.model import Plan
from ps.server.machine import Arithmetic, Gradient, Send, Server, T


class StaleServer(Server[T]):
    def __init__(
        self, plan: Plan, rank: int, step: int, clip_norm: float | None, arithmetic: Arithmetic[T]
    ) -> None:
        super().__init__(plan, rank, step, None, arithmetic)
        self._waiting: dict[int, list[tuple[Push, T | None]]] = {s: [] for s in self._versions}
        self._heard = {shard: [step] * plan.workers for shard in self._versions}
        self._clocks = dict(self._versions)

    def _on_push(self, sender: int, push: Push, values: T | None) -> list[Send[T]]:
        shard, owner = push.shard, self._plan.owners[push.shard]
        if owner != self._rank:
            return [Send([owner], push, values)]
        heard, waiting = self._heard[shard], self._waiting[shard]
        assert push.step == heard[sender]
        heard[sender] += 1
        waiting.append((push, values))
        before, self._clocks[shard] = self._clocks[shard], min(heard)
        if len(waiting) < self._plan.workers:
            news = Publish(shard, self._versions[shard], self._clocks[shard], settled=False)
            return [Send(self._audience(shard), news)] if news.clock > before else []

        self._waiting[shard] = []
        version = self._versions[shard]
        ages = [version - each.version for each, _ in waiting]
        for age in ages:
            self.gauges.setdefault("gradient_age", Gauge()).add(age)
        gradients = [Gradient(v, each.weight, frozenset(each.unused)) for each, v in waiting]
        self._arithmetic.update(version, {shard: self._average(shard, gradients)}, 1.0)
        self._versions[shard] += 1
        if push.last and self._clocks[shard] == push.step + 1:
            return [self._publish(shard)]
        news = Publish(shard, version + 1, self._clocks[shard], settled=False)
        ahead = self._arithmetic.weights(shard, ahead=sum(ages) / len(ages))
        return [Send(self._audience(shard), news, ahead, computed=True)]
