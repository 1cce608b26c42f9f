"""Columns that are no tensors reach `collate` as plain Python values."""

import datetime
from decimal import Decimal

import pytest
import torch
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from torch import nn

from ps import DataError, Mesh
from spark_jobs import Trainer, load
from tests.support.mesh import assert_close, plain, sgd

pytestmark = [pytest.mark.spark, pytest.mark.slow]

DAY = datetime.date(2024, 2, 28)
NOON = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC)
# By column: its SQL, and what `collate` must get for the row `id`.
COLUMNS = {
    "words": ("array(concat('é', id), null)", lambda i: [f"é{i}", None]),
    "counts": ("map('a', id, 'b', null)", lambda i: {"a": i, "b": None}),
    "pairs": ("map(array(id), map(1, 'x'))", lambda i: [([i], {1: "x"})]),
    "day": ("date_add(date'2024-02-28', int(id))", lambda i: DAY + datetime.timedelta(i)),
    "moment": ("timestamp'2024-01-01 13:00:00+01:00'", lambda i: NOON),
    "wall": ("timestamp_ntz'2024-01-01 12:00:00'", lambda i: NOON.replace(tzinfo=None)),
    "span": ("make_dt_interval(int(id))", datetime.timedelta),
    "months": ("make_ym_interval(1, int(id))", lambda i: 12 + i),
    "uneven": ("array(array(id), array(1L, 2L))", lambda i: [[i], [1, 2]]),
    "growing": ("array_repeat(array(1), int(id))", lambda i: [[1]] * i),
    "gaps": ("array(id, nullif(id, 3))", lambda i: [i, None if i == 3 else i]),
    "order": (
        "named_struct('price', 1.25, 'a.b', x'00', 'to', if(id = 2, null, struct(id)))",
        lambda i: {"price": Decimal("1.25"), "a.b": b"\0", "to": None if i == 2 else {"id": i}},
    ),
    "vectors": (None, lambda i: [{"type": 1, "size": None, "indices": None, "values": [1.0]}]),
}
if hasattr(F, "parse_json"):  # from Spark 4
    COLUMNS["anything"] = """parse_json('{"a": [1]}')""", lambda i: '{"a":[1]}'


def collate(columns, training):
    ids = columns["id"].tolist()
    for name, (_, expected) in COLUMNS.items():
        assert repr(columns[name]) == repr(list(map(expected, ids))), name
    assert columns["grid"].shape == (len(ids), 2, 1) and columns["price"].is_floating_point()
    return columns["id"][:, None] / 10


def test_every_type_in_training_and_in_scoring(spark, tmp_path, caplog):
    made = [f"{sql} {name}" for name, (sql, _) in COLUMNS.items() if sql]
    rows = spark.range(10).selectExpr("id", *made, "array(array(id), array(1)) grid", "1.5 price")
    rows = rows.withColumn("vectors", F.array(array_to_vector(F.array(F.lit(1.0)))))
    model, job = nn.Linear(1, 2), {"optimizer": sgd, "epochs": 2}
    trainer = Trainer(
        model=model,
        loss="cross_entropy",
        features=rows.columns,
        collate=collate,
        run_dir=tmp_path,
        mesh=Mesh(workers=2),
        **job,
    )
    result = trainer.fit(rows.withColumn("label", F.col("id") % 2))
    x = torch.arange(10)[:, None] / 10
    columns = {"features": x.numpy(), "label": torch.arange(10).numpy() % 2}
    assert_close(result.model, plain(model, columns, **job))
    assert "column 'gaps' holds nulls" in caplog.text

    scored = load(tmp_path / "model").predict(rows).select("prediction").collect()
    assert [row.prediction for row in scored] == result.model(x).argmax(1).tolist()
    with pytest.raises(DataError, match="'day' has type bigint, but the model was trained on date"):
        result.predict(rows.withColumn("day", F.col("id")))
