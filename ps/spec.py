"""What to train, and how. The driver checks it once, and sends it to every node."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ps import checks
from ps.data.feed import Feed
from ps.data.shares import ALL_ROWS
from ps.errors import SettingsError
from ps.mesh import Mesh, check_mesh, strategy_of
from ps.model.code import describe_code
from ps.model.copies import copy_but, skeleton
from ps.model.modes import kept_in_eval
from ps.model.untrained import EXTRA, TRANSIENT, read_untrained, write_untrained
from ps.optim.factories import Configure, Length, call_factories
from ps.optim.optimizers import Optimizers
from ps.plan.model import Layout
from ps.solvers.solver import Solver
from ps.state.stopping import Stopper
from ps.step.forward import PRECISIONS, float_type
from ps.step.losses import Objective
from ps.strategies.solving import Solving
from ps.strategies.strategy import Strategy
from ps.tables.layers import find_tables, large_tables, put_tables, stand_in, table_tensors
from ps.tables.remote import Remote
from ps.torch_internals import sparing_the_compiler

Factory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def paired_optimizers(model: nn.Module, dense: Factory, sparse: Factory) -> list[Any]:
    """One for the tables and one for the rest, as far as the model has both."""
    tables: list[nn.Parameter] = [p for p in model.parameters() if isinstance(p, Remote)]
    rest = [p for p in model.parameters() if not isinstance(p, Remote)]
    return [make(group) for make, group in ((dense, rest), (sparse, tables)) if group]


def default_optimizer(model: nn.Module) -> list[Any]:
    return paired_optimizers(model, torch.optim.AdamW, torch.optim.SparseAdam)  # both at 1e-3


@dataclass(kw_only=True)
class TrainSpec:
    model: nn.Module
    objective: Objective
    feed: Feed = field(default_factory=Feed)
    optimizer: Callable[[nn.Module], Any] = default_optimizer
    scheduler: Callable[[Any, int], Any] | None = None
    configure: Configure | None = None  # it takes the place of those two
    batch_size: int = 256
    micro_batch_size: int | None = None
    epochs: int = 1
    max_steps: int | None = None
    validate_every: int | None = None
    stopper: Stopper | None = None
    solver: Solver | None = None  # it takes the optimizer's place, and a batch is all rows
    seed: int = 0
    clip_norm: float | None = None
    precision: str = "fp32"
    device: str = "auto"
    metrics: dict[str, Any] = field(default_factory=dict)  # as `name_metrics` gives them
    mesh: Mesh = field(default_factory=Mesh)
    strategy: Strategy = field(init=False)
    layout: Layout = field(init=False)
    in_eval: list[str] = field(init=False)  # the parts that stay in `eval()` while the rest trains
    has_eval_weights: bool = field(init=False)  # the optimizer swaps them in, in its own `eval()`
    plateau: str | None = field(init=False)  # the score that a plateau scheduler watches
    # The tables that came with values. They stay on the driver, and `model` has stand-ins.
    first_rows: dict[str, Tensor] = field(init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "first_rows": {}}

    def __post_init__(self) -> None:
        self.batch_size = checks.integer("batch_size", self.batch_size, 1)
        self.epochs = checks.integer("epochs", self.epochs, 1)
        self.seed = checks.integer("seed", self.seed, 0)
        for name in ("micro_batch_size", "max_steps", "validate_every"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, value, 1))
        if self.clip_norm is not None:
            self.clip_norm = checks.positive("clip_norm", self.clip_norm)
        checks.one_of("device", self.device, ("auto", "cpu", "cuda"))
        halved = PRECISIONS[checks.one_of("precision", self.precision, PRECISIONS)]
        if halved and float_type(self.model) != torch.float32:
            raise SettingsError(
                f"precision={self.precision!r} keeps float32 weights, but the model's are "
                f"{float_type(self.model)}: call model.float()"
            )
        check_mesh(self.mesh)
        self.strategy = Solving(self.solver) if self.solver else strategy_of(self.mesh)
        if self.solver:
            self.optimizer, self.batch_size = lambda model: [], ALL_ROWS
        self._hollow_tables()
        rehearsal = self._rehearse()
        self.layout = self.strategy.layout(self.model, rehearsal)
        self.plateau = self._plateau(rehearsal)
        self._check_tables()
        trained = [each.name for each in self.layout.parameters + self.layout.tables]
        self.in_eval = kept_in_eval(self.model, trained)
        self.has_eval_weights = bool(rehearsal.with_modes())
        if self.mesh.codec != "none" and any("complex" in p.dtype for p in self.layout.parameters):
            raise SettingsError(f"codec={self.mesh.codec!r} cannot encode complex parameters")

    def fed(self, feed: Feed) -> "TrainSpec":
        twin = copy.copy(self)
        twin.feed, twin.first_rows = feed, self.first_rows
        return twin

    def copy(self) -> "TrainSpec":
        """With a model of its own, for one fit to put its result in. Trained weights are shared."""
        twin = self.fed(self.feed)
        trained = [self.model.get_parameter(p.name) for p in self.layout.parameters]
        twin.model = copy_but(self.model, trained)
        return twin

    def resuming(self, stored: Mapping[str, str]) -> "TrainSpec":
        """With the defaults that a stored run, of this identity, was begun under."""
        kept = self.strategy.resumed_defaults(stored).items()
        unset = {name: value for name, value in kept if getattr(self.mesh, name) is None}
        if not unset or stored.get("mode") != self.mesh.mode:
            return self
        twin = self.fed(self.feed)
        twin.mesh = dataclasses.replace(self.mesh, **unset)
        twin.strategy = strategy_of(twin.mesh)
        twin.layout = twin.strategy.layout(self.model, self._rehearse())
        return twin

    def _hollow_tables(self) -> None:
        """A sparse layer that is not trained is like any other frozen one."""
        given = self.model
        found = find_tables(given)
        trained = [name for name in found if given.get_parameter(name).requires_grad]
        for _ in range(2 if found else 0):  # once more, without those that no optimizer has
            self.model = skeleton(given)
            put_tables(self.model, {name: stand_in(name, found[name]) for name in trained})
            trained = list(self._rehearse().tables)
        if idle := [name for name in large_tables(given) if name not in trained]:
            raise SettingsError(
                f"{idle[0]} is a ps.Embedding, whose rows live with their optimizer: it cannot be "
                "frozen or left out of the optimizer. Give it lr=0, or use nn.Embedding"
            )
        self.first_rows = table_tensors(given, trained)

    def _check_tables(self) -> None:
        mesh = self.mesh
        for table in self.layout.tables:
            if table.large and mesh.topology == "star":
                raise SettingsError(
                    f"topology='star' would put all of the ps.Embedding {table.name} on the "
                    "driver: use 'sharded' or 'tree'"
                )
        if mesh.codec != "none" and not self.layout.parameters:
            raise SettingsError(
                f"codec={mesh.codec!r} encodes dense parameters, and this model has only tables"
            )

    def _rehearse(self) -> Optimizers:
        """The user's optimizers and schedulers, built on a stand-in for the model."""
        return self.make_optimizers(skeleton(self.model))

    def make_optimizers(self, model: nn.Module, length: Length | None = None) -> Optimizers:
        length = length or Length(_ANY_LENGTH, max(1, _ANY_LENGTH // self.epochs))
        configure = self.configure or partial(call_factories, self.optimizer, self.scheduler)
        with sparing_the_compiler():
            return Optimizers(model, configure(model, length))

    def _plateau(self, rehearsal: Optimizers) -> str | None:
        """The loss or, for one that looks for a maximum, the first metric."""
        if (mode := rehearsal.plateau_mode()) and rehearsal.monitor:
            return rehearsal.monitor
        if mode == "max" and not self.metrics:
            raise SettingsError("a plateau scheduler with mode='max' needs a metric")
        return mode and ("loss" if mode == "min" else next(iter(self.metrics)))

    @property
    def forward_rows(self) -> int:
        return self.micro_batch_size or self.batch_size

    @property
    def gather_refusal(self) -> str | None:
        """Why workers cannot exchange tensors within a step. None if they can."""
        if not self.strategy.in_lockstep:
            return f"needs all workers in one step, and so mode='sync', not {self.mesh.mode!r}"
        return (
            "needs a whole batch at once: leave out micro_batch_size"
            if self.micro_batch_size
            else None
        )

    def splits_shares(self, workers: int) -> bool:
        """Does a worker take more than one forward pass for its rows of a batch?"""
        return not self.solver and self.forward_rows * workers < self.batch_size

    def identity(self) -> dict[str, str]:
        """What a resumed run must have in common with the stored one."""
        state = self.model.state_dict().items()
        shapes = [(name, *t.shape, str(t.dtype)) for name, t in state if isinstance(t, Tensor)]
        rehearsal = self._rehearse()
        functions = {"loss": self.objective.function, "collate": self.feed.collate}
        return {
            **describe_code(self.model, functions | {"scheduler": self.scheduler}),
            **self.strategy.identity(),
            "model": repr(shapes),
            "set of trained parameters": repr([p.name for p in self.layout.parameters]),
            "set of sparse tables": repr([table.name for table in self.layout.tables]),
            **{f"min_count of {t.name}": str(t.min_count) for t in self.layout.tables if t.grows},
            **({} if self.solver else {"optimizer": rehearsal.describe_optimizers()}),
            "scheduler": rehearsal.describe_schedulers(),
            "loss": self.objective.describe(),
            "setting of the loss": self.objective.settings(),
            "score for the plateau scheduler": repr(self.plateau),
            "batch_size": repr(self.batch_size),
            "seed": repr(self.seed),
            "clip_norm": repr(self.clip_norm),
        }

    def optimizer_bytes(self) -> int:
        """The size of the dense optimizer's state, found by a step on a copy of the model."""
        model = copy.deepcopy(self.model)
        optimizers = self.make_optimizers(model)
        named = [(p.name, model.get_parameter(p.name)) for p in self.layout.parameters]
        for _, parameter in named:
            parameter.grad = torch.ones_like(parameter)
        optimizers.step(named)
        values = [v for _, p in named for slot in optimizers.slots(p) for v in slot.values()]
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def fixed(self) -> dict[str, Any]:
        """The model's state, less what training replaces."""
        names = [each.name for each in self.layout.parameters + self.layout.tables]
        trained = {id(self.model.get_parameter(name)) for name in names}
        state = self.model.state_dict(keep_vars=True)
        tied = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        tied -= {name for name, _ in self.model.named_parameters()}  # their second names
        fixed = {k: v for k, v in state.items() if isinstance(v, Tensor) and id(v) not in trained}
        fixed = {name: tensor for name, tensor in fixed.items() if name not in tied}
        return fixed | _beyond_state_dict(read_untrained(self.model))


def load_fixed(model: nn.Module, fixed: Mapping[str, Tensor]) -> None:
    model.load_state_dict(fixed, strict=False)
    write_untrained(model, _beyond_state_dict(fixed), torch.device("cpu"))


def _beyond_state_dict(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in entries.items() if key.endswith((TRANSIENT, EXTRA))}


_ANY_LENGTH = 1_000_000  # the true number of steps is known only once the rows are counted
