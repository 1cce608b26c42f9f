"""Errors that a retry would only repeat end the fit at once, and say what to change."""

import copy
import multiprocessing
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from ps import DataError, SettingsError, TrainingError
from tests.support.mesh import Rows, classes, mlp, train, values


class Picky(nn.Linear):
    def forward(self, x):
        if (x == 77).any():
            raise ZeroDivisionError("no 77s")
        return super().forward(x)


def with_value(columns, name, value):
    columns[name] = columns[name].astype(np.float32)
    columns[name][101] = value
    return columns


def test_the_users_traceback_ends_the_message_and_every_node_stops():
    with pytest.raises(TrainingError) as caught:
        train(Picky(12, 3), with_value(classes(), "features", 77), 3)
    assert str(caught.value).startswith("worker 2 on ")
    assert str(caught.value).endswith(
        'raise ZeroDivisionError("no 77s")\nZeroDivisionError: no 77s'
    )
    assert not multiprocessing.active_children()


def test_an_optimizer_that_raises():
    class Broken(torch.optim.SGD):
        def step(self, closure=None):
            raise KeyError("broken step")

    with pytest.raises(TrainingError, match="broken step"):
        train(mlp(), classes(), optimizer=lambda m: Broken(m.parameters()))


def test_a_callback_that_raises_stops_the_nodes():
    with pytest.raises(ZeroDivisionError):
        train(mlp(), classes(), epochs=3, on_record=lambda record: 1 / 0)
    assert not multiprocessing.active_children()


def test_a_loss_that_is_not_finite_names_epoch_step_and_worker():
    with pytest.raises(TrainingError, match=r"worker 1 .*loss became inf in epoch 1, step \d"):
        train(mlp(1), with_value(values(), "label", 3e38), loss="mse")


def test_weights_that_are_not_finite_reach_no_checkpoint(tmp_path):
    def finite_loss_with_nan_gradient(output, label):
        return (output * 0).abs().sqrt().mean()

    with pytest.raises(TrainingError, match="holds NaN or infinite weights"):
        train(
            mlp(), classes(), loss=finite_loss_with_nan_gradient, batch_size=200, run_dir=tmp_path
        )
    assert not list(tmp_path.glob("checkpoints/*/manifest.json"))


@pytest.mark.parametrize("value", [1.5, 3, -2])
def test_a_label_that_is_no_class(value):
    with pytest.raises(DataError, match=f"column 'label' holds {value}, .* classes are 0 to 2"):
        train(mlp(), with_value(classes(), "label", value))


def test_an_output_that_does_not_fit_the_label():
    with pytest.raises(DataError, match=r"output has shape \(\d+, 3\).*'label' gives \(\d+,\)"):
        train(mlp(3), values(), loss="mse")


def test_no_rows():
    with pytest.raises(DataError, match="training data has no rows"):
        train(mlp(), classes(0))
    with pytest.raises(DataError, match="validation data has no rows"):
        train(mlp(), Rows(classes(), validation=classes(0)))


def test_a_module_that_only_the_driver_has(monkeypatch):
    module = types.ModuleType("driver_only")
    module.Net = type("Net", (nn.Linear,), {"__module__": "driver_only"})
    monkeypatch.setitem(sys.modules, "driver_only", module)
    with pytest.raises(SettingsError, match=r"'driver_only' is missing.*--py-files"):
        train(module.Net(12, 3), classes())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_cuda_without_a_gpu():
    with pytest.raises(SettingsError, match="finds no GPU"):
        train(mlp(), classes(), device="cuda")


def test_a_loss_that_reaches_for_the_users_own_model():
    net = mlp()

    def penalised(output, label):
        return nn.functional.cross_entropy(output, label) + net[0].weight.square().sum()

    with pytest.raises(SettingsError, match=r"shape \(32, 12\) that is not in the copy"):
        train(copy.deepcopy(net), classes(), loss=penalised)


def test_a_loss_with_no_gradient():
    with pytest.raises(SettingsError, match="the loss has no gradient"):
        train(mlp(), classes(), loss=lambda output, label: output.detach().mean())


def test_rows_that_all_weigh_nothing():
    with pytest.raises(DataError, match="every row has weight 0"):
        train(mlp(), {**classes(), "weight": np.zeros(200, np.float32)})
