"""History, predictions, scores and saved models."""

import json

import pytest
import safetensors.torch
import torch
from pyspark.sql import functions as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from ps import DataError, Mesh, SettingsError, StorageError
from spark_jobs import Trainer, load
from tests.support.faults import fragile
from tests.support.mesh import assert_same_bits, classes, mlp, sgd, values
from tests.support.spark import frame

pytestmark = pytest.mark.spark

HELD = classes(90, seed=1)
SETTINGS = {"optimizer": sgd, "batch_size": 32, "epochs": 3, "mesh": Mesh(workers=2)}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def result(spark, run_dir):
    metrics = ["accuracy", MulticlassAccuracy(3, average="micro")]
    trainer = Trainer(
        model=fragile(), loss="cross_entropy", metrics=metrics, run_dir=run_dir, **SETTINGS
    )
    return trainer.fit(frame(spark, classes()), validation=frame(spark, HELD))


def outputs(model, columns):
    with torch.no_grad():
        return model(torch.from_numpy(columns["features"]))


def test_validation_and_evaluate_score_the_returned_model(spark, result):
    logits, labels = outputs(result.model, HELD), torch.from_numpy(HELD["label"])
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    loss = nn.functional.cross_entropy(logits, labels).item()
    expected = {"loss": loss, "accuracy": accuracy, "multiclass_accuracy": accuracy}
    assert accuracy > 0.7
    assert {k: result.history[-1][f"val_{k}"] for k in expected} == pytest.approx(expected)
    doubles = frame(spark, HELD).withColumn("label", F.col("label").cast("double"))
    assert result.evaluate(doubles.repartition(3)) == pytest.approx(expected)


def test_history_is_also_on_disk(result, run_dir):
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == result.history
    counts = [(r["epoch"], r["rows"], r["steps"], r["recoveries"]) for r in result.history]
    assert counts == [(epoch, 200, 7, 0) for epoch in (1, 2, 3)]
    assert all(r["seconds"] > 0 and r["bytes_sent"] > 0 for r in result.history)


def test_predict_gives_what_the_model_gives(spark, result):
    scored = result.predict(frame(spark, HELD).drop("label"))
    assert scored.dtypes[1:] == [("prediction", "bigint"), ("probability", "array<double>")]
    expected = outputs(result.model, HELD).double().softmax(1)
    rows = scored.collect()
    chances = torch.tensor([row.probability for row in rows], dtype=torch.float64)
    torch.testing.assert_close(chances, expected, atol=1e-6, rtol=0)
    assert [row.prediction for row in rows] == expected.argmax(1).tolist()
    with pytest.raises(DataError, match="already has a column 'prediction'"):
        result.predict(scored)


def test_evaluate_reports_bad_rows_plainly(spark, result):
    with pytest.raises(DataError, match="a row of length 5, not 12"):
        result.evaluate(frame(spark, classes(width=5)))
    with pytest.raises(DataError, match="no valid rows"):
        result.evaluate(frame(spark, HELD).limit(0))


def test_a_saved_model_loads_with_or_without_its_code(spark, result, run_dir, tmp_path):
    whole = load(run_dir / "model")
    assert_same_bits(whole.model, result.model)
    assert whole.history == result.history
    whole.save(tmp_path)
    (tmp_path / "code.pickle").write_bytes(b"never read")
    bare = load(tmp_path, model=fragile)
    assert_same_bits(bare.model, result.model)
    accuracy = bare.evaluate(frame(spark, HELD))["accuracy"]
    assert accuracy == pytest.approx(result.history[-1]["val_accuracy"])
    fragile().load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    with pytest.raises(StorageError, match=r"code\.pickle is damaged"):
        load(tmp_path)
    with pytest.raises(SettingsError, match="do not fit this model"):
        load(tmp_path, model=mlp())
    assert_same_bits(load(run_dir).model, result.model)


def test_regression_with_a_fraction_held_out(spark):
    trainer = Trainer(model=mlp(1), loss="mse", metrics=["rmse"], **SETTINGS)
    result = trainer.fit(frame(spark, values()), validation=0.25)
    last = result.history[-1]
    assert 130 < last["rows"] < 170
    assert last["val_rmse"] == pytest.approx(last["val_loss"] ** 0.5)
    scored = result.predict(frame(spark, values(20)))
    assert scored.dtypes[2:] == [("prediction", "double")]
    expected = outputs(result.model, values(20))[:, 0].tolist()
    assert [row.prediction for row in scored.collect()] == pytest.approx(expected, abs=1e-5)


def test_boolean_labels_with_one_logit(spark):
    rows = frame(spark, values()).withColumn("label", F.col("label") > 0)
    result = Trainer(model=mlp(1), loss="bce", metrics=["auc"], **SETTINGS).fit(rows, rows)
    assert result.history[-1]["val_auc"] > 0.95
    assert all(r.prediction is (r.probability[1] > 0.5) for r in result.predict(rows).collect())
