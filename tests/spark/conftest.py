import os
import sys
from contextlib import nullcontext

import pytest

from spark_jobs.cli import main
from tests.support.spark import ENVIRONMENT
from tests.support.standalone import standalone


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    os.environ.update(ENVIRONMENT)
    builder = SparkSession.builder.master("local[4]").config(
        map={
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "4",
            "spark.default.parallelism": "2",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
            "spark.local.dir": str(tmp_path_factory.mktemp("spark")),
            "spark.log.level": "OFF",
        }
    )
    with builder.getOrCreate() as session:
        yield session


@pytest.fixture
def cluster(tmp_path):
    """A standalone master, and three hosts for workers. It never gives up on one by itself."""
    try:
        with standalone(tmp_path, hosts=3, settings=["spark.worker.timeout=1000"]) as made:
            yield made
    except PermissionError as error:
        pytest.skip(str(error))


@pytest.fixture
def psmesh(spark, tmp_path, monkeypatch, capsys):
    """Runs a command in the tests' own session, and gives what it said. "~" is `tmp_path`."""
    for module in ("session", "run"):
        monkeypatch.setattr(f"spark_jobs.job.{module}.spark_session", lambda *_: nullcontext(spark))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def psmesh(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([word.replace("~", str(tmp_path)) for word in arguments])
        said = capsys.readouterr()
        assert stop.value.code == status, said.err
        return (said.err if status else said.out).strip()

    return psmesh
