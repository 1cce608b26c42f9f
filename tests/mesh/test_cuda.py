"""These need a GPU, and no Spark. Each compares with the CPU, or with an undisturbed run."""

import pytest
import torch
from torch import nn

import ps
from ps import TrainingError
from ps.passes.feed import Feed
from ps.processes import ProcessLauncher
from ps.solvers.linear import LeastSquares
from ps.solvers.models import Linear
from tests.support.faults import Saboteur, adam, fragile, kill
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
    values,
)
from tests.support.solvers import solve

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

ROWS = Rows(classes(), validation=classes(seed=1))


def is_on_gpu(layer, inputs):
    assert inputs[0].is_cuda


def on_gpu(model, rows=ROWS, workers=2, **settings):
    model.register_forward_pre_hook(is_on_gpu)
    return train(
        model, rows, workers, launcher=ProcessLauncher(rows, workers, gpu="cuda:0"), **settings
    )


def wide():
    """Enough shards that pushes leave during backward."""
    torch.manual_seed(0)
    return mlp(3, nn.Linear(32, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Linear(2048, 32))


@pytest.mark.parametrize(
    ("model", "workers", "clip_norm"), [(mlp, 1, 1.0), (mlp, 2, 1.0), (wide, 2, None)]
)
def test_replicas_match_plain_pytorch(model, workers, clip_norm):
    job = {"optimizer": adam if model is mlp else sgd, "clip_norm": clip_norm, "epochs": 2}
    fitted = on_gpu(model(), workers=workers, metrics=["accuracy"], **job)
    assert_close(fitted.model, plain(model(), ROWS, workers, **job), tolerance=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"mesh": {"codec": "int4", "servers": 1}},
        {"mesh": {"codec": "fp16", "topology": "tree"}},
        {"mesh": {"mode": "stale", "staleness": 1, "codec": "int8"}},
        {"mesh": {"mode": "local_sgd", "codec": "threshold", "density": 0.2}},
        {"feed": Feed(lambda columns, _: columns["x"], {"features": "x"})},
    ],
)
def test_every_way_of_training_learns(settings):
    fitted = on_gpu(mlp(), optimizer=adam, epochs=6, metrics=["accuracy"], **settings)
    assert fitted.history[-1]["val_accuracy"] > 0.8


class Recurrent(nn.Module):
    """cuDNN moves an RNN's weights into one block."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 3, 4))[0][:, -1])


def test_an_lstm_matches_plain_pytorch():
    model = Recurrent()
    expected = plain(model, ROWS, optimizer=sgd)
    assert_close(on_gpu(model, optimizer=sgd).model, expected, tolerance=1e-3)


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_a_killed_worker_changes_no_bit(tmp_path, codec):
    saboteur = Saboteur(tmp_path, {9: kill})
    job = {"optimizer": adam, "epochs": 3, "pace": EAGER, "mesh": {"codec": codec}}
    fitted = on_gpu(fragile(saboteur), **job)
    assert len(saboteur.struck()) == 1 == recoveries(fitted)
    assert_same_bits(fitted.model, on_gpu(fragile(), **job).model)


def test_a_table_matches_the_cpu():
    model = nn.Sequential(ps.Embedding(50, 4), nn.Flatten(), nn.Linear(48, 3))
    rows = Rows({**classes(), "features": (abs(classes()["features"]) * 9).astype("int64")})
    job = {"optimizer": lambda m: torch.optim.SGD(m.parameters(), lr=0.1)}
    expected = train(model, rows, **job).model
    assert_close(on_gpu(model, rows, **job).model, expected, 1e-4)


def test_a_solver_finds_the_weights():
    rows, model = Rows(values()), Linear(12, 1)
    model.register_forward_pre_hook(is_on_gpu)
    solver, launcher = LeastSquares("abcdefghijkl", 1, l2=0), ProcessLauncher(rows, 2, gpu="cuda:0")
    weights = solve(model, solver, rows, launcher=launcher).model.weight
    assert weights[0].tolist() == pytest.approx([1, -2, *[0] * 10], abs=1e-6)


def test_running_out_of_memory_suggests_smaller_passes(tmp_path):
    saboteur = Saboteur(tmp_path, {2: lambda: torch.empty(1 << 40, device="cuda")})
    with pytest.raises(TrainingError, match="Out of memory: set micro_batch_size"):
        on_gpu(mlp(3, saboteur))
    assert saboteur.struck()
