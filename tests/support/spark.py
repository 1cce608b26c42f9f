"""DataFrames from arrays, and commands in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.faults import eventually, is_gone

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
LOCAL_CLUSTER = "local-cluster[2,1,1024]"
# A JVM that lives for seconds starts much sooner without the optimising compiler.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
ENVIRONMENT = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_SUBMIT_OPTS": f"{QUICK_JVM} -Dspark.ui.enabled=false",
}


def frame(spark, columns):
    rows = zip(columns["features"].tolist(), columns["label"].tolist(), strict=True)
    kind = "long" if columns["label"].dtype.kind == "i" else "double"
    return local_frame(spark, list(rows), f"features array<float>, label {kind}")


def local_frame(spark, rows, schema):
    """Through Arrow where Spark takes it, so that reading it needs no Python worker."""
    from pyspark.sql.pandas.types import to_arrow_schema
    from pyspark.sql.types import StructType

    if spark.version.startswith("3."):
        return spark.createDataFrame(rows, schema)
    schema = StructType.fromDDL(schema)
    records = [dict(zip(schema.names, row, strict=True)) for row in rows]
    return spark.createDataFrame(pa.Table.from_pylist(records, to_arrow_schema(schema)), schema)


def write_parquet(path, columns):
    pq.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)


def confs(*settings):
    return [word for setting in settings for word in ("--conf", setting)]


def event_log(folder):
    """The settings that have Spark write its events to one plain file in `folder`."""
    folder.mkdir()
    plain = ["enabled=true", "compress=false", "rolling.enabled=false", f"dir={folder}"]
    return [f"spark.eventLog.{setting}" for setting in plain]


def events(folder, kind):
    (log,) = (path for path in folder.iterdir() if not path.name.startswith("."))
    logged = map(json.loads, log.read_text().splitlines())
    return [event for event in logged if event["Event"] == f"SparkListener{kind}"]


class Command:
    """Its output goes to a file, and every process that it starts is noted.

    `inside` is a command that sets the scene, and then becomes this one.
    """

    def __init__(self, arguments, cwd, path=(), inside=(), environment=None):
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYSPARK_")}
        variables |= ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        variables |= {name: str(value) for name, value in (environment or {}).items()}
        self._log = Path(cwd) / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*inside, BIN / arguments[0], *map(str, arguments[1:])],
                cwd=cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started = set()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]

    def wait_for(self, condition, seconds=200):
        def check():
            running = self._note_children()
            met = condition()
            assert met or running, self.output[-5000:]
            return met

        return eventually(check, seconds)

    def wait(self):
        eventually(lambda: not self._note_children(), 500)
        return self.process.returncode

    def assert_nothing_left(self):
        assert self.started
        eventually(lambda: all(is_gone(process.pid) for process in self.started))

    def kill(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # or it might start another child meanwhile
            self._note_children()
        self.process.kill()
        self.process.wait()
        for process in self.started:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _note_children(self):
        time.sleep(0.1)
        with suppress(psutil.NoSuchProcess):
            self.started.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.process.poll() is None


@contextmanager
def running(*arguments, cwd, **options):
    command = Command(arguments, cwd, **options)
    try:
        yield command
    finally:
        command.kill()


def run(*arguments, cwd, status=0, **options):
    with running(*arguments, cwd=cwd, **options) as command:
        assert command.wait() == status, command.output[-5000:]
        command.assert_nothing_left()
    return command
