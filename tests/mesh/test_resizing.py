"""The same model on any number of workers, and when that number or their shares change."""

import os
import re
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ps
from ps.coordinator.processes import ProcessLauncher
from ps.coordinator.resizing import Balancer, Resizer
from ps.coordinator.world import Capacity
from ps.errors import Interrupted
from ps.plan.model import Layout, Parameter
from ps.plan.placement import Topology, make_plan
from ps.state.parts import State
from tests.support.faults import Saboteur, kill
from tests.support.mesh import EAGER, Rows, assert_close, classes, mlp, plain, sgd, train

SLICES = 8
ROWS = Rows(classes(400), classes(40, seed=1), slices=SLICES)
IDS = Rows({"features": np.arange(400) % 37, "label": np.arange(400) % 3}, slices=SLICES)
JOB = {"optimizer": sgd, "batch_size": 10}
PACE = replace(EAGER, leg=0, slot_grace=0.1)


def with_table(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(37, 6, sparse=True), *middle, nn.Tanh(), nn.Linear(6, 3))


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)


CASES = {
    "dense": (lambda *middle: mlp(3, *middle), ROWS, JOB),
    "table": (with_table, IDS, JOB | {"optimizer": adagrad}),
}


class Cluster(ProcessLauncher):
    """It has `slots`, which a test may change. A node that is killed takes its slot along."""

    def __init__(self, rows, workers, slots):
        super().__init__(rows, workers, slices=SLICES)
        self.slots, self.unplaced, self.leaving, self.sizes = slots, 0, 0, []

    def launch(self, workers, servers, *arguments):
        self.sizes.append(workers)
        self.unplaced = self.leaving = 0
        super().launch(workers, servers, *arguments)

    def replace(self, member):
        self.slots, self.unplaced = self.slots - 1, self.unplaced + 1

    def count_unplaced(self):
        return self.unplaced

    def capacity(self, wanted):
        return Capacity(self.slots - len(self.processes), self.leaving)


@pytest.fixture
def moves_are_free(monkeypatch):
    monkeypatch.setattr(Resizer, "launched", lambda *_: None)


@pytest.mark.parametrize("workers", [2, 3, 5])
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_workers_gives_the_weights_of_one(case, workers):
    make, rows, job = CASES[case]
    fitted = train(make(), rows, workers, epochs=2, **job)
    assert_close(fitted.model, plain(make(), rows, 1, epochs=2, **job), 1e-4)


@pytest.mark.parametrize(("case", "servers"), [("dense", 1), ("table", 0)])
def test_from_four_workers_to_two_and_to_five_in_one_epoch(
    tmp_path, caplog, moves_are_free, case, servers
):
    make, rows, job = CASES[case]
    cluster, layer = Cluster(rows, 4, 4 + servers), Saboteur(tmp_path, {12: kill}, victims=2)

    def add_slots(record):
        cluster.slots += 3 * (record["step"] == 20)

    mesh = {"min_workers": 2, "max_workers": 5, "replicas": 3, "servers": servers}
    more = {"mesh": mesh, "pace": PACE, "validate_every": 20, "on_record": add_slots}
    fitted = train(make(layer), rows, 4, launcher=cluster, **more, **job)
    assert cluster.sizes == [4, 2, 5]
    assert [(record["workers"], record["rows"]) for record in fitted.history] == [
        (2, 200),
        (5, 200),
    ]
    assert_close(fitted.model, plain(make(nn.Identity()), rows, 1, **job), 1e-4)
    found = re.findall(
        r"resized from .* at epoch 1, step (\d+), with about (\d+) steps", caplog.text
    )
    assert int(found[0][0]) >= 8, "it went on from a snapshot"
    assert found[1] == ("20", "0")


