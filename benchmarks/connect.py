"""Step rate through Spark Connect, beside a classic session: 2 workers on `local[2]`. Needs root.

The rate is by the client's clock, between the first record and the last, so it holds every round
trip through the tunnel, and the checkpoints.
"""

import sys
import tempfile
import time
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.compare import arguments, compare
from benchmarks.distributor import SIZES
from ps import Mesh
from ps_models import MLP
from spark_jobs import Trainer
from tests.support.connect import connect
from tests.support.spark import ROOT, running

ROWS, EPOCHS, BATCH_SIZE = 20_000, 4, 8  # an epoch of about 15 s, on little data


def train(url: str) -> None:
    builder = SparkSession.builder
    spark = (builder.remote(url) if url else builder.master("local[2]")).getOrCreate()
    features = f"transform(sequence(1, {SIZES[0]}), i -> float(sin(i * id))) features"
    ends: list[float] = []
    Trainer(
        model=MLP(SIZES),
        loss="cross_entropy",
        batch_size=BATCH_SIZE,
        epochs=EPOCHS,
        mesh=Mesh(workers=2),
        callbacks=[lambda _: ends.append(time.perf_counter())],
    ).fit(spark.range(ROWS).selectExpr(features, "id % 10 label"))
    Path("rate").write_text(str(ROWS / BATCH_SIZE * (EPOCHS - 1) / (ends[-1] - ends[0])))


def rate(is_remote: bool) -> float:
    script = [sys.executable, "-c", "import sys, benchmarks.connect as c; c.train(sys.argv[1])"]
    with tempfile.TemporaryDirectory() as folder:
        if is_remote:
            with (
                connect(folder, "local[2]") as server,
                server.client(*script, server.url, cwd=folder) as client,
            ):
                assert client.process.wait() == 0, client.output
        else:
            with running(*script, "", cwd=folder, path=[ROOT]) as driver:
                assert driver.process.wait() == 0, driver.output
        return float(Path(folder, "rate").read_text())


if __name__ == "__main__":
    sides = {"Connect": lambda: rate(True), "classic": lambda: rate(False)}
    rounds = arguments(__doc__, rounds=3).parse_args().rounds
    compare(f"MLP {'-'.join(map(str, SIZES))}", "steps/s", sides, rounds)
