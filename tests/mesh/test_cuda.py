"""These need a GPU, and no Spark."""

import pytest
import torch

from ps.processes import ProcessLauncher
from tests.support.faults import adam
from tests.support.mesh import Rows, assert_close, classes, mlp, plain, train

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def on_gpu(layer, inputs):
    assert inputs[0].is_cuda


@pytest.mark.parametrize("workers", [1, 2])
def test_replicas_run_on_their_gpu_and_match_the_cpu(workers):
    model, rows = mlp(), Rows(classes(), validation=classes(seed=1))
    model.register_forward_pre_hook(on_gpu)
    settings = {"optimizer": adam, "clip_norm": 1.0, "epochs": 2}
    launcher = ProcessLauncher(rows, workers, gpu="0")
    fitted = train(model, rows, workers, launcher=launcher, metrics=["accuracy"], **settings)
    assert_close(fitted.model, plain(mlp(), rows, workers, **settings), tolerance=1e-3)