@pytest.mark.parametrize("mesh", [{}, {"mode": "local_sgd", "codec": "threshold"}], ids=str)
def test_an_executor_that_is_decommissioned_is_left_with_nothing_to_replay(caplog, mesh):
    cluster = Cluster(ROWS, 3, 3)

    def give_notice(record):
        if record["step"] == 15:
            cluster.slots, cluster.leaving = 2, 1

    more = {"mesh": {"min_workers": 1, **mesh}, "validate_every": 15, "on_record": give_notice}
    history = train(mlp(), ROWS, 3, launcher=cluster, **more, **JOB).history
    assert [(r["workers"], r["recoveries"]) for r in history] == [(3, 0), (2, 0), (2, 0)]
    assert re.search(r"from 3 to 2 workers in .* step 15, with about 0 steps", caplog.text)
    assert ("keep their own state" in caplog.text) == bool(mesh)
    assert history[-1]["val_loss"] < 0.8  # it begins at 1.1


def test_a_fit_that_is_nearly_over_does_not_grow(monkeypatch):
    launched = Resizer.launched
    monkeypatch.setattr(Resizer, "launched", lambda self, _: launched(self, 3600))
    train(mlp(), ROWS, 1, launcher=(cluster := Cluster(ROWS, 1, 4)), mesh={"max_workers": 4}, **JOB)
    assert cluster.sizes == [1]


def test_a_run_that_was_stopped_inside_a_record_goes_on_with_other_workers(tmp_path):
    driver = os.getpid()
    layer = Saboteur(tmp_path, {9: lambda: os.kill(driver, signal.SIGINT)})
    job = {"run_dir": tmp_path / "run", "pace": PACE, **JOB}
    with pytest.raises(Interrupted, match="epoch 1, step"):
        train(mlp(3, layer), ROWS, 3, **job)
    resumed, calm = train(mlp(3, nn.Identity()), ROWS, 2, **job), train(mlp(), ROWS, 1, **JOB)
    (ours,), (theirs,) = resumed.history, calm.history
    assert (ours["rows"], ours["loss"]) == (400, pytest.approx(theirs["loss"], rel=1e-5))


def test_what_a_codec_has_yet_to_send_moves_to_another_plan():
    layout = Layout((Parameter("p", (64,), "float32", 4, True),))
    old, new = (make_plan(layout, Topology(), [""] * count) for count in (2, 3))
    whole = torch.arange(64.0)

    def cut(values, plan):
        return {i: values[s.pieces[0].start : s.pieces[0].stop] for i, s in enumerate(plan.shards)}

    state = State({"p": whole}, streams=[{"pushed": cut(n * whole, old)} for n in (1, 3)], plan=old)
    torch.testing.assert_close(state.part(new, 2)["streams"], {"pushed": cut(2 * whole, new)})


class Slow(nn.Module):
    """Takes three times as long for each row in one process."""

    slowness = 1

    def forward(self, x):
        time.sleep(len(x) * 0.001 * Slow.slowness)
        ps.log("of_the_slow_one", Slow.slowness > 1)
        return x


def test_a_slow_worker_gets_fewer_rows_and_the_weights_stay_the_same(caplog, monkeypatch):
    def prepare(rank):
        Slow.slowness = 3 if rank == 1 else 1

    monkeypatch.setattr("ps.coordinator.resizing._WINDOW_SECONDS", 0)
    job = {"optimizer": sgd, "batch_size": 100, "epochs": 6}
    launcher = ProcessLauncher(ROWS, 3, slices=SLICES, prepare=prepare)
    fitted = train(mlp(3, Slow()), ROWS, 3, launcher=launcher, mesh={"balance": True}, **job)
    assert "worker 1 on" in caplog.text
    assert fitted.history[-1]["of_the_slow_one"] < 0.25
    assert {record["rows"] for record in fitted.history} == {400}
    assert_close(fitted.model, plain(mlp(3, nn.Identity()), ROWS, 1, **job), 1e-4)


def test_balance_follows_speed_and_not_noise():
    dice, balancer = np.random.default_rng(0), Balancer([100] * 4, 256)
    for leg in range(500):
        busy = dice.uniform(0.9, 1.1, 4)
        busy[dice.integers(4)] *= 3 if leg % 3 == 0 else 1  # a hiccup
        assert balancer.add(2, busy) is None
    found = [balancer.add(2, [1, 1, 3, 1]) for _ in range(3)]
    assert found == [None, None, pytest.approx([0.3, 0.3, 0.1, 0.3])]
