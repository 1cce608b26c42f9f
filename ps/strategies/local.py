"""`local_sgd`: workers train alone for a while, then push how far their weights have moved.

Servers treat the mean change as a gradient for SGD with Nesterov momentum, as DiLoCo does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ps.mesh import resolved, stride
from ps.messages import Push, Train
from ps.optim.optimizers import Optimizers
from ps.server.shards import Shards
from ps.spec import TrainSpec
from ps.worker.worker import Worker


class LocalWorker(Worker):
    """Runs the user's optimizer itself. That optimizer's state is its own, and is never merged."""

    in_lockstep = False
    keeps_own_weights = True

    def _restore(self, state: Mapping[str, Any], total_steps: int) -> None:
        super()._restore(state, total_steps)
        spec = self._spec
        self._optimizers = Optimizers(self._model, spec.optimizer, spec.scheduler, total_steps)
        self._optimizers.fuse()
        self._optimizers.put_groups(state.get("groups", []))
        self._named = [(p.name, self._model.get_parameter(p.name)) for p in spec.layout.parameters]
        for name, parameter in self._named if "slots" in state else ():
            self._optimizers.put_slots(name, parameter, state["slots"][name])
        self._anchors: dict[int, Tensor] = {}  # each shard as this round began
        self._weight = 0.0
        self._used: set[int] = set()

    def leave(self) -> None:
        super().leave()
        vars(self).pop("_optimizers", None)
        self._anchors = {}

    def state(self) -> dict[str, Any]:
        slots = {name: self._optimizers.slots(parameter) for name, parameter in self._named}
        return {**super().state(), "slots": slots, "groups": self._optimizers.groups()}

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        yield from self._optimizers.notices()

    def observe(self, score: float) -> None:
        self._optimizers.observe(score)

    def _take(self, shard: int, weights: Tensor) -> None:
        if (unsent := self._servers.unsent(shard)) is not None:
            weights = weights - unsent
        super()._take(shard, weights)
        self._anchors[shard] = weights

    def _finish_step(self, loss: Tensor | None, weight: float, leg: Train) -> None:
        if weight:
            self._replica.complete(loss, self._spec.clip_norm)
            self._optimizers.schedule(self.step)
            self._optimizers.step(self._named)
            self._weight += weight
            self._used.update(i for i, (_, p) in enumerate(self._named) if p.grad is not None)
        self.step += 1
        done = self.step - leg.base
        if done % stride(self._spec.mesh) == 0 or done == leg.stop:  # a record ends a round too
            self._push_changes(whole=leg.scored and done == leg.stop)
            self._expect(self.step)

    def _push_changes(self, whole: bool) -> None:
        """Asked to go `whole`, they leave no worker with a change that it has yet to send."""
        coasts = resolved(self._spec.mesh, "outer_momentum")  # else no change means no update
        for index, shard in reversed(list(enumerate(self._plan.shards))):  # first layers first
            change = None
            if self._weight:
                now = self._replica.read(index)
                change = torch.sub(self._anchors[index], now, out=now)
            unused = [
                i for i, piece in enumerate(shard.pieces) if piece.parameter not in self._used
            ]
            push = Push(
                index, self.step - 1, self._weight, tuple(unused if coasts else ()), whole=whole
            )
            self._servers.push(push, change)
        self._weight, self._used = 0.0, set()


class OuterShards(Shards):
    def _make_optimizers(self, spec: TrainSpec, model: nn.Module, total_steps: int) -> Optimizers:
        rate, momentum = (resolved(spec.mesh, name) for name in ("outer_lr", "outer_momentum"))

        def outer(model: nn.Module) -> torch.optim.Optimizer:
            trained = [model.get_parameter(p.name) for p in spec.layout.parameters]
            return torch.optim.SGD(trained, rate, momentum, nesterov=momentum > 0)

        return Optimizers(model, outer, None, total_steps)
