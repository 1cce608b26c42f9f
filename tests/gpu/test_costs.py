"""What a step costs the host, as the simulated device counts it, for a model of 340 MB."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from ps.coordinator.world import Pace
from tests.gpu.support import Probe, counted, on_gpu, simulated_only
from tests.support.faults import adam
from tests.support.mesh import Rows, classes, mlp

pytestmark = [pytest.mark.cuda, simulated_only, pytest.mark.timeout(600)]

FIRST, LAST = 2, 4  # passes, counted from 0, that lie inside the second leg


class Enough(Exception):
    pass


def transformer(probe):
    """Of BERT-base's size, over 3 tokens."""
    layer = partial(nn.TransformerEncoderLayer, 768, 12, 3072, batch_first=True)
    layers = [probe, nn.Unflatten(1, (3, 4)), nn.Linear(4, 768), *(layer() for _ in range(12))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3 * 768, 3))


def step_costs(folder, model, workers, columns=None, **settings):
    """The mean for a step, in the worker where that is highest."""

    def stop(record):
        raise Enough

    folder.mkdir(exist_ok=True)
    probe, rows = Probe(folder, counted), classes(2 * workers * (LAST + 1))
    rows |= {name: make(rows) for name, make in (columns or {}).items()}
    pace = Pace(leg=1e9, share=0, credit=-1)
    job = {"optimizer": adam, "batch_size": 2 * workers, "epochs": 2, "pace": pace} | settings
    with pytest.raises(Enough):
        on_gpu(model(probe), Rows(rows), workers, on_record=stop, **job)
    readings = probe.readings()
    assert len(readings) == workers
    costs = {
        name: max(each[LAST][name] - each[FIRST][name] for each in readings) / (LAST - FIRST)
        for name in ("operations", "waits", "pageable_copies", "bytes_to_host")
    }
    print(workers, "workers", settings, costs)
    return costs


@pytest.fixture(scope="module")
def own_operations():
    """Those of the model's forward and backward passes."""
    model = transformer(nn.Identity()).cuda()
    features, before = torch.zeros(2, 12, device="cuda"), counted()["operations"]
    model(features).sum().backward()
    print("the model's own", operations := counted()["operations"] - before)
    return operations


def test_a_lone_worker_never_waits_and_copies_nothing_to_the_host(tmp_path, own_operations):
    costs = step_costs(tmp_path, transformer, workers=1)
    assert costs["waits"] == costs["bytes_to_host"] == costs["pageable_copies"] == 0
    assert costs["operations"] - own_operations < 20


def test_two_workers_wait_once_a_shard_and_int4_adds_few_operations(tmp_path, own_operations):
    plain = step_costs(tmp_path / "plain", transformer, workers=2)
    coded = step_costs(tmp_path / "coded", transformer, workers=2, mesh={"codec": "int4"})
    for costs in (plain, coded):
        assert 0 < costs["waits"] <= 15
        assert costs["pageable_copies"] == 0
    assert plain["operations"] < coded["operations"]
    assert coded["operations"] - own_operations < 0.6 * own_operations
    assert coded["bytes_to_host"] < plain["bytes_to_host"] / 7


@pytest.mark.parametrize(
    ("settings", "waits"),
    [
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=0)}, 0),
        ({"columns": {"weight": lambda rows: np.abs(rows["features"][:, 0])}}, 0),
        ({"precision": "bf16", "mesh": {"mode": "local_sgd", "local_steps": 2}}, 0),
        ({"clip_norm": 0.1}, 1),
        ({"clip_norm": 0.1, "precision": "fp16"}, 2),
    ],
)
def test_a_lone_worker_waits_only_for_a_norm_or_an_overflow(tmp_path, settings, waits):
    assert step_costs(tmp_path, partial(mlp, 3), workers=1, **settings)["waits"] == waits
