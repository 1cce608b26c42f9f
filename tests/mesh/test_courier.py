"""The threads that serve a GPU, on the CPU. A lane with slow events stands in for CUDA's."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from ps.lanes import Lane
from ps.node import generation
from ps.processes import ProcessLauncher
from ps.worker import loader
from tests.support.faults import Saboteur, kill
from tests.support.mesh import EAGER, Rows, assert_same_bits, classes, mlp, recoveries, sgd, train


@dataclass
class Lagging(Lane):
    """Also a source of rows, and so installs itself in each node's process."""

    folder: Path
    concurrent = True

    def __call__(self, rank, workers):
        generation.open_lane = loader.open_lane = lambda device: self
        return Rows(classes())(rank, workers)

    def mark(self, used):
        return self

    def synchronize(self):
        (self.folder / threading.current_thread().name).touch()
        time.sleep(0.002)


@pytest.mark.parametrize(
    "mesh", [{}, {"mode": "stale", "staleness": 0}, {"mode": "local_sgd", "codec": "threshold"}]
)
def test_pushes_that_go_by_courier_change_no_bit(tmp_path, mesh):
    def model(layer):
        torch.manual_seed(0)
        return mlp(3, nn.Linear(32, 1024), layer, nn.Linear(1024, 1536), nn.Linear(1536, 32))

    saboteur, job = Saboteur(tmp_path, {5: kill}), {"optimizer": sgd, "mesh": mesh, "pace": EAGER}
    workers = 1 if "staleness" in mesh else 2  # with more, timing would decide the bits
    launcher = ProcessLauncher(Lagging(tmp_path), workers)
    fitted = train(model(saboteur), classes(), workers, launcher=launcher, **job)
    assert list(tmp_path.glob("psmesh-courier*")) and recoveries(fitted) == 1
    assert_same_bits(fitted.model, train(model(nn.Identity()), classes(), workers, **job).model)
