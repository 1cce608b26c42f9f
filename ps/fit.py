"""One fit, from a spec to a trained model, on whatever a launcher provides."""

import logging
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ps.coordinator.driver import AlreadyFinished, Driver, Observer
from ps.coordinator.launcher import Launcher
from ps.coordinator.world import Pace, Schedule
from ps.errors import SettingsError, StorageError
from ps.model import notices
from ps.model.modes import start_training
from ps.model.untrained import write_untrained
from ps.optim.optimizers import Optimizers
from ps.plan.model import Table
from ps.spec import TrainSpec
from ps.state.parts import State
from ps.state.progress import Progress, Record
from ps.state.run import Run, Stored
from ps.state.stopping import EarlyStopping, Stopper
from ps.step.metrics import higher_is_better
from ps.tables.layers import put_tables
from ps.tensors.convert import dtype_of
from ps.tensors.files import spill

log = logging.getLogger("psmesh")


class Fitted(NamedTuple):
    model: nn.Module
    history: list[Record]
    shapes: dict[str, tuple[int, ...]]  # of one row, by column


def fit(
    spec: TrainSpec,
    launcher: Launcher,
    run: Run,
    observer: Observer,
    *,
    validates: bool,
    resume: str = "auto",
    pace: Pace = Pace(),  # noqa: B008
    began: float | None = None,
) -> Fitted:
    """`began` is when the caller set out to load the rows, by `time.monotonic`."""
    began = began or time.monotonic()
    plateau, stopper = _plateau_entry(spec, validates), _stopper(spec, validates)
    spec = spec.copy()
    _tell(notices.of_modes(spec.model, spec.in_eval))
    start_training(spec.model, spec.in_eval)
    resumed = None
    if stored := run.start(resume):
        resumed = stored.manifest
        _check_length(resumed.progress, spec, run)
        # A script may build its model without a seed, so what is not trained is stored too.
        spec.load_fixed(stored.fixed)
        del stored
        if stopper:
            _check_best(stopper, resumed.progress, run)
    workers = launcher.choose_workers(resumed.plan.workers if resumed else None)
    if spec.layout.single_owner and workers > 1 and not spec.solver:
        log.warning("psmesh does not know how to divide this optimizer, so one server runs it all")
    _tell(notices.of_batch_norm(spec.model, workers, spec.splits_shares(workers)))
    if spec.has_eval_weights and validates:
        log.warning(
            "validation scores the optimizer's training weights, but the result has those of its "
            "eval mode: use `evaluate` for the result's scores"
        )
    schedule = Schedule(
        mesh=spec.mesh,
        workers=workers,
        layout=spec.layout,
        batch_size=spec.batch_size,
        epochs=spec.epochs,
        validates=validates,
        plateau=plateau,
        pace=pace,
        max_steps=spec.max_steps,
        validate_every=spec.validate_every,
        stopper=stopper,
        began=began,
    )
    try:
        Driver(spec, schedule, run, launcher, observer, resumed).drive()
    except AlreadyFinished:
        log.warning(
            "%s holds this run, finished, so nothing is trained. Raise epochs, or whichever limit "
            "ended it, to continue it, or set resume='never' to start again",
            run.folder,
        )
    return _gather(spec, schedule, run)


def _gather(spec: TrainSpec, schedule: Schedule, run: Run) -> Fitted:
    stored = run.latest()
    if stored is None or not schedule.is_over(end := stored.manifest.progress):
        raise StorageError(f"the last checkpoint cannot be read back from {run.folder}")
    if schedule.stopper and end.best not in (0, len(end.history)):
        del stored
        stored = _best(schedule.stopper, end, run)
        if stored is None:
            raise StorageError(f"the best checkpoint cannot be read back from {run.folder}")
        if (found := stored.manifest.progress.history) and len(found) != end.best:
            log.warning(
                "the best weights, of step %s, are damaged or missing, so the result has those of "
                "step %s, the best that are whole",
                end.history[end.best - 1]["step"],
                found[-1]["step"],
            )
            last = {**end.history[-1], "best_step": found[-1]["step"]}
            end = replace(end, history=(*end.history[:-1], last), best=0)
    if schedule.stopper and (verdict := schedule.stopper.verdict(end)):
        log.warning("%s", verdict)
    model = _assemble(spec, stored.state)
    tables = enumerate(spec.layout.tables)
    put_tables(model, {table.name: _join_table(stored, i, table, run) for i, table in tables})
    history = list(end.history)
    run.history.replace(history)
    shapes = {name: shape for c in stored.manifest.row_counts for name, shape in c.shapes.items()}
    return Fitted(model, history, shapes)


