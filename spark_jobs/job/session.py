"""The Spark session of a command."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pyspark.sql import SparkSession

from ps import ClusterError, SettingsError


@contextmanager
def spark_session(name: str, options: Sequence[str]) -> Iterator[SparkSession]:
    """Join the JVM of `spark-submit`, or have it start one with `options`.

    A JVM that we start is our child. So Ctrl-C and SIGTERM come to Python while the executors
    still run, in time for a checkpoint.
    """
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        _check_launch(options)
        os.environ["PYSPARK_SUBMIT_ARGS"] = shlex.join(["--name", name, *options, "pyspark-shell"])
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    elif options:
        raise SettingsError(f"options for spark-submit go before the script: {shlex.join(options)}")
    try:
        spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    except Exception as error:
        cause = str(error).strip().splitlines()[:2]
        raise ClusterError(f"Spark did not start: {' '.join(cause)}") from None
    if spark.conf.get("spark.log.level", None) is None:
        spark.sparkContext.setLogLevel("ERROR")
    try:
        yield spark
    finally:
        with suppress(Exception):  # the JVM may be gone, and that has been reported
            spark.sparkContext.setLogLevel("OFF")  # so that the cause stays the last line
            spark.stop()


def find_modules(job: Path | None = None) -> None:
    """Puts the job file's folder and the working directory on the import path."""
    sys.path[:0] = [*([str(job.resolve().parent)] if job else []), os.getcwd()]


def _check_launch(options: Sequence[str]) -> None:
    if not os.environ.get("JAVA_HOME") and not shutil.which("java"):
        raise ClusterError("Spark needs Java 17 or later: `apt-get install default-jre-headless`")
    if "--deploy-mode cluster" in " ".join(options).replace("=", " "):
        scripts = Path(__file__).parents[1]
        raise SettingsError(
            "psmesh runs the driver here. For --deploy-mode cluster, use "
            f"`spark-submit --files JOB.toml {scripts / 'train.py'} JOB.toml`, or predict.py there"
        )
