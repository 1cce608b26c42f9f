"""Reads a `LightningModule`'s hooks and optimizers. Lightning is never imported here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ps.errors import MeshError, SettingsError
from ps.optim.factories import Configuration, Length, check_optimizers

_PACKAGES = ("lightning", "pytorch_lightning")
_HOOKS = {
    "backward", "configure_callbacks", "configure_gradient_clipping", "configure_model",
    "configure_sharded_model", "lr_scheduler_step", "optimizer_step", "optimizer_zero_grad",
    "setup", "teardown", "training_epoch_end", "training_step_end", "transfer_batch_to_device",
    "validation_epoch_end", "validation_step_end",
}  # fmt: skip


def overrides(model: nn.Module, method: str) -> bool:
    """Is this a `LightningModule` whose class has a method of that name of its own?"""
    owners = [kind for kind in type(model).__mro__ if method in vars(kind)]
    return bool(_base(model) and owners) and not _is_lightnings(owners[0])


def check_hooks(model: nn.Module) -> None:
    """Refuses what Lightning's `fit` or `predict` would call, and psmesh would not."""
    if not getattr(model, "automatic_optimization", True):
        raise SettingsError(
            "automatic_optimization is False, but psmesh's servers run the optimizer: return the "
            "loss from training_step, and leave backward and the step to them"
        )
    names = {name for name in dir(_base(model)) if name.startswith("on_") and "_test_" not in name}
    if hooks := sorted(name for name in names | _HOOKS if overrides(model, name)):
        raise SettingsError(
            f"{type(model).__name__} has the hook {', '.join(hooks)}, which psmesh would not call: "
            "move that code into a step, the constructor or one of the Trainer's callbacks"
        )


@dataclass
class StandIn:
    """What a module finds as `self.trainer`."""

    estimated_stepping_batches: int
    num_training_batches: int
    current_epoch: int = 0
    global_step: int = 0
    training: bool = False
    validating: bool = False
    sanity_checking = barebones = False
    is_global_zero = True
    accumulate_grad_batches = 1
    logger = progress_bar_callback = None
    loggers = ()

    @property
    def max_epochs(self) -> int:
        return -(-self.estimated_stepping_batches // self.num_training_batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        hint = ". In place of self.all_gather, call ps.all_gather" * (name == "strategy")
        raise SettingsError(f"the model uses Lightning's trainer.{name}, which psmesh lacks{hint}")


@contextmanager
def attached(model: Any, trainer: StandIn) -> Iterator[None]:
    model.trainer = trainer
    try:
        yield
    finally:
        model.trainer = None


class Periodic:
    """Steps a scheduler once in so many steps."""

    def __init__(self, scheduler: Any, period: int) -> None:
        self.inner = scheduler
        self._period = period
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % self._period == 0:
            self.inner.step()


def configure(model: Any, length: Length) -> Configuration:
    """Calls `configure_optimizers`, and reads any of the forms that it may return."""
    try:
        with attached(model, StandIn(*length)):
            made = model.configure_optimizers()
    except MeshError:
        raise
    except Exception as error:
        raise SettingsError(f"configure_optimizers failed: {error!r}") from error
    if isinstance(made, list | tuple) and len(made) == 1:
        (made,) = made
    monitor = schedulers = None
    if isinstance(made, Mapping):
        schedulers, monitor = made.get("lr_scheduler"), made.get("monitor")
        made = made.get("optimizer")
    elif isinstance(made, list | tuple) and len(made) == 2 and isinstance(made[0], list):
        made, schedulers = made
    if len(optimizers := _listed(made)) != 1:
        raise SettingsError(
            f"configure_optimizers gave {len(optimizers)} optimizers. Lightning's automatic "
            "optimization takes one, and psmesh runs no other"
        )
    check_optimizers(optimizers, model)
    entries = [e if isinstance(e, Mapping) else {"scheduler": e} for e in _listed(schedulers)]
    for entry in entries:
        if entry.get("reduce_on_plateau") or isinstance(entry["scheduler"], ReduceLROnPlateau):
            return _with_plateau(optimizers, entries, entry.get("monitor", monitor))
    return Configuration(optimizers, [_periodic(entry, length) for entry in entries])


def _periodic(entry: Mapping[str, Any], length: Length) -> Periodic:
    interval, frequency = entry.get("interval", "epoch"), entry.get("frequency", 1)
    if interval not in ("epoch", "step") or (interval == "step" and frequency != 1):
        raise SettingsError(
            f"a scheduler with interval={interval!r} and frequency={frequency} is not supported: "
            "step it after each step, or after so many epochs"
        )
    return Periodic(
        entry["scheduler"], 1 if interval == "step" else frequency * length.steps_per_epoch
    )


def _with_plateau(optimizers: list[Any], entries: list[Any], monitor: str | None) -> Configuration:
    entry = entries[0]
    usual = entry.get("interval", "epoch") == "epoch" and entry.get("frequency", 1) == 1
    if len(entries) > 1 or not usual or not isinstance(entry["scheduler"], ReduceLROnPlateau):
        raise SettingsError(
            "a scheduler that watches a value must be a ReduceLROnPlateau, be the only one, and "
            "have interval='epoch' and frequency=1"
        )
    if not monitor:
        raise SettingsError("ReduceLROnPlateau needs a monitor: the name of a logged value")
    return Configuration(optimizers, [entry["scheduler"]], monitor)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _base(model: nn.Module) -> type | None:
    found = (kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
    return next(filter(_is_lightnings, found), None)


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _PACKAGES
