"""Running a job file."""

import json
from collections.abc import Sequence
from pathlib import Path

from ps import MeshError, SettingsError
from ps.state.progress import returned
from ps.state.storage import Folder
from spark_jobs.display import format_scores
from spark_jobs.job.data import read_data
from spark_jobs.job.file import Tables
from spark_jobs.job.plan import describe_plan, draw_plan, parse_bandwidth
from spark_jobs.job.session import find_modules, spark_session
from spark_jobs.job.settings import make_trainer
from spark_jobs.job.solvers import SolverJob
from spark_jobs.trainer import Trainer


def train_job(path: Path, tables: Tables, options: Sequence[str]) -> None:
    find_modules(path)
    run_dir = tables.setdefault("train", {}).setdefault("run_dir", f"runs/{path.stem}")
    with spark_session(f"psmesh {path.name}", options) as spark:
        # Only now is what came with --py-files on the path.
        trainer: Trainer | SolverJob
        if "solver" in tables["train"]:
            trainer = SolverJob(tables)
            rows, validation = read_data(spark, tables, None, trainer.label is not None)
        else:
            trainer = make_trainer(tables)
            rows, validation = read_data(spark, tables, trainer._spec.model)
        try:
            history = trainer.fit(rows, validation).history
        except KeyboardInterrupt as stop:
            raise MeshError(str(stop) or "stopped by SIGINT") from None
    print(format_scores(returned(history)))
    print(f"the model is in {Folder.at(run_dir) / 'model'}", flush=True)


def plan_job(path: Path, tables: Tables, bandwidth: str, as_json: bool) -> None:
    find_modules(path)
    if "solver" in tables.get("train", {}):
        raise SettingsError("a solver's plan depends on its data, so `psmesh plan` cannot show it")
    plan = describe_plan(make_trainer(tables)._spec, parse_bandwidth(bandwidth))
    print(json.dumps(plan) if as_json else "\n".join(draw_plan(plan)))
