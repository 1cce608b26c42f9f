"""A real Connect server on `local-cluster`, and clients that have no JVM and cannot be dialled."""

import re
import signal
import socket
import subprocess

import numpy as np
import pandas as pd
import pyspark
import pytest
from pyspark.ml import PipelineModel

from spark_jobs import TorchClassifier, load
from spark_jobs.cli import main
from tests.spark.test_commands import JOB
from tests.spark.test_failures import fit
from tests.support.connect import connect
from tests.support.faults import Saboteur, eventually, fragile
from tests.support.mesh import assert_same_bits, classes, mlp
from tests.support.spark import frame, write_parquet

pytestmark = [
    pytest.mark.spark,
    pytest.mark.slow,
    pytest.mark.timeout(500),
    pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="needs PySpark 4"),
]

START = """
import os, sys
from pyspark.sql import SparkSession
from tests.spark.test_failures import *

spark = SparkSession.builder.remote(sys.argv[1]).getOrCreate()
rows = frame(spark, classes())
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    try:
        with connect(tmp_path_factory.mktemp("server")) as made:
            yield made
    except PermissionError as error:
        pytest.skip(str(error))


def start(server, folder, script):
    return server.client("python", "-c", START + script, server.url, cwd=folder)


def finish(client):
    with client as command:
        assert command.wait() == 0, command.output[-5000:]
    return command


def count_listeners(server):
    """Nodes and the relay listen while they live."""
    command = ["ip", "netns", "exec", server.host.namespace, "ss", "-Htln"]
    return len(re.findall(r":410\d\b", subprocess.check_output(command, text=True)))


FIT = """
from pyspark.sql import functions as F
from ps import DataError

seen = []
result = fit(rows, workers=2, run_dir="run", callbacks=[seen.append], metrics=["accuracy"])
assert seen == result.history
right = result.predict(rows).where("prediction = label").count()
assert 100 < right == round(200 * result.evaluate(rows)["accuracy"])

rows.write.parquet(path := os.path.abspath("rows"))
stream = result.predict(spark.readStream.schema(rows.schema).parquet(path)).writeStream
stream.trigger(availableNow=True).start(format="memory", queryName="seen").awaitTermination()
assert spark.table("seen").where("prediction = label").count() == right

with pytest.raises(DataError, match="nope"):
    fit(rows.select("nope"))
with pytest.raises(DataError, match="Connection reset"):
    fit(rows.withColumn("label", F.raise_error("Connection reset").cast("long")), workers=2)
with pytest.raises(Exception, match="3 workers need 3 task slots"):
    fit(rows)
"""


def test_it_gives_the_classic_bits(spark, server, tmp_path):
    with pytest.raises(PermissionError):
        server.host.call(socket.create_connection, (server.client_host.address, 4100))
    finish(start(server, tmp_path, FIT))
    expected = fit(frame(spark, classes()), workers=2).model
    assert_same_bits(load(tmp_path / "run/model", model=fragile).model, expected)


PIPELINE = """
import numpy, torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from spark_jobs import TorchClassifier, TorchClassifierModel

def save(name, model, rows):
    numpy.save(name, [row.probability for row in model.transform(rows).sort("id").collect()])

here = os.getcwd()
save("classic", TorchClassifierModel.load(f"{here}/classic"), spark.read.parquet(f"{here}/arrays"))
rows = spark.range(90).selectExpr("id", "sin(id * 2.1) a", "cos(id * 2.1) b", "id % 3 label")
wide = torch.nn.Sequential(torch.nn.Linear(2, 60_000), torch.nn.Linear(60_000, 3))
network = TorchClassifier(model=wide, maxIter=2, numWorkers=2)
pipeline = Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), network])
fitted = pipeline.fit(rows)
network.save(f"{here}/stage")
with pytest.raises(Exception, match="stage exists: replace it"):
    fitted.stages[1].save(f"{here}/stage")
