"""Newton beside MLlib's LogisticRegression: 1M rows of 100 features from Parquet, on local[2].

Each side gets the fewest iterations that bring its mean loss within `GAP` of the optimum, and
features in the form that it takes: an array for us, a Vector for MLlib.
"""

import io
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.functions import array_to_vector

from benchmarks.compare import arguments, compare
from benchmarks.fresh import forget_dealt_rows, in_fresh_session
from spark_jobs.job.solvers import SolverJob

ROWS, WIDTH, GAP = 1_000_000, 100, 1e-6


def write_rows(path: str, correlation: float) -> None:
    """Features i and j are correlated by `correlation` to the power of |i - j|."""
    dice, places = np.random.default_rng(0), np.arange(WIDTH)
    mixing = np.linalg.cholesky(correlation ** np.abs(places[:, None] - places))
    features = dice.standard_normal((ROWS, WIDTH)) @ mixing.T
    logits = features @ dice.standard_normal(WIDTH)
    label = dice.logistic(size=ROWS) < 3 * logits / logits.std()
    column = pa.FixedSizeListArray.from_arrays(features.ravel(), WIDTH)
    table = pa.table({"features": column, "label": label.astype(float)})
    pq.write_table(table, path, row_group_size=20_000, use_dictionary=False)


def newton(rows, iterations: int) -> list[float]:
    """The loss after 0, 1, ... iterations."""
    train = {"solver": "newton", "epochs": iterations}
    job = SolverJob({"data": {"train": "given"}, "train": train, "mesh": {"workers": 2}})
    return [record["loss"] for record in job.fit(rows, None).history]


def mllib(rows, iterations: int) -> list[float]:
    return LogisticRegression(maxIter=iterations, tol=0).fit(rows).summary.objectiveHistory


def seconds(fit, rows, iterations: int) -> float:
    forget_dealt_rows(rows.sparkSession)
    began = time.perf_counter()
    fit(rows, iterations)
    return time.perf_counter() - began


def measure(rows, correlation: float, rounds: int) -> str:
    spark = rows.sparkSession
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as report:
        write_rows(f"{folder}/arrays", correlation)
        arrays = spark.read.parquet(f"{folder}/arrays")
        arrays.withColumn("features", array_to_vector("features")).write.parquet(
            f"{folder}/vectors"
        )
        vectors = spark.read.parquet(f"{folder}/vectors")
        losses = {newton: newton(arrays, 100), mllib: mllib(vectors, 400 if correlation else 40)}
        goal, sides = min(losses[newton]) + GAP, {}
        for fit, frame in ((newton, arrays), (mllib, vectors)):
            needed = next(i for i, loss in enumerate(losses[fit]) if loss <= goal)
            sides[f"{fit.__name__}, {needed} iterations"] = partial(seconds, fit, frame, needed)
        compare(f"Correlation {correlation}, to a loss of {goal:.6f}", "s", sides, rounds)
    return report.getvalue()


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--correlations", type=float, nargs="+", default=[0.0, 0.95])
    options = parser.parse_args()
    for correlation in options.correlations:
        print(in_fresh_session(measure, correlation, options.rounds), end="", flush=True)
