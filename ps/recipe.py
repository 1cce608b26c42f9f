"""What to train, and how. The driver checks it once, and sends it to every node."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ps import checks
from ps.errors import SettingsError
from ps.mesh import Mesh, lead, resolved
from ps.modules import skeleton
from ps.plan.model import Layout
from ps.server.optimizers import Optimizers
from ps.worker.losses import Objective
from ps.worker.metrics import name_metrics


def default_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


@dataclass(kw_only=True)
class Recipe:
    model: nn.Module
    objective: Objective
    optimizer: Callable[[nn.Module], Any] = default_optimizer
    scheduler: Callable[[Any, int], Any] | None = None
    batch_size: int = 256
    micro_batch_size: int | None = None
    epochs: int = 1
    seed: int = 0
    clip_norm: float | None = None
    device: str = "auto"
    metrics: Sequence[Any] | Mapping[str, Any] = ()
    mesh: Mesh = field(default_factory=Mesh)
    layout: Layout = field(init=False)

    def __post_init__(self) -> None:
        self.batch_size = checks.whole("batch_size", self.batch_size, 1)
        self.epochs = checks.whole("epochs", self.epochs, 1)
        self.seed = checks.whole("seed", self.seed, 0)
        if self.micro_batch_size is not None:
            self.micro_batch_size = checks.whole("micro_batch_size", self.micro_batch_size, 1)
        if self.clip_norm is not None:
            self.clip_norm = checks.positive("clip_norm", self.clip_norm)
        checks.one_of("device", self.device, ("auto", "cpu", "cuda"))
        if not isinstance(self.mesh, Mesh):
            raise SettingsError(f"mesh must be a ps.Mesh, not {self.mesh!r}")
        self.metrics = name_metrics(self.metrics, self.objective)
        self.layout = self.rehearse().layout()
        if resolved(self.mesh, "local_steps"):  # workers run the optimizer, so servers may divide
            self.layout = Layout(
                tuple(replace(p, divisible=p.size > 1) for p in self.layout.parameters)
            )
        if self.mesh.codec != "none" and any("complex" in p.dtype for p in self.layout.parameters):
            raise SettingsError(f"codec={self.mesh.codec!r} cannot encode complex parameters")
        if self.layout.single_owner and lead(self.mesh) is not None:
            raise SettingsError(
                f"mode={self.mesh.mode!r} updates shard by shard, but this optimizer may need all "
                "gradients at once: use one of torch's own, or mode='sync' or 'local_sgd'"
            )

    def rehearse(self) -> Optimizers:
        """The user's optimizers and schedulers, built on a stand-in for the model."""
        return Optimizers(skeleton(self.model), self.optimizer, self.scheduler, _ANY_LENGTH)

    def plateau(self) -> str | None:
        """A plateau scheduler watches the loss or, if it looks for a maximum, the first metric."""
        mode = self.rehearse().plateau_mode()
        if mode == "max" and not self.metrics:
            raise SettingsError("a plateau scheduler with mode='max' needs a metric")
        return mode and ("loss" if mode == "min" else next(iter(self.metrics)))

    @property
    def forward_rows(self) -> int:
        return self.micro_batch_size or self.batch_size

    def identity(self) -> dict[str, str]:
        """What a resumed run must have in common with the stored one."""
        shapes = [(name, *t.shape, str(t.dtype)) for name, t in self.model.state_dict().items()]
        rehearsal = self.rehearse()
        return {
            "model": repr(shapes),
            "set of trained parameters": repr([p.name for p in self.layout.parameters]),
            "optimizer": rehearsal.describe_optimizers(),
            "scheduler": rehearsal.describe_schedulers(),
            "loss": self.objective.describe(),
            "setting of the loss": self.objective.settings(),
            "score for the plateau scheduler": repr(self.plateau()),
            "batch_size": repr(self.batch_size),
            "seed": repr(self.seed),
            "clip_norm": repr(self.clip_norm),
            "mode": self.mesh.mode,
            **{name: f"{resolved(self.mesh, name) or 0:g}" for name in _MODE_SETTINGS},
        }

    def optimizer_bytes(self) -> int:
        """The size of the optimizer's state, found by taking a step on a copy of the model."""
        model = copy.deepcopy(self.model)
        optimizers = Optimizers(model, self.optimizer, None, _ANY_LENGTH)
        named = [(p.name, model.get_parameter(p.name)) for p in self.layout.parameters]
        for _, parameter in named:
            parameter.grad = torch.ones_like(parameter)
        optimizers.step(named)
        values = [v for _, p in named for slot in optimizers.slots(p) for v in slot.values()]
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def fixed(self) -> dict[str, Any]:
        """The model's state, less what training replaces."""
        trained = {id(self.model.get_parameter(p.name)) for p in self.layout.parameters}
        state = self.model.state_dict(keep_vars=True)
        return {k: v for k, v in state.items() if isinstance(v, Tensor) and id(v) not in trained}


_MODE_SETTINGS = ("staleness", "local_steps", "outer_lr", "outer_momentum")
_ANY_LENGTH = 1_000_000  # the true number of steps is known only once the rows are counted
