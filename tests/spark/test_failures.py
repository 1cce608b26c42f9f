"""On real Spark, with dropout and BatchNorm, no loss changes a bit of the result."""

import signal

import pytest

from ps import Mesh
from spark_jobs import Trainer, load
from tests.support.faults import Saboteur, adam, cosine, eventually, fragile, freeze, is_gone, kill
from tests.support.mesh import assert_same_bits, classes
from tests.support.spark import LOCAL_CLUSTER, ROOT, frame, run

pytestmark = pytest.mark.spark


def fit(rows, layer=None, workers=3, mesh=None, **settings):
    """7 steps an epoch."""
    return Trainer(
        model=fragile(layer),
        loss="cross_entropy",
        optimizer=adam,
        scheduler=cosine,
        batch_size=32,
        epochs=5,
        mesh=Mesh(workers=workers, **(mesh or {})),
        **settings,
    ).fit(rows)


@pytest.fixture(scope="module")
def rows(spark):
    return frame(spark, classes())


@pytest.fixture(scope="module")
def undisturbed(rows):
    return fit(rows).model


@pytest.mark.parametrize(
    ("fault", "victims"), [(kill, 1), (kill, 2), (freeze, 1)], ids=["one", "two at once", "SIGSTOP"]
)
def test_lost_python_workers(rows, undisturbed, tmp_path, fault, victims):
    layer = Saboteur(tmp_path, {18: fault}, victims, delay=0.01)
    result = fit(rows, layer, mesh={"heartbeat_timeout": 6})
    assert len(layer.struck()) == victims
    eventually(lambda: all(map(is_gone, layer.struck())))
    assert len(layer.trained()) == 3 + victims, "the survivors kept their processes"
    assert sum(record["recoveries"] for record in result.history) >= 1
    assert_same_bits(result.model, undisturbed)


KILLED_EXECUTOR_THEN_DRIVER = """
import os, sys
from pyspark.sql import SparkSession
from tests.spark.test_failures import *
from tests.support.faults import kill_executor

def die_once(record):
    if record["epoch"] == 4 and sys.argv[1] == "first":
        kill()

spark = SparkSession.builder.getOrCreate()
strikes = {18: kill_executor} if sys.argv[1] == "first" else {}
layer = Saboteur(os.path.abspath(sys.argv[1]), strikes, delay=0.01)
fit(frame(spark, classes()), layer, workers=2, run_dir="run", callbacks=[die_once])
"""


def test_a_killed_executor_and_then_a_killed_driver(rows, tmp_path):
    (tmp_path / "job.py").write_text(KILLED_EXECUTOR_THEN_DRIVER)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    job = tmp_path / "job.py"
    first = run(
        "spark-submit",
        "--master",
        LOCAL_CLUSTER,
        job,
        "first",
        cwd=tmp_path,
        path=[ROOT],
        status=128 + signal.SIGKILL,
    )
    layer = Saboteur(tmp_path / "first")
    assert "Lost executor" in first.output
    assert (len(layer.struck()), len(layer.trained())) == (1, 3), "the survivor kept its process"

    second = run("spark-submit", "--master", "local[2]", job, "second", cwd=tmp_path, path=[ROOT])
    assert "resuming" in second.output
    assert_same_bits(load(tmp_path / "run/model", model=fragile).model, fit(rows, workers=2).model)
