"""Strings and bytes through `collate`; dicts of features and labels; models with their own loss."""

import json
import os

import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

from ps import DataError, Mesh, SettingsError, TrainingError
from spark_jobs import EarlyStopping, Trainer, load
from tests.support.mesh import assert_close, classes, mlp, sgd
from tests.support.spark import frame, local_frame

pytestmark = [pytest.mark.spark, pytest.mark.slow]

JOB = {"optimizer": sgd, "batch_size": 200, "epochs": 3, "mesh": Mesh(workers=2)}
ROWS = classes()
FEATURES = torch.from_numpy(ROWS["features"])


def parse(columns, training):
    """Half of each row is JSON in a string, and half in bytes."""
    pairs = zip(columns["the text"], columns["blob"], strict=True)
    return torch.tensor([json.loads(text[1:]) + json.loads(blob) for text, blob in pairs])


@pytest.fixture(scope="module")
def encoded(spark):
    rows = [
        ("é" + json.dumps(x[:6]), json.dumps(x[6:]).encode(), "abc"[y])
        for x, y in zip(FEATURES.tolist(), ROWS["label"], strict=True)
    ]
    return local_frame(spark, rows, "`the text` string, blob binary, label string")


@pytest.fixture(scope="module")
def expected(spark):
    return Trainer(model=mlp(), loss="cross_entropy", **JOB).fit(frame(spark, ROWS)).model


def test_collate_trains_scores_and_is_saved(encoded, expected, tmp_path):
    nulls = encoded.limit(1).withColumn("blob", F.lit(None).cast("binary"))
    result = Trainer(
        model=mlp(),
        loss="cross_entropy",
        features=["the text", "blob"],
        collate=lambda columns, training: parse(columns, training),
        callbacks=[EarlyStopping("loss")],
        on_invalid="skip",
        run_dir=tmp_path,
        **JOB,
    ).fit(encoded.union(nulls))
    assert_close(result.model, expected)
    assert result.history[0]["skipped"] == 1
    assert "Loss and metrics" in (tmp_path / "report.html").read_text()

    guesses = ["abc"[i] for i in expected(FEATURES).argmax(1)]
    for scorer in result, load(tmp_path / "model"), load(tmp_path / "model", mlp, parse):
        scored = scorer.predict(nulls.union(encoded).drop("label"))
        assert [row.prediction for row in scored.collect()] == [None, *guesses]
    assert load(tmp_path / "model").predict(encoded.limit(0)).columns[3:] == scored.columns[2:]
    with pytest.raises(SettingsError, match="pass collate= to load"):
        load(tmp_path / "model", mlp).predict(encoded)
    with pytest.raises(TrainingError, match=r"(?s)prediction failed.*JSONDecodeError"):
        load(tmp_path / "model").predict(encoded.withColumn("the text", F.lit("??")))


def test_strings_need_collate(encoded):
    with pytest.raises(DataError, match="a collate function can make tensors of it"):
        Trainer(model=mlp(), loss="cross_entropy", features="blob").fit(encoded)


def test_collate_makes_the_label_of_a_column_that_predict_can_do_without(encoded, expected):
    def collate(columns, training):
        inputs = parse(columns, training)
        return (inputs, list(map("abc".index, columns["label"]))) if "label" in columns else inputs

    job = {"features": encoded.columns, "label": None, "collate": collate, **JOB}
    result = Trainer(model=mlp(), loss="cross_entropy", **job).fit(encoded)
    assert_close(result.model, expected)
    found = [row.prediction for row in result.predict(encoded.drop("label")).collect()]
    assert found == expected(FEATURES).argmax(1).tolist()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, left, right, target=None):
        scores = self.net(torch.cat([left, right], 1))
        if target is not None:
            return {"loss": nn.functional.cross_entropy(scores, target), "logits": scores}
        return {"scores": scores, "first": scores[:, 0]}


def test_dicts_of_features_and_labels(spark, expected):
    def loss(output, label):
        return nn.functional.cross_entropy(output["scores"], label["kind"]) + 0 * label["x"].sum()

    rows = frame(spark, ROWS).select(
        F.slice("features", 1, 10).alias("a"),
        *(F.col("features")[i].alias(f"x{i}") for i in (10, 11)),
        "label",
    )
    features = {"left": "a", "right": ["x10", "x11"]}
    job = {"features": features, "label": {"kind": "label", "x": "x10"}, **JOB}
    result = Trainer(model=Heads(), loss=loss, **job).fit(rows)
    assert_close(result.model.net, expected)
    found = [row.prediction for row in result.predict(rows).collect()]
    torch.testing.assert_close(torch.tensor([each.scores for each in found]), expected(FEATURES))
    assert [each.first for each in found] == [each.scores[0] for each in found]

    own = Trainer(model=Heads(), features=features | {"target": "label"}, label=None, **JOB).fit(
        rows
    )
    assert_close(own.model.net, expected)
    assert own.evaluate(rows) == pytest.approx(result.evaluate(rows))


class Counted(nn.Sequential):
    """Notes each time that it is unpickled."""

    def __setstate__(self, state):
        super().__setstate__(state)
        if self.folder:
            with (self.folder / str(os.getpid())).open("a") as file:
                file.write(".")


def test_predict_keeps_every_column_and_loads_the_model_once_a_process(spark, tmp_path):
    model = Counted(mlp())
    model.folder = None
    result = Trainer(model=model, loss="cross_entropy", **JOB).fit(frame(spark, ROWS))
    result.model.folder = tmp_path
    odd = [
        "null",
        "map(1, array(label))",
        "timestamp'2020-01-01 10:00'",
        "interval 1 day",
        "1",
        "1",
    ]
    rows = frame(spark, ROWS).selectExpr("*", *odd).repartition(12).cache()
    scored = result.predict(rows)
    assert scored.schema[:-2] == rows.schema
    assert [row[:-2] for row in scored.collect()] == [row[:] for row in rows.collect()]
    loads = [path.read_text() for path in tmp_path.iterdir() if path.name != str(os.getpid())]
    assert set(loads) == {"."} and len(loads) < 12
    rows.unpersist()


class Transposed(nn.Module):
    def forward(self, x):
        return x.mT


def test_a_tagger_predicts_a_list_however_short_the_batch(spark):
    def pad(columns, training):
        ids = nn.utils.rnn.pad_sequence(columns["ids"], batch_first=True)
        return (ids, nn.utils.rnn.pad_sequence(columns["tags"], True)) if "tags" in columns else ids

    lists = [[1, 2, 0], [2], [0, 1]] * 4
    rows = local_frame(spark, [(ids, ids) for ids in lists], "ids array<long>, tags array<long>")
    model = nn.Sequential(nn.Embedding(3, 3), Transposed())
    job = JOB | {"features": "ids", "label": "tags", "collate": pad, "epochs": 40}
    result = Trainer(model=model, loss="cross_entropy", **job).fit(rows)
    assert result.predict(rows).first().prediction == [1, 2, 0]
    assert result.predict(rows.where("size(ids) = 1")).first().prediction == [2]
