"""A server's decisions. Messages go in and messages come out; there is no socket or tensor here.

For each shard and step:

1. The owner collects one push from every worker.
2. It averages them in order of rank, whatever order they came in, so the bits are repeatable.
3. With clipping, owners swap the norms of all their shards before any of them is applied.
4. It applies the optimizer, and publishes the weights to every worker.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from ps.messages import Norm, Publish, Push
from ps.plan.model import Plan

T = TypeVar("T")  # a shard's worth of numbers


@dataclass(slots=True)
class Gradient(Generic[T]):
    """The mean over rows that weigh `weight`. `values` is None if there were none."""

    values: T | None
    weight: float
    unused: frozenset[int]


class Send(NamedTuple, Generic[T]):
    """`to` may include the sender itself, whose worker then takes the message."""

    to: Sequence[int]
    message: Push | Norm | Publish
    values: T | None = None


class Arithmetic(Protocol[T]):
    def average(self, shard: int, parts: Sequence[tuple[T, float]]) -> T: ...

    def squared_norm(self, values: T) -> float: ...

    def update(self, step: int, gradients: Mapping[int, Gradient[T]], scale: float) -> None:
        """Apply `gradients`, the latest results of `average`, after `step` earlier updates."""

    def weights(self, shard: int) -> T: ...


class Server(Generic[T]):
    def __init__(
        self, plan: Plan, rank: int, step: int, clip_norm: float | None, arithmetic: Arithmetic[T]
    ) -> None:
        self._plan = plan
        self._rank = rank
        self._clip_norm = clip_norm
        self._arithmetic = arithmetic
        self._steps = {shard: step for shard, _ in plan.owned(rank)}
        self._pushes: defaultdict[int, dict[int, Gradient[T]]] = defaultdict(dict)
        self._averaged: dict[int, Gradient[T]] = {}
        self._norms: defaultdict[int, dict[int, float]] = defaultdict(dict)
        self._owners = sorted({shard.owner for shard in plan.shards}) if clip_norm else []
        self._together = clip_norm is not None or plan.layout.single_owner

    def share(self) -> list[Send[T]]:
        return [self._publish(shard) for shard in self._steps]

    def receive(
        self, sender: int, message: Push | Norm | Publish, values: T | None
    ) -> list[Send[T]]:
        """`sender` is the node's own rank for its own worker's pushes."""
        match message:
            case Push():
                return self._on_push(sender, message, values)
            case Norm():
                return self._on_norm(sender, message)
            case Publish():
                return [Send([self._rank], message, values)]

    def _on_push(self, sender: int, push: Push, values: T | None) -> list[Send[T]]:
        owner = self._plan.shards[push.shard].owner
        if owner != self._rank:
            return [Send([owner], push, values)]
        pushes = self._pushes[push.shard]
        assert push.step == self._steps[push.shard] and sender not in pushes
        pushes[sender] = Gradient(values, push.weight, frozenset(push.unused))
        if len(pushes) < self._plan.workers:
            return []
        del self._pushes[push.shard]
        self._averaged[push.shard] = self._average(push.shard, [pushes[r] for r in sorted(pushes)])
        if self._together and len(self._averaged) < len(self._steps):
            return []
        return self._update(push.step, 1.0) if self._clip_norm is None else self._measure(push.step)

    def _average(self, shard: int, gradients: list[Gradient[T]]) -> Gradient[T]:
        parts = [(g.values, g.weight) for g in gradients if g.values is not None]
        if not parts:
            return Gradient(None, 0.0, frozenset())
        unused = frozenset.intersection(*(g.unused for g in gradients if g.values is not None))
        weight = sum(weight for _, weight in parts)
        return Gradient(self._arithmetic.average(shard, parts), weight, unused)

    def _measure(self, step: int) -> list[Send[T]]:
        means = [g.values for g in self._averaged.values() if g.values is not None]
        norm = Norm(step, math.fsum(map(self._arithmetic.squared_norm, means)))
        others = [owner for owner in self._owners if owner != self._rank]
        return [Send(others, norm), *self._on_norm(self._rank, norm)]

    def _on_norm(self, sender: int, norm: Norm) -> list[Send[T]]:
        norms = self._norms[norm.step]
        norms[sender] = norm.value
        if len(norms) < len(self._owners):
            return []
        assert self._clip_norm is not None
        total = math.sqrt(math.fsum(self._norms.pop(norm.step).values()))
        return self._update(norm.step, clip_scale(total, self._clip_norm))

    def _update(self, step: int, scale: float) -> list[Send[T]]:
        gradients, self._averaged = dict(sorted(self._averaged.items())), {}
        self._arithmetic.update(step, gradients, scale)
        for shard in gradients:
            self._steps[shard] += 1
        return [self._publish(shard) for shard in gradients]

    def _publish(self, shard: int) -> Send[T]:
        message = Publish(shard, self._steps[shard])
        return Send(range(self._plan.workers), message, self._arithmetic.weights(shard))


def clip_scale(norm: float, limit: float) -> float:
    """The factor of `torch.nn.utils.clip_grad_norm_`."""
    return min(limit / (norm + 1e-6), 1.0)
