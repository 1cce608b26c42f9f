"""`max_steps`, `validate_every` and early stopping."""

import pytest
import torch
from torch import nn

from ps import SettingsError
from ps.state.progress import returned
from ps.state.stopping import EarlyStopping
from tests.support.faults import Saboteur, adam, cosine, fragile, kill
from tests.support.mesh import (
    EAGER,
    Rows,
    assert_close,
    assert_same_bits,
    classes,
    mlp,
    plain,
    recoveries,
    sgd,
    train,
)

ROWS = Rows(classes(), validation=classes(60, seed=1))  # 7 steps an epoch


def noisy():
    """A third of the training labels are wrong, so a model that goes on gets worse."""
    rows = classes(96)
    rows["label"][::3] = (rows["label"][::3] + 1) % 3
    return Rows(rows, validation=classes(seed=1))


def test_records_close_within_epochs_and_change_no_weight():
    job = {"optimizer": sgd, "scheduler": cosine, "epochs": 2}
    fitted = train(mlp(), ROWS, validate_every=3, **job)
    found = [(r["epoch"], r["step"], r["steps"]) for r in fitted.history]
    assert found == [(1, 3, 3), (1, 6, 3), (1, 7, 1), (2, 9, 2), (2, 12, 3), (2, 14, 2)]
    assert sum(r["rows"] for r in fitted.history) == 400
    assert_close(fitted.model, plain(mlp(), ROWS, **job))


def test_max_steps_ends_a_run_that_can_be_continued(tmp_path):
    job = {"optimizer": adam, "epochs": 2, "run_dir": tmp_path}
    short = train(mlp(), ROWS, max_steps=10, **job)
    assert [(r["step"], "val_loss" in r) for r in short.history] == [(7, True), (10, True)]
    assert train(mlp(), ROWS, 3, max_steps=10, **job).history == short.history
    with pytest.raises(SettingsError, match="beyond max_steps=9"):
        train(mlp(), ROWS, max_steps=9, **job)
    assert_same_bits(
        train(mlp(), ROWS, **job).model, train(mlp(), ROWS, optimizer=adam, epochs=2).model
    )


def test_the_schedule_spans_max_steps():
    job = {"optimizer": sgd, "scheduler": cosine}
    fitted = train(mlp(), ROWS, epochs=50, max_steps=14, **job)
    assert_close(fitted.model, plain(mlp(), ROWS, epochs=2, **job))


def test_a_plateau_scheduler_hears_only_of_epochs():
    def plateau(optimizer, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)

    job = {"optimizer": sgd, "scheduler": plateau, "epochs": 3}
    assert_same_bits(
        train(mlp(), ROWS, validate_every=2, **job).model, train(mlp(), ROWS, **job).model
    )


@pytest.mark.parametrize("mesh", [{}, {"mode": "local_sgd", "local_steps": 3, "outer_lr": 0.5}])
def test_early_stopping_returns_the_best_weights_even_through_a_kill(tmp_path, mesh):
    def run(layer=None, **settings):
        job = {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.05), "pace": EAGER}
        return train(fragile(layer), noisy(), validate_every=2, mesh=mesh, **job, **settings)

    stopping = {"epochs": 100, "stopper": EarlyStopping(patience=6)}
    fitted = run(**stopping, run_dir=tmp_path / "run")
    losses = [record["val_loss"] for record in fitted.history]
    assert len(losses) - 1 - losses.index(min(losses)) == 6
    features, label = map(torch.from_numpy, noisy().validation.values())
    loss = nn.functional.cross_entropy(fitted.model(features), label).item()
    assert loss == pytest.approx(min(losses), rel=1e-5)
    assert_same_bits(run(**stopping, run_dir=tmp_path / "run").model, fitted.model)

    best = fitted.history[losses.index(min(losses))]["step"]
    assert returned(fitted.history)["step"] == best
    saboteur = Saboteur(tmp_path, {best + 1: kill})
    disturbed = run(saboteur, **stopping)
    assert len(saboteur.struck()) == 1 == recoveries(disturbed)
    assert_same_bits(disturbed.model, fitted.model)


def test_early_stopping_knows_which_way_a_metric_improves():
    stopper = EarlyStopping("val_accuracy", patience=100)
    fitted = train(mlp(), noisy(), optimizer=sgd, epochs=8, metrics=["accuracy"], stopper=stopper)
    features, label = map(torch.from_numpy, noisy().validation.values())
    accuracy = (fitted.model(features).argmax(1) == label).double().mean().item()
    assert accuracy == pytest.approx(max(record["val_accuracy"] for record in fitted.history))


@pytest.mark.parametrize(
    ("rows", "monitor", "message"),
    [(classes(), "val_loss", "needs validation"), (ROWS, "accuracy", "mean 'val_accuracy'")],
)
def test_a_monitor_that_no_record_holds_is_refused(rows, monitor, message):
    with pytest.raises(SettingsError, match=message):
        train(mlp(), rows, metrics=["accuracy"], stopper=EarlyStopping(monitor))