fitted.stages[1].write().overwrite().save(f"{here}/stage")
fitted.save(f"{here}/pipeline")
save("fitted", fitted, rows)
save("loaded", PipelineModel.load(f"{here}/pipeline"), rows)
"""


@pytest.mark.soak
def test_a_pipeline_fits_and_each_kind_of_session_loads_what_the_other_saved(
    spark, server, tmp_path
):
    def probabilities(model, rows):
        return np.array([row.probability for row in model.transform(rows).sort("id").collect()])

    write_parquet(tmp_path / "arrays", classes() | {"id": range(200)})
    arrays = spark.read.parquet(str(tmp_path / "arrays"))
    classic = TorchClassifier(model=mlp(), maxIter=1, numWorkers=2).fit(arrays)
    classic.save(str(tmp_path / "classic"))
    finish(start(server, tmp_path, PIPELINE))
    fitted, loaded, other = (
        np.load(tmp_path / f"{n}.npy") for n in ("fitted", "loaded", "classic")
    )
    assert fitted.shape == (90, 3)
    assert loaded == pytest.approx(fitted, abs=1e-5)
    assert other == pytest.approx(probabilities(classic, arrays), abs=1e-5)
    rows = spark.range(90).selectExpr("id", "sin(id * 2.1) a", "cos(id * 2.1) b")
    here = PipelineModel.load(str(tmp_path / "pipeline"))
    assert probabilities(here, rows) == pytest.approx(fitted, abs=1e-5)


@pytest.mark.soak
def test_the_commands(server, tmp_path):
    rows = pd.DataFrame(classes(400)["features"]).add_prefix("x")
    rows.assign(label=classes(400)["label"]).to_csv(tmp_path / "rows.csv", index=False, sep=";")
    data = f'"{tmp_path}/rows.csv"\nfeatures = {list(rows.columns)}'
    (tmp_path / "job.toml").write_text(JOB.replace('"rows.parquet"', data))
    remote = ["--", "--remote", server.url]
    trained = finish(server.client("psmesh", "train", "job.toml", *remote, cwd=tmp_path))
    assert trained.last_line == f"the model is in {tmp_path}/runs/job/model"
    assert load(tmp_path / "runs/job/model").history[-1]["val_accuracy"] > 0.8
    doctor = finish(server.client("psmesh", "doctor", cwd=tmp_path, SPARK_REMOTE=server.url))
    assert "executor 1 on" in doctor.output
    assert doctor.last_line == "no problem found"


def test_a_server_that_is_not_there(monkeypatch, capsys):
    monkeypatch.setattr("spark_jobs.job.session._CONNECT_SECONDS", 0.5)
    with socket.socket() as closed, pytest.raises(SystemExit, match="1"):
        closed.bind(("127.0.0.1", 0))
        main(["doctor", "--", "--remote", f"sc://127.0.0.1:{closed.getsockname()[1]}"])
    assert "no Connect server answers at 127.0.0.1" in capsys.readouterr().err


ENDLESS = """
from tests.support.mesh import mlp

Trainer(
    model=mlp(), loss="cross_entropy", epochs=100_000, run_dir="run",
    mesh=Mesh(workers=2, heartbeat_timeout=15, ports="4100-4109"),
    callbacks=[lambda _: print("a record", flush=True)],
).fit(rows)
"""


@pytest.mark.soak
def test_ctrl_c_saves_and_a_client_that_vanishes_leaves_no_task(server, tmp_path):
    with start(server, tmp_path, ENDLESS) as client:
        client.wait_for(lambda: "a record" in client.output)
        client.process.send_signal(signal.SIGINT)
        assert client.wait() == -signal.SIGINT, client.output[-5000:]
        assert "To resume" in client.last_line
    eventually(lambda: not count_listeners(server))
    with start(server, tmp_path, ENDLESS) as client:
        client.wait_for(lambda: "a record" in client.output)
        assert "resuming" in client.output
        assert count_listeners(server) == 3
        client.process.send_signal(signal.SIGSTOP)  # so that no connection is closed
        eventually(lambda: not count_listeners(server))
        finish(start(server, tmp_path, "fit(rows, workers=2)"))  # which needs every slot


KILLED = """
from tests.support.faults import kill_executor

fit(rows, Saboteur(os.getcwd(), {18: kill_executor}), workers=2, run_dir="run")
"""


def test_a_killed_executor_changes_no_bit(spark, server, tmp_path):
    finish(start(server, tmp_path, KILLED))
    layer, result = Saboteur(tmp_path), load(tmp_path / "run/model", model=fragile)
    assert "Lost executor" in server.server.output
    assert (len(layer.struck()), len(layer.trained())) == (1, 3), "the survivor kept its process"
    assert sum(record["recoveries"] for record in result.history) == 1
    assert_same_bits(result.model, fit(frame(spark, classes()), workers=2).model)
