"""`local_sgd`: workers train alone for a round, then push how far their weights have moved.

Servers treat the mean change as a gradient for SGD with Nesterov momentum, as DiLoCo does.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from msgspec import structs
from torch import Tensor, nn

from ps import checks
from ps.errors import SettingsError
from ps.messages import Push, Train
from ps.optim.factories import Configuration
from ps.optim.optimizers import Optimizers
from ps.plan.model import Layout, Plan
from ps.server.machine import Arithmetic, Server, T
from ps.server.shards import DenseShards, ServerContext, Shards
from ps.step.passes import Gradient
from ps.strategies.strategy import Pusher, Strategy, WorkerContext
from ps.torch_internals import sparing_the_compiler

_WITH_THRESHOLD = {"local_steps": 1, "outer_lr": 1.0, "outer_momentum": 0.0}


@dataclass(frozen=True)
class LocalSGD(Strategy):
    name = "local_sgd"
    pushes_own_writes: ClassVar[bool] = True
    local_steps: int = 50
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    @classmethod
    def of(cls, topology: str, codec: str, **settings: Any) -> Self:
        return cls(**(_WITH_THRESHOLD | settings if codec == "threshold" else settings))

    def __post_init__(self) -> None:
        object.__setattr__(self, "local_steps", checks.integer("local_steps", self.local_steps, 1))
        checks.positive("outer_lr", self.outer_lr)
        momentum: Any = self.outer_momentum
        if not (isinstance(momentum, Real) and 0 <= float(momentum) < 1):
            raise SettingsError(f"outer_momentum must be at least 0 and below 1, not {momentum!r}")

    @property
    def sync_every(self) -> int:
        return self.local_steps

    def layout(self, model: nn.Module, optimizers: Optimizers) -> Layout:
        """Workers run the user's optimizer, so servers may divide every parameter."""
        layout = optimizers.layout()
        if layout.tables:
            raise SettingsError(
                f"mode='local_sgd' needs the whole model on every worker, but "
                f"{layout.tables[0].name} is a sparse table: use 'sync', 'stale' or 'async', or "
                "set sparse=False"
            )
        if optimizers.with_modes():
            raise SettingsError(
                "this optimizer keeps other weights for its eval mode, and in mode='local_sgd' "
                "each worker would have its own: use mode='sync'"
            )
        return Layout(tuple(structs.replace(p, divisible=p.size > 1) for p in layout.parameters))

    def pusher(self, context: WorkerContext) -> Pusher:
        return LocalPusher(context, self)

    def shards(self, context: ServerContext) -> Shards:
        def outer(model: nn.Module) -> Optimizers:
            trained = [model.get_parameter(p.name) for p in context.plan.layout.parameters]
            momentum = self.outer_momentum
            with sparing_the_compiler():
                sgd = torch.optim.SGD(trained, self.outer_lr, momentum, nesterov=momentum > 0)
            return Optimizers(model, Configuration([sgd], []))

        return OuterShards(replace(context, make_optimizers=outer))

    def server(
        self, plan: Plan, rank: int, step: int, clip_norm: float | None, shards: Arithmetic[T]
    ) -> Server[T]:
        return Server(plan, rank, step, None, shards)  # workers have clipped their gradients

    def state_bytes(self, weights: int, optimizer: int) -> tuple[int, int]:
        return weights * bool(self.outer_momentum), optimizer

    def advice(self, steps: int, codec: str) -> str | None:
        if self.local_steps >= steps or codec == "threshold":
            return None
        return f"a new run with local_steps above {self.local_steps} exchanges less often"


class OuterShards(DenseShards):
    def take_rates(self) -> dict[int, float]:
        """The outer rate is not the user's."""
        super().take_rates()
        return {}


class LocalPusher(Pusher):
    """Runs the user's optimizer on the worker. Its state is never merged with the others'."""

    def __init__(self, context: WorkerContext, strategy: LocalSGD) -> None:
        super().__init__(context)
        self._strategy = strategy
        self._shards = context.plan.shards
        names = [parameter.name for parameter in context.plan.layout.parameters]
        self._named = list(zip(names, self.replica.parameters, strict=True))
        self._optimizers = context.make_optimizers(self.replica.model)
        self._optimizers.fuse()
        self._optimizers.put_groups(context.state.get("groups", []))
        for name, parameter in self._named if "slots" in context.state else ():
            self._optimizers.put_slots(name, parameter, context.state["slots"][name])
        self._anchors: dict[int, Tensor] = {}  # each shard as this round began
        self._weight = 0.0  # of this round's rows
        self._used: set[int] = set()  # the parameters that have had a gradient in this round

    def push(self, gradient: Gradient, step: int, leg: Train) -> None:
        self.passes.update_scale(step + 1, gradient.overflow)
        if gradient.weight:
            self.replica.backward(gradient.loss, self.clip_norm)
            self._optimizers.schedule(step)
            self._optimizers.step(self._named)
            self._weight += gradient.weight
            self._used.update(i for i, (_, p) in enumerate(self._named) if p.grad is not None)
        if self._ends_round(step + 1, leg):
            self._push_changes(step, exact=leg.scored and step + 1 == leg.end)

    def pull(self, clock: int, leg: Train) -> None:
        if self._ends_round(clock, leg):
            super().pull(clock, leg)

    def receive(self, clock: float) -> Iterator[int]:
        return self.exchange.pull(clock, self._begin_round)

    def observe(self, score: float) -> None:
        self._optimizers.observe(score)

    def take_rates(self) -> dict[int, float]:
        return self._optimizers.take_rates()

    def state(self) -> dict[str, Any]:
        slots = {name: self._optimizers.slots(parameter) for name, parameter in self._named}
        return {"slots": slots, "groups": self._optimizers.groups()}

    def notices(self) -> Iterable[str]:
        return self._optimizers.notices()

    def _ends_round(self, clock: int, leg: Train) -> bool:
        return (clock - leg.base) % self._strategy.local_steps == 0 or clock == leg.end

    def _begin_round(self, shard: int, weights: Tensor) -> None:
        if (unsent := self.exchange.feedback.unsent(shard)) is not None:
            weights = weights - unsent
        self.replica.write(shard, weights)
        self._anchors[shard] = weights

    def _push_changes(self, step: int, exact: bool) -> None:
        """After an `exact` push, no worker has a change that its codec has yet to send."""
        exact = exact and self.exchange.feedback.keeps_unsent  # other codecs hold back little
        has_momentum = self._strategy.outer_momentum > 0  # which would move an unused parameter
        for index, shard in reversed(list(enumerate(self._shards))):  # first layers first
            change = None
            if self._weight:
                now = self.replica.read(index)
                change = torch.sub(self._anchors[index], now, out=now)
            pieces = enumerate(shard.pieces if has_momentum else ())
            unused = tuple(i for i, piece in pieces if piece.parameter not in self._used)
            self.exchange.push(Push(index, step, self._weight, unused, exact=exact), change)
        self._weight, self._used = 0.0, set()
