"""Runs the commands `train`, `plan`, `predict` and `evaluate`."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from pyspark.sql import DataFrame, SparkSession

from ps import DataError, MeshError, SettingsError, TrainingError
from ps.errors import revive
from ps.state.progress import returned
from ps.state.storage import Folder
from spark_jobs.columns.encoding import Category, Encoder
from spark_jobs.columns.inputs import Inputs, of_role
from spark_jobs.display import format_scores
from spark_jobs.job.cells import Needs
from spark_jobs.job.data import read_data
from spark_jobs.job.file import Tables
from spark_jobs.job.formats import ReadSettings
from spark_jobs.job.outputs import Destination
from spark_jobs.job.plan import describe_plan, draw_plan, parse_bandwidth
from spark_jobs.job.session import find_modules, spark_session
from spark_jobs.job.settings import make_trainer
from spark_jobs.job.solvers import SolverJob
from spark_jobs.job.sources import read_sources
from spark_jobs.result import load
from spark_jobs.trainer import Trainer


def train_job(path: Path, tables: Tables, options: Sequence[str], dry_run: bool = False) -> None:
    find_modules(path)
    if dry_run and "solver" in tables.get("train", {}):
        raise SettingsError("--dry-run is for a model of your own: a solver runs none of your code")
    run_dir = tables.setdefault("train", {}).setdefault("run_dir", f"runs/{path.stem}")
    with spark_session(f"psmesh {path.name}", options) as spark:
        # Only now is what came with --py-files on the path.
        trainer: Trainer | SolverJob
        if "solver" in tables["train"]:
            trainer = SolverJob(tables)
            rows, validation = read_data(spark, tables, None, trainer.label is not None)
        else:
            trainer = make_trainer(tables)
            rows, validation = read_data(spark, tables, trainer._model)
        try:
            train = trainer.dry_run if dry_run and isinstance(trainer, Trainer) else trainer.fit
            history = train(rows, validation).history
        except KeyboardInterrupt as stop:
            raise MeshError(str(stop) or "stopped by SIGINT") from None
    print(format_scores(returned(history)))
    place = f"the model is in {Folder.at(run_dir) / 'model'}"
    print("this was a dry run, so nothing is written" if dry_run else place, flush=True)


def plan_job(path: Path, tables: Tables, bandwidth: str, as_json: bool) -> None:
    find_modules(path)
    if "solver" in tables.get("train", {}):
        raise SettingsError("a solver's plan depends on its data, so `psmesh plan` cannot show it")
    plan = describe_plan(make_trainer(tables)._spec, parse_bandwidth(bandwidth))
    print(json.dumps(plan) if as_json else "\n".join(draw_plan(plan)))


def predict_job(
    spark: SparkSession, model: str, source: str, reading: ReadSettings, output: Destination
) -> None:
    output.check_free(spark)
    result = load(model)
    features = of_role(result._trained.usage.inputs, "features")
    predictions = result.predict(_read(spark, source, reading, features))
    try:
        output.write(predictions)
    except DataError as error:  # whatever a task raised, under Spark's wrapping
        _, traceback, rest = str(error).partition("Traceback (most recent call last):")
        if not traceback:
            raise
        if ours := re.search(r"^ps\.errors\.(\w+): (.*)", rest, re.M | re.S):
            raise revive(ours[1], ours[2]) from None
        raise TrainingError(f"prediction failed:\n{traceback}{rest}") from None
    print(f"the predictions are in {output.target}, as {output.format}", flush=True)


def evaluate_job(
    spark: SparkSession, model: str, source: str, reading: ReadSettings, as_json: bool
) -> None:
    result = load(model)
    scores = result.evaluate(_read(spark, source, reading, result._trained.usage.inputs))
    plain = (f"{k} {v:.6g}" if isinstance(v, float) else f"{k} {v}" for k, v in scores.items())
    print(msgspec.json.encode(scores).decode() if as_json else "\n".join(plain), flush=True)


def _is_text(encoder: Encoder) -> bool:
    """Booleans are categories too, but may be spelt in any letter case."""
    return isinstance(encoder, Category) and not set(encoder.values) <= {"true", "false"}


def _read(spark: SparkSession, source: str, reading: ReadSettings, inputs: Inputs) -> DataFrame:
    shapes = [each.shape for each in of_role(inputs, "features").values()]
    encoders = {
        name: encoder
        for each in inputs.values()
        for name, encoder in zip(each.columns, each.encoding, strict=False)
    }
    needs = Needs(
        columns=[name for each in inputs.values() for name in each.columns],
        strings=[
            *(each.columns[0] for each in inputs.values() if each.source == "string"),
            *(name for name, encoder in encoders.items() if _is_text(encoder)),
        ],
        encoded=list(encoders),
        width=math.prod(shapes[0]) if len(shapes) == 1 and shapes[0] else None,
    )
    return read_sources(spark, [source], reading, needs)[0]
