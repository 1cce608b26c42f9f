"""One fit, from a recipe to a trained model, on whatever a launcher provides."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ps.coordinator.driver import AlreadyFinished, Driver, Observer
from ps.coordinator.world import Course, Pace
from ps.errors import SettingsError, StorageError
from ps.launcher import Launcher
from ps.plan.model import Table
from ps.recipe import Recipe
from ps.state.mapping import spill
from ps.state.progress import Record
from ps.state.run import Run, Stored
from ps.tables.layers import put_tables
from ps.tensors import dtype_of
from ps.worker.buffers import load_buffers

log = logging.getLogger("psmesh")


class Fitted(NamedTuple):
    model: nn.Module
    history: list[Record]
    shapes: dict[str, tuple[int, ...]]  # of one row, by column


def fit(
    recipe: Recipe,
    launcher: Launcher,
    run: Run,
    observer: Observer,
    *,
    validates: bool,
    resume: str = "auto",
    pace: Pace = Pace(),  # noqa: B008
) -> Fitted:
    plateau = _plateau_entry(recipe, validates)
    recipe = recipe.copy()
    resumed = None
    if stored := run.start(resume):
        resumed = stored.manifest
        _check_length(stored, recipe.epochs, run)
        # A script may build its model without a seed, so what is not trained is stored too.
        recipe.model.load_state_dict(stored.fixed, strict=False)
        del stored
    workers = launcher.choose_workers(resumed.plan.workers if resumed else None)
    if recipe.layout.single_owner and workers > 1:
        log.warning("psmesh does not know how to divide this optimizer, so one server runs it all")
    course = Course(
        recipe.mesh,
        workers,
        recipe.layout,
        recipe.batch_size,
        recipe.epochs,
        validates,
        plateau,
        pace,
    )
    try:
        Driver(recipe, run, launcher, observer, resumed).drive(course)
    except AlreadyFinished:
        log.warning(
            "%s holds this run, finished, so nothing is trained. Raise epochs to continue it, or "
            "set resume='never' to start again",
            run.folder,
        )
    return _gather(recipe, run)


def _gather(recipe: Recipe, run: Run) -> Fitted:
    stored = run.latest()
    if stored is None or len(stored.manifest.progress.history) < recipe.epochs:
        raise StorageError(f"the last checkpoint cannot be read back from {run.folder}")
    model = recipe.model
    with torch.no_grad():
        for name, weights in stored.state.weights.items():
            model.get_parameter(name).copy_(weights)
    tables = enumerate(recipe.layout.tables)
    put_tables(model, {table.name: _join_table(stored, i, table, run) for i, table in tables})
    load_buffers(model, stored.state.workers[0]["buffers"], torch.device("cpu"))
    history = list(stored.manifest.progress.history)
    run.write_history(history)
    shapes = {name: shape for c in stored.manifest.censuses for name, shape in c.shapes.items()}
    return Fitted(model.eval(), history, shapes)


def _join_table(stored: Stored, index: int, table: Table, run: Run) -> Tensor:
    rows = (block.values[:, 0] for block in stored.blocks(index))
    if not table.large:
        return torch.cat([each.contiguous() for each in rows])
    return spill(rows, (table.rows, table.width), dtype_of(table.dtype), run.folder.local_path)


def _check_length(stored: Stored, epochs: int, run: Run) -> None:
    progress = stored.manifest.progress
    if len(progress.history) + bool(progress.step) > epochs:
        raise run.refusal(f"a run that has reached {progress}, which is beyond epochs={epochs}")


def _plateau_entry(recipe: Recipe, validates: bool) -> str | None:
    score = recipe.plateau()
    if score not in (None, "loss") and not validates:
        raise SettingsError("a plateau scheduler with mode='max' needs validation")
    return f"val_{score}" if score and validates else score
