"""The `psmesh` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ps import DataError, MeshError, SettingsError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Override a setting. May be repeated."),
]
SparkOptions = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- OPTIONS]", help="Options for spark-submit, such as --master."),
]


@app.callback()
def psmesh() -> None:
    """Train PyTorch models on Apache Spark."""


@app.command()
def train(job: JobFile, options: SparkOptions = None, overrides: Overrides = None) -> None:
    """Train the model that a job file describes."""
    from spark_jobs.job.file import read_job

    tables = read_job(job, overrides or ())
    from spark_jobs.job.run import train_job

    train_job(job, tables, options or ())


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    bandwidth: Annotated[str, typer.Option(help="The speed of each node's link.")] = "1Gbit",
    as_json: Annotated[bool, typer.Option("--json", help="Print every node, as JSON.")] = False,
) -> None:
    """Show the mesh that a job would get, and its cost. Starts no cluster."""
    from spark_jobs.job.file import read_job

    tables = read_job(job, overrides or ())
    from spark_jobs.job.run import plan_job

    plan_job(job, tables, bandwidth, as_json)


@app.command()
def doctor(options: SparkOptions = None, overrides: Overrides = None) -> None:
    """Check each executor's versions, device and links."""
    from spark_jobs.doctor.command import consult

    consult(overrides or (), options or ())


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 2 for a mistake in settings or data, and 1 for anything else."""
    try:
        app(arguments, prog_name="psmesh")
    except MeshError as error:
        print(f"psmesh: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, SettingsError | DataError) else 1)
