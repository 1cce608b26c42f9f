"""What format 1 stored opens whole in every later version. Never write these fixtures again."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from ps import Mesh
from ps_models import CNN
from spark_jobs import Trainer, load
from spark_jobs.scoring.builders import Builder
from tests.support.mesh import assert_close
from tests.support.spark import ROOT, frame

pytestmark = pytest.mark.spark

STORED = ROOT / "tests/fixtures/format-1"
ARGUMENTS = {"shape": [1, 4, 4], "classes": 3, "channels": [4]}
ROWS = {"features": np.arange(40 * 16).reshape(40, 16) ** 2 % 101 / 64, "label": np.arange(40) % 3}


def stored_job(**settings):
    return Trainer(
        model=Builder("ps_models:CNN", ARGUMENTS),
        loss="cross_entropy",
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        batch_size=10,
        mesh=Mesh(workers=2),
        **settings,
    )


def test_the_saved_model(spark):
    weights = safetensors.torch.load_file(STORED / "model/model.safetensors")
    for result in (load(STORED / "model"), load(STORED / "model", CNN(**ARGUMENTS))):
        torch.testing.assert_close(dict(result.model.state_dict()), weights, atol=0, rtol=0)
    assert result.history[0]["rows"] == 40
    expected = result.model(torch.tensor(ROWS["features"]).float()).argmax(1).tolist()
    assert [row.prediction for row in result.predict(frame(spark, ROWS)).collect()] == expected


def test_the_checkpoint_resumes(spark, tmp_path):
    shutil.copytree(STORED, tmp_path / "run")
    heard, rows = [], frame(spark, ROWS)
    resumed = stored_job(epochs=2, run_dir=tmp_path / "run", callbacks=[heard.append]).fit(rows)
    assert [record["epoch"] for record in heard] == [2]
    assert_close(resumed.model, stored_job(epochs=2).fit(rows).model, tolerance=1e-4)


def table_job(**settings):
    return Trainer(
        model=Builder(
            "ps_models:MatrixFactorisation",
            {"users": 5, "items": 7, "rank": 2, "table": "ps:Embedding"},
        ),
        loss="mse",
        features={"user": "user", "item": "item"},
        batch_size=10,
        mesh=Mesh(workers=2),
        **settings,
    )


def ratings(spark):
    return spark.range(35).selectExpr("id % 5 user", "id % 7 item", "id % 3 / 2 label")


def test_a_checkpoint_and_a_model_with_tables(spark, tmp_path):
    stored, rows = STORED.with_name("format-1-tables"), ratings(spark)
    shutil.copytree(stored, tmp_path / "run")
    result = load(stored / "model")
    assert result.evaluate(rows)["loss"] == pytest.approx(result.history[0]["val_loss"])
    heard = []
    resumed = table_job(epochs=2, run_dir=tmp_path / "run", callbacks=[heard.append]).fit(
        rows, rows
    )
    assert [record["epoch"] for record in heard] == [2]
    assert_close(resumed.model, table_job(epochs=2).fit(rows).model)
