"""DataFrames from arrays, and commands in processes of their own."""

import os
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
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_SUBMIT_OPTS": f"{QUICK_JVM} -Dspark.ui.enabled=false",
}


def frame(spark, columns):
    rows = zip(columns["features"].tolist(), columns["label"].tolist(), strict=True)
    kind = "long" if columns["label"].dtype.kind == "i" else "double"
    return local_frame(spark, list(rows), f"features array<float>, label {kind}")


def local_frame(spark, rows, schema):
    """Through Arrow, so that reading it needs no Python worker."""
    from pyspark.sql.pandas.types import to_arrow_schema
    from pyspark.sql.types import StructType

    schema = StructType.fromDDL(schema)
    records = [dict(zip(schema.names, row, strict=True)) for row in rows]
    return spark.createDataFrame(pa.Table.from_pylist(records, to_arrow_schema(schema)), schema)


def write_parquet(path, columns):
    pq.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)


class Command:
    """Its output goes to a file, and every process that it starts is noted."""

    def __init__(self, arguments, cwd, path=()):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYSPARK_")}
        environment |= ENVIRONMENT | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, path))
        self._log = Path(cwd) / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / arguments[0], *map(str, arguments[1:])],
                cwd=cwd,
                env=environment,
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

    def wait_for(self, condition):
        def check():
            running = self._note_children()
            met = condition()
            assert met or running, self.output[-5000:]
            return met

        return eventually(check, 200)

    def wait(self):
        eventually(lambda: not self._note_children(), 200)
        return self.process.returncode

    def assert_nothing_left(self):
        assert self.started
        eventually(lambda: all(is_gone(process.pid) for process in self.started))

    def _note_children(self):
        time.sleep(0.1)
        with suppress(psutil.NoSuchProcess):
            self.started.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.process.poll() is None


@contextmanager
def running(*arguments, cwd, path=()):
    command = Command(arguments, cwd, path)
    try:
        yield command
    finally:
        command.process.kill()
        command.process.wait()
        for process in command.started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run(*arguments, cwd, path=(), status=0):
    with running(*arguments, cwd=cwd, path=path) as command:
        assert command.wait() == status, command.output[-5000:]
        command.assert_nothing_left()
    return command
