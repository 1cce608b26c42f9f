import json

import pytest

from spark_jobs.cli import main
from tests.support.spark import ROOT

BYTES = 4 * (785 * 256 + 257 * 128 + 129 * 10)


def plan(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stop:
        main(["plan", str(ROOT / "examples/fashion_mnist.toml"), *arguments])
    assert stop.value.code == status
    return "".join(capsys.readouterr())


def test_json(capsys):
    found = json.loads(plan(capsys, "--set=mesh.topology=star", "--bandwidth=100Mbit", "--json"))
    assert [node["role"] for node in found["nodes"]] == ["worker", "worker", "driver"]
    assert [node["bytes_owned"] for node in found["nodes"]] == [0, 0, BYTES]
    assert found["exchange_seconds"] == pytest.approx(2 * BYTES / 12.5e6, rel=1e-3)


def test_a_tree_is_drawn(capsys):
    shown = plan(capsys, "--set=mesh.topology=tree", "--set=mesh.fanout=2", "--set=mesh.workers=4")
    assert "worker 0\n├─ worker 1\n│  └─ worker 3\n└─ worker 2\n" in shown


@pytest.mark.parametrize("topology", ["sharded", "star", "tree"])
def test_any_worker_count_fits_a_screen(capsys, topology):
    shown = plan(capsys, f"--set=mesh.topology={topology}", "--set=mesh.workers=2048")
    assert "2,048 workers" in shown
    assert len(shown.splitlines()) < 50


def test_a_bandwidth_without_a_unit(capsys):
    assert "such as 100Mbit" in plan(capsys, "--bandwidth=100", status=2)
