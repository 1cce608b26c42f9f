"""Column types, on real Spark. `tests/unit/test_decode.py` has the invalid rows in detail."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from ps import DataError, Mesh, SettingsError
from spark_jobs import Trainer
from tests.support.mesh import assert_close, classes, mlp, plain, sgd
from tests.support.spark import frame

pytestmark = [pytest.mark.spark, pytest.mark.slow]

CLEAN = classes(60)
CLEAN["features"] = np.maximum(CLEAN["features"].round(), 0)  # exact in every type, and sparse
CLEAN["features"][:, 0] = CLEAN["features"][:, 0] > 0


def fit(rows, model=None, **settings):
    settings = {
        "optimizer": sgd,
        "batch_size": 60,
        "epochs": 2,
        "mesh": Mesh(workers=2),
        **settings,
    }
    return Trainer(model=model or mlp(), loss="cross_entropy", **settings).fit(rows)


def assert_as_clean(model):
    assert_close(model, plain(mlp(), CLEAN, optimizer=sgd, batch_size=60, epochs=2))


def test_dense_and_sparse_vectors_mixed(spark):
    def vector(i, row):
        return (
            Vectors.sparse(12, {j: v for j, v in enumerate(row) if v})
            if i % 2
            else Vectors.dense(row)
        )

    pairs = zip(CLEAN["features"].tolist(), CLEAN["label"].tolist(), strict=True)
    data = [(vector(i, row), float(label)) for i, (row, label) in enumerate(pairs)]
    rows = spark.createDataFrame(data, ["features", "label"])
    result = fit(rows)
    assert_as_clean(result.model)
    scored = result.predict(rows)
    assert dict(scored.dtypes)["prediction"] == "double"
    assert [row.features for row in scored.collect()] == [features for features, _ in data]


def test_columns_of_many_types_and_awkward_names_are_joined(spark):
    values = F.col("features")
    rows = frame(spark, CLEAN).select(
        values[0].cast("boolean").alias("is.set"),
        values[1].cast("short").alias("a short"),
        values[2].cast("decimal(9,3)").alias("Price"),
        F.slice(values, 4, 3).cast("array<int>").alias("in`ts"),
        F.array(F.slice(values, 7, 3), F.slice(values, 10, 3)).alias("nested"),
        F.col("label").cast("byte").alias("LABEL"),
    )
    result = fit(rows, features=["is.set", "a short", "price", "in`ts", "nested"])
    assert_as_clean(result.model)
    assert result.predict(rows).drop("prediction", "probability").collect() == rows.collect()


def test_strings_are_classes_and_come_back_as_strings(spark):
    rows = frame(spark, CLEAN).withColumn("label", F.lit(["ant", "bee", "cat"])[F.col("label")])
    result = fit(rows)
    assert_as_clean(result.model)
    for row in result.predict(rows).collect():
        assert row.prediction == ["ant", "bee", "cat"][np.argmax(row.probability)]


def test_row_weights_count_like_repeated_rows(spark):
    rows = frame(spark, CLEAN)
    weighted = fit(rows.withColumn("w", F.when(F.col("label") == 1, 2).otherwise(1)), weight="w")
    repeated = fit(rows.union(rows.where("label = 1")), batch_size=120)
    assert_close(weighted.model, repeated.model)


def test_invalid_rows_are_an_error_or_are_counted(spark):
    rows = frame(spark, CLEAN)
    dirty = rows.union(rows.limit(7).withColumn("features", F.lit(None).cast("array<float>")))
    with pytest.raises(DataError, match="column 'features' holds a null"):
        fit(dirty)
    result = fit(dirty, on_invalid="skip")
    assert_as_clean(result.model)
    assert (result.history[0]["rows"], result.history[0]["skipped"]) == (60, 7)
    assert sum(row.prediction is None for row in result.predict(dirty).collect()) == 7


def test_mistakes_are_caught_before_any_task_starts(spark):
    rows = frame(spark, CLEAN).withColumn("day", F.current_date())
    jobs = set(spark.sparkContext.statusTracker().getJobIdsForGroup())
    with pytest.raises(SettingsError, match="unknown column 'featurs'; did you mean 'features'"):
        fit(rows, features="featurs")
    with pytest.raises(DataError, match="column 'day' has type date"):
        fit(rows, features=["features", "day"])
    with pytest.raises(SettingsError, match="must be a Spark DataFrame, not a dict"):
        fit(CLEAN)
    assert set(spark.sparkContext.statusTracker().getJobIdsForGroup()) <= jobs
