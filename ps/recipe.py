"""What to train, and how. The driver checks it once, and sends it to every node."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ps import checks
from ps.errors import SettingsError
from ps.mesh import Mesh
from ps.plan.model import Layout
from ps.server.optimizers import Optimizers, skeleton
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
        self.metrics = name_metrics(self.metrics)
        self.layout = self.rehearse().layout()

    def rehearse(self) -> Optimizers:
        """The user's optimizers and schedulers, built on a stand-in for the model."""
        return Optimizers(skeleton(self.model), self.optimizer, self.scheduler, _ANY_LENGTH)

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
            "batch_size": repr(self.batch_size),
            "seed": repr(self.seed),
            "clip_norm": repr(self.clip_norm),
        }

    def fixed(self) -> dict[str, Any]:
        """The model's state, less what training replaces."""
        trained = {id(self.model.get_parameter(p.name)) for p in self.layout.parameters}
        state = self.model.state_dict(keep_vars=True)
        return {k: v for k, v in state.items() if isinstance(v, Tensor) and id(v) not in trained}


def build_model(model: nn.Module | Callable[[], nn.Module], seed: int) -> nn.Module:
    """A copy of `model` on the CPU, or what the function makes from `seed`."""
    if isinstance(model, nn.Module):
        built = copy.deepcopy(model)
    elif callable(model):
        with _SEEDING, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(checks.whole("seed", seed, 0))
            built = model()
    else:
        built = model
    if not isinstance(built, nn.Module):
        raise SettingsError(
            f"model must be an nn.Module or a function that builds one, not {built!r}"
        )
    if any(map(nn.parameter.is_lazy, [*built.parameters(), *built.buffers()])):
        raise SettingsError("the model has lazy layers: run one batch through it first")
    built.zero_grad()
    return built.cpu()


_ANY_LENGTH = 1000  # the true number of steps is known only once the rows are counted
_SEEDING = threading.Lock()  # torch has one generator, and two fits may start at once