def _assemble(spec: TrainSpec, state: State) -> nn.Module:
    """The model in `eval()`, but for its tables, checked against the one that the workers had."""
    model = spec.model
    for name, weights in state.weights.items():
        parameter = model.get_parameter(name)
        parameter.data = torch.empty_like(parameter.data).copy_(weights)
    write_untrained(model, state.workers[0]["buffers"], torch.device("cpu"))
    digests = [worker.get("digests", {}) for worker in state.workers]
    changed = {name: d for each in digests[::-1] for name, d in each.get("attributes", {}).items()}
    _tell(notices.of_attributes(model, changed))
    _tell(notices.of_tensors(model.eval(), digests[0].get("tensors", {})))
    if spec.has_eval_weights:
        optimizers = Optimizers(model, spec.optimizer)
        optimizers.put_groups(state.groups)
        for name, slots in state.slots.items():
            optimizers.put_slots(name, model.get_parameter(name), slots)
        for optimizer in optimizers.with_modes():
            optimizer.eval()
    return model


def _tell(texts: Iterable[str]) -> None:
    for text in texts:
        log.warning("%s", text)


def _best(stopper: Stopper, progress: Progress, run: Run) -> Stored | None:
    """The checkpoint of the best record or, if that is not whole, the best one that is."""
    return run.latest(
        lambda manifest: manifest.progress.is_record_of(progress),
        lambda found: math.inf if found.is_best_of(progress) else stopper.merit(found.history[-1]),
    )


def _check_best(stopper: Stopper, progress: Progress, run: Run) -> None:
    """Says before training if the best weights so far are lost, and keeps the next best."""
    if not progress.best or progress.is_best_of(progress):
        return
    stored = _best(stopper, progress, run)
    if not stored or not stored.manifest.progress.is_best_of(progress):
        run.spared.update([stored.name] if stored else [])
        log.warning(
            "%s has no whole checkpoint of step %s, the best so far. Unless training improves on "
            "it, the result will be the best checkpoint that is whole",
            run.folder,
            progress.history[progress.best - 1]["step"],
        )


def _join_table(stored: Stored, index: int, table: Table, run: Run) -> Tensor:
    rows = (block.values[:, 0] for block in stored.blocks(index))
    if not table.large:
        return torch.cat([each.contiguous() for each in rows])
    return spill(rows, (table.rows, table.width), dtype_of(table.dtype), run.folder.local_path)


def _check_length(progress: Progress, spec: TrainSpec, run: Run) -> None:
    reached = {
        "epochs": progress.epoch - (not progress.step),
        "max_steps": progress.base + progress.step + (not progress.is_closed),
    }
    for name, least in reached.items():
        if least > (limit := getattr(spec, name) or least):
            raise run.refusal(f"a run that has reached {progress}, which is beyond {name}={limit}")


def _stopper(spec: TrainSpec, validates: bool) -> Stopper | None:
    if not isinstance(stopper := spec.stopper, EarlyStopping):
        return stopper
    if str(stopper.monitor).startswith("val_") and not validates:
        raise SettingsError(f"EarlyStopping watches {stopper.monitor}, which needs validation")
    scores = {f"val_{name}": higher_is_better(metric) for name, metric in spec.metrics.items()}
    return stopper.among({"loss": False, "val_loss": False, **scores})


def _plateau_entry(spec: TrainSpec, validates: bool) -> str | None:
    score = spec.plateau
    if score not in (None, "loss") and not validates:
        raise SettingsError("a plateau scheduler with mode='max' needs validation")
    return f"val_{score}" if score and validates else score
