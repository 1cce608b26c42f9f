"""The `psmesh` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ps import DataError, MeshError, SettingsError
from spark_jobs.job.file import read_job
from spark_jobs.job.formats import ReadSettings, parse_options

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
ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A saved model, a run_dir or a checkpoint.")
]
InputPath = Annotated[str, typer.Argument(metavar="INPUT", help="A path, a URI or table:NAME.")]
FormatFlag = Annotated[
    str | None,
    typer.Option(help="parquet, orc, csv, json or libsvm, if INPUT's extension does not tell."),
]
ReaderFlags = Annotated[
    list[str] | None,
    typer.Option(
        "--option", metavar="NAME=VALUE", help="An option of the reader. May be repeated."
    ),
]


@app.callback()
def psmesh() -> None:
    """Train PyTorch models on Apache Spark."""


@app.command()
def train(
    job: JobFile,
    options: SparkOptions = None,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run a few steps in this process, and write nothing.")
    ] = False,
) -> None:
    """Train the model that a job file describes."""
    tables = read_job(job, overrides or ())
    from spark_jobs.job.run import train_job

    train_job(job, tables, options or (), dry_run)


@app.command()
def predict(
    model: ModelPath,
    source: InputPath,
    target: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A folder or table:NAME that does not exist.")
    ],
    options: SparkOptions = None,
    format: FormatFlag = None,
    reader_options: ReaderFlags = None,
    output_format: Annotated[
        str | None,
        typer.Option(help="parquet, orc, csv or json, if OUTPUT's extension does not tell."),
    ] = None,
) -> None:
    """Write the rows of INPUT to OUTPUT, with the model's predictions."""
    reading = ReadSettings.of(format, parse_options(reader_options or ()))
    from spark_jobs.job.outputs import Destination

    output = Destination.at(target, output_format)
    from spark_jobs.job.run import predict_job
    from spark_jobs.job.session import find_modules, spark_session

    find_modules()
    with spark_session("psmesh predict", options or ()) as spark:
        predict_job(spark, model, source, reading, output)


@app.command()
def evaluate(
    model: ModelPath,
    source: InputPath,
    options: SparkOptions = None,
    format: FormatFlag = None,
    reader_options: ReaderFlags = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Print the model's loss and metrics on the rows of INPUT."""
    reading = ReadSettings.of(format, parse_options(reader_options or ()))
    from spark_jobs.job.run import evaluate_job
    from spark_jobs.job.session import find_modules, spark_session

    find_modules()
    with spark_session("psmesh evaluate", options or ()) as spark:
        evaluate_job(spark, model, source, reading, as_json)


@app.command()
def report(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A path or a URI.")],
) -> None:
    """Write report.html for a run, finished or not."""
    from ps.state.storage import Folder
    from spark_jobs.report import FILE, render_report

    folder = Folder.at(run_dir)
    folder.write(FILE, render_report(folder), durable=False)
    print(f"the report is in {folder / FILE}")


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    bandwidth: Annotated[str, typer.Option(help="The speed of each node's link.")] = "1Gbit",
    as_json: Annotated[bool, typer.Option("--json", help="Print every node, as JSON.")] = False,
) -> None:
    """Show the mesh that a job would get, and its cost. Starts no cluster."""
    tables = read_job(job, overrides or ())
    from spark_jobs.job.run import plan_job

    plan_job(job, tables, bandwidth, as_json)


@app.command()
def doctor(options: SparkOptions = None, overrides: Overrides = None) -> None:
    """Check each executor's versions, device and links."""
    from spark_jobs.doctor.command import run_doctor

    run_doctor(overrides or (), options or ())


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 2 for a mistake in settings or data, and 1 for anything else."""
    try:
        app(arguments, prog_name="psmesh")
    except MeshError as error:
        print(f"psmesh: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, SettingsError | DataError) else 1)
