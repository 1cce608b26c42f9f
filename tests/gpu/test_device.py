"""The simulated device notices what a real one would get wrong, or refuse."""

import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch

from ps import TrainingError
from ps.exchange.wire import Wire
from ps.tensors.side_stream import CudaSideStream
from tests.gpu.support import counted, on_gpu, simulated_only
from tests.support.mesh import mlp
from tests.support.spark import ROOT

pytestmark = [pytest.mark.cuda, simulated_only]


@pytest.mark.parametrize(
    ("owner", "name", "instead", "report"),
    [
        (CudaSideStream, "after_model", lambda *_: None, "race: aten::lerp reads"),
        (CudaSideStream, "before_model", lambda *_: None, "race: aten::addmm reads on stream"),
        (torch.Tensor, "record_stream", lambda *_: None, "early free"),
        (Wire, "_write_once_copied", lambda wire, _, *frame: wire._write(*frame), "early read"),
    ],
    ids=["after_model", "before_model", "record_stream", "the wait for a copy"],
)
def test_each_synchronisation_that_is_removed_is_reported(reports, owner, name, instead, report):
    with suppress(TrainingError):  # what is read too early is NaN
        on_gpu(mlp(), prepare=partial(setattr, owner, name, instead))
    assert any(line.startswith(report) for line in reports())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x * 2 + torch.tensor(1.0), 0),
        (lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True), 0),
        (lambda x: torch.ones(4).to(x.device), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero().tolist(), 2),
    ],
)
def test_waits_are_counted(work, waits):
    values, before = torch.ones(4, device="cuda"), counted()["waits"]
    work(values)
    assert counted()["waits"] - before == waits


def test_the_benchmark_runs():
    """Its figures mean nothing here."""
    options = ["--models=mlp", "--compile=no", "--rows=2", "--steps=2"]
    command = [sys.executable, "-m", "benchmarks.gpu", *options, "--peers=plain"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert output.count("steps/s") == 3, output
