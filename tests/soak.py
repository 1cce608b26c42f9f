"""Kills a random node again and again in one job: `python -m tests.soak [--spark] [--kills 50]`.

The weights must be those of an undisturbed run, bit for bit.
"""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from contextlib import suppress

from ps import Mesh
from tests.support.faults import Saboteur, adam, cosine, fragile, is_gone
from tests.support.mesh import assert_same_bits, classes, train
from tests.support.spark import ENVIRONMENT, frame

WORKERS = 3
ROWS = classes(2000)


def make_fit(on_spark, kills):
    job = {"optimizer": adam, "scheduler": cosine, "batch_size": 32, "epochs": 3 * kills}
    mesh = {"max_failures": 2 * kills}
    if not on_spark:
        return lambda model: train(model, ROWS, WORKERS, mesh=mesh, **job)
    from pyspark.sql import SparkSession

    from spark_jobs import Trainer

    os.environ.update(ENVIRONMENT)
    builder = SparkSession.builder.master(f"local[{WORKERS}]").config("spark.log.level", "OFF")
    rows = frame(builder.getOrCreate(), ROWS)
    job |= {"loss": "cross_entropy", "mesh": Mesh(workers=WORKERS, **mesh)}
    return lambda model: Trainer(model=model, **job).fit(rows)


def keep_killing(layer, kills, killed, done):
    """Some kills follow at once on the one before, and so land in its recovery."""
    while len(killed) < kills and not done.is_set():
        alive = [pid for pid in layer.trained() - killed if not is_gone(pid)]
        if len(alive) == WORKERS or (alive and random.random() < 0.002):
            time.sleep(random.uniform(0, 0.3))
            with suppress(ProcessLookupError):
                os.kill(victim := random.choice(alive), signal.SIGKILL)
                killed.add(victim)
        time.sleep(0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--spark", action="store_true", help="on local[3], not plain processes")
    options = parser.parse_args()
    fit = make_fit(options.spark, options.kills)
    expected = fit(fragile())
    with tempfile.TemporaryDirectory() as folder:
        layer, killed, done = Saboteur(folder), set(), threading.Event()
        killer = threading.Thread(target=keep_killing, args=(layer, options.kills, killed, done))
        killer.start()
        try:
            fitted = fit(fragile(layer))
        finally:
            done.set()
            killer.join()
    assert len(killed) == options.kills, f"the job ended after {len(killed)} kills"
    assert_same_bits(fitted.model, expected.model)
    recoveries = sum(record["recoveries"] for record in fitted.history)
    print(f"{len(killed)} kills, {recoveries} recoveries, and the same weights")


if __name__ == "__main__":
    main()
