"""`dry_run`, tracebacks, and a look at a run that is not finished."""

import linecache
import os
import sys
import threading

import pytest
import torch
from torch import nn

import ps
from ps import Mesh, StorageError, TrainingError
from spark_jobs import Trainer, load
from tests.spark.test_compatibility import bag_job, bags
from tests.support.faults import fragile
from tests.support.mesh import assert_close, assert_same_bits, classes, mlp, plain, sgd
from tests.support.spark import frame
from tests.support.towers import Towers

pytestmark = [pytest.mark.spark, pytest.mark.slow]


class Stopping(nn.Module):
    def forward(self, x):
        if torch.is_grad_enabled():
            breakpoint()
        return x


def test_a_dry_run_stops_at_a_breakpoint_and_writes_nothing(spark, tmp_path, monkeypatch):
    stops, collated = [], []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(threading.get_ident()))

    def collate(columns, training):
        collated.append(os.getpid())
        return columns["features"]

    job, rows = {"optimizer": sgd, "batch_size": 200}, frame(spark, classes())
    trainer = Trainer(
        model=mlp(3, Stopping()),
        loss="cross_entropy",
        collate=collate,
        metrics=["accuracy"],
        callbacks=[pytest.fail],
        run_dir=tmp_path / "run",
        **job,
    )
    result = trainer.dry_run(rows, rows)
    assert stops == [threading.get_ident()] * 3
    assert set(collated) == {os.getpid()}
    assert not list(tmp_path.iterdir())
    assert_close(result.model, plain(mlp(3, nn.Identity()), classes(), epochs=3, **job))
    assert result.history[0]["val_accuracy"] > 0.33


def test_a_dry_run_raises_the_users_own_error(spark):
    with pytest.raises(ZeroDivisionError):
        Trainer(model=mlp(), loss=lambda *_: 1 / 0).dry_run(frame(spark, classes()))


def test_a_dry_run_takes_tables_and_gathers(spark, caplog):
    assert isinstance(bag_job().dry_run(bags(spark), 0.3).model[0], ps.EmbeddingBag)
    result = Trainer(model=Towers(), label=None).dry_run(frame(spark, classes()), steps=1)
    assert result.history[0]["candidates"] == 200
    assert "predict would fail" in caplog.text
    assert "cannot tell how the loss" not in caplog.text


def test_a_traceback_shows_source_that_only_the_driver_has(spark, monkeypatch):
    source, name, made = "def loss(output, label):\n    return output.nothing\n", "<cell 3>", {}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), made)
    with pytest.raises(
        TrainingError, match=r'"<cell 3>", line 2, in loss\n    return output\.noth'
    ):
        Trainer(model=mlp(), loss=made["loss"]).fit(frame(spark, classes()))


@pytest.mark.parametrize("tables", [False, True])
def test_a_run_that_is_not_finished_loads(spark, tmp_path, caplog, tables):
    def fail(record, run):
        models.append(run.model())
        if record["epoch"] == 2:
            raise KeyError("struck")

    models, job = [], {"epochs": 3, "run_dir": tmp_path, "callbacks": [fail]}
    rows = bags(spark) if tables else frame(spark, classes())
    model = fragile()
    model[0].requires_grad_(False)
    plain_job = Trainer(model=model, loss="cross_entropy", mesh=Mesh(workers=2), **job)
    with pytest.raises(KeyError, match="struck"):
        (bag_job(**job) if tables else plain_job).fit(rows)
    latest = load(tmp_path)
    assert "not finished: this is its checkpoint at the end of epoch 2" in caplog.text
    assert_same_bits(latest.model, models[1])
    assert len(latest.history) == 2
    assert latest.predict(rows).where("prediction is not null").count() == rows.count()
    first = min((tmp_path / "checkpoints").iterdir())
    assert_same_bits(load(first, None if tables else fragile()).model, models[0])


def test_a_run_with_no_checkpoint_says_so(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(StorageError, match="no whole checkpoint yet"):
        load(tmp_path)
