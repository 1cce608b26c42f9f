"""A job whose [train] names a `solver`. Its model follows from the rows."""

import dataclasses
import statistics
from functools import partial
from typing import Any

import msgspec
from pyspark.sql import DataFrame

from ps import DataError, SettingsError, checks
from ps.passes.losses import OWN
from ps.solvers.linear import LeastSquares, Logistic
from ps.solvers.nmf import Factorisation
from ps.solvers.solver import Rule, Solver
from ps.stopping import Convergence
from spark_jobs.columns import select
from spark_jobs.columns.inputs import Inputs
from spark_jobs.failures import plain_spark_errors
from spark_jobs.job.file import Tables
from spark_jobs.job.settings import SOLVER_KEYS, read_settings
from spark_jobs.result import Result
from spark_jobs.scoring.builders import Builder
from spark_jobs.trainer import SETTINGS, Trainer

_DEFAULTS: dict[str, dict[str, Any]] = {
    "newton": {"l2": 0.0, "tolerance": 1e-10, "epochs": 100},
    "least_squares": {"l2": 0.0, "tolerance": 1e-10, "epochs": 100},
    "nmf": {"rank": None, "tolerance": 1e-5, "epochs": 1000},
}
_SHARED = ["solver", "seed", "device", "metrics", "callbacks", "on_invalid", "run_dir", "resume"]
_PASS_VALUES = 1 << 18  # at a time, so that a pass works in the CPU's cache
_SAMPLED_ROWS = 25
_MOST_FEATURES = 20_000  # whose Hessian takes 3.2 GB


class SolverJob:
    """Settings are checked when it is made, as a `Trainer`'s are."""

    def __init__(self, tables: Tables) -> None:
        self._name = name = checks.one_of("solver", tables["train"]["solver"], _DEFAULTS)
        known = [*_SHARED, *_DEFAULTS[name]]
        idle = [f"[{table}]" for table in ("model", "optimizer", "scheduler") if table in tables]
        idle += [k for k in tables["train"] if k in {*SETTINGS, *SOLVER_KEYS} and k not in known]
        if name == "nmf":
            idle += ["metrics"] * ("metrics" in tables["train"])
            idle += ["label"] * bool(tables.get("data", {}).get("label"))
        if idle:
            raise SettingsError(f"solver={name!r} has no use for {idle[0]}: leave it out")
        self._settings = settings = _DEFAULTS[name] | read_settings(tables, known, "solver")
        del settings["solver"]
        self._tolerance = checks.positive("tolerance", settings.pop("tolerance"))
        if name == "nmf":
            self._rank = checks.whole("rank", settings.pop("rank"), 1)
            settings["label"] = None
        else:
            self._l2 = checks.positive("l2", l2) if (l2 := settings.pop("l2")) != 0 else 0.0
        if (settings["mesh"].mode, settings["mesh"].codec) != ("sync", "none"):
            raise SettingsError("a solver needs exact sums: leave out the mesh's mode and codec")

    def fit(self, rows: DataFrame, validation: DataFrame | float | None) -> Result:
        settings = self._settings
        names = _name_values(rows, "features", settings.get("features", "features"))
        solver: Solver
        if self._name == "nmf":
            solver, loss = Factorisation(len(names), self._rank), OWN
            model = Builder(
                "ps.solvers.models:Factors", {"features": len(names), "rank": self._rank}
            )
        else:
            outputs = len(_name_values(rows, "label", settings.get("label", "label")))
            if self._name == "newton" and outputs > 1:
                raise SettingsError(f"newton takes a label of one value, not {outputs}")
            if len(names) > _MOST_FEATURES:
                raise SettingsError(
                    f"{self._name} holds a square matrix over the features, and {len(names):,} are "
                    f"more than {_MOST_FEATURES:,}: train a [model] by gradients instead"
                )
            kind, loss = (Logistic, "bce") if self._name == "newton" else (LeastSquares, "mse")
            solver = kind(names, outputs, self._l2)
            model = Builder(
                "ps.solvers.models:Linear", {"features": len(names), "outputs": outputs}
            )
        size = max(1024, _PASS_VALUES // len(names))
        trainer = _Solving(
            model=model, loss=loss, batch_size=1 << 62, micro_batch_size=size, **settings
        )
        return trainer.using(solver, self._tolerance).fit(rows, validation)


class _Solving(Trainer):
    def using(self, solver: Solver, tolerance: float) -> "_Solving":
        if self._recipe.stopper:
            raise SettingsError("a solver stops on its tolerance: leave out EarlyStopping")
        rule, stopper = partial(Rule, solver), Convergence(tolerance)
        self._recipe = dataclasses.replace(
            self._recipe, solver=solver, optimizer=rule, stopper=stopper
        )
        return self

    def _describe(self, df: DataFrame, validation: DataFrame | float | None) -> Inputs:
        """Whole numbers are measures here, and never ids."""
        inputs = super()._describe(df, validation)
        return inputs | {"features": msgspec.structs.replace(inputs["features"], dtype="float64")}


def _name_values(rows: DataFrame, role: str, columns: object) -> list[str]:
    """A name for each of a row's values, such as `x[3]`."""
    if not isinstance(columns, str | list) or not columns:
        raise SettingsError(
            f"a solver's {role} must be a column or a list of them, not {columns!r}"
        )
    names = []
    for column in [columns] if isinstance(columns, str) else columns:
        field = select.find(rows, column)
        if field.dataType.simpleString().startswith(("array", "vector")):
            names += [f"{column}[{i}]" for i in range(_width(rows, field.name))]
        else:
            names.append(column)
    return names


def _width(rows: DataFrame, name: str) -> int:
    """The commonest among the first rows."""
    with plain_spark_errors():
        first = rows.select(select.quoted(name).alias("row")).dropna().take(_SAMPLED_ROWS)
    widths = [_count(row[0]) for row in first]
    if not any(widths):
        raise DataError(f"the training data has no rows with values in column {name!r}")
    return statistics.mode(filter(None, widths))


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, list) else getattr(value, "size", 1)
