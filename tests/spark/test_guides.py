"""The program in each guide runs as it is written, and does what the guide says."""

import re
import shutil
import sys
from contextlib import chdir

import pytest
import torch

from spark_jobs import load
from tests.support.spark import ROOT

pytestmark = [pytest.mark.spark, pytest.mark.slow]

GUIDES = ROOT / "docs" / "guides"


def run(name, spark, folder):
    """Runs a guide's program as a script in `folder`, and gives its variables."""
    text = (GUIDES / f"{name}.md").read_text()
    (program,) = re.findall(r"^```python\n(.*?)^```$", text, re.S | re.M)
    script = folder / "guide.py"
    script.write_text(program)
    names = {"__name__": "__main__", "__file__": str(script)}
    with chdir(folder):
        exec(compile(program, str(script), "exec"), names)
    assert names["spark"] is spark
    assert spark.range(1).count() == 1
    return names


@pytest.fixture
def run_guide(spark, tmp_path):
    return lambda name: run(name, spark, tmp_path)


@pytest.fixture(scope="module")
def lora(spark, tmp_path_factory):
    """The guide's variables, and its folder, which is too large to keep."""
    folder = tmp_path_factory.mktemp("lora")
    yield run("lora", spark, folder), folder
    shutil.rmtree(folder)


def weight_bytes(model, trained):
    return sum(each.nbytes for each in model.parameters() if each.requires_grad == trained)


def size(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


def test_from_ddp(run_guide, tmp_path, capsys):
    result = run_guide("from-ddp")["result"]
    last = result.history[-1]
    assert last["workers"] == 2
    assert last["val_accuracy"] > 0.9
    assert f"accuracy {last['val_accuracy']:.3f}" in capsys.readouterr().out
    assert torch.equal(load(tmp_path / "runs/from-ddp").model[0].weight, result.model[0].weight)


def test_from_lightning(run_guide):
    names = run_guide("from-lightning")
    result = names["result"]
    scored = result.predict(names["test"]).collect()
    accuracy = sum(row.prediction == row.label for row in scored) / len(scored)
    assert accuracy > 0.9
    assert result.history[-1]["val_acc"] == pytest.approx(accuracy)
    assert result.history[2]["lr"] == pytest.approx(0.015)


def test_lora_matches_plain_pytorch(lora):
    names, _ = lora
    model, history = names["model"], names["result"].history
    train, test = (
        names["collate"]({"text": [row.text for row in names[name].collect()]}, False)
        for name in ("train", "test")
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, expected = torch.optim.AdamW(trained, lr=3e-3), []
    for _ in history:
        optimizer.zero_grad()
        model.train()(**train).loss.backward()
        optimizer.step()
        with torch.no_grad():
            expected.append(model.eval()(**test).loss.exp().item())
    found = [record["val_perplexity"] for record in history]
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < 0.5 * found[0]


def test_lora_checkpoints_hold_the_adapter_alone(lora):
    names, folder = lora
    adapter = weight_bytes(names["model"], trained=True)
    checkpoints = list(folder.glob("runs/lora/checkpoints/*"))
    assert checkpoints
    for each in checkpoints:  # the weights, and Adam's two moments
        assert 3 * adapter <= size(each) < 1.1 * 3 * adapter
    assert adapter <= size(folder / "adapter") < 1.1 * adapter
    # The base, once for all checkpoints and once in the saved model.
    assert size(folder / "runs/lora") < 2.1 * size(folder / "runs/lora/model")


def test_lora_run_holds_the_base_weights_at_most_twice(lora):
    names, folder = lora
    assert size(folder / "runs/lora") < 2.1 * weight_bytes(names["model"], trained=False)


def test_two_towers(run_guide):
    names = run_guide("two-towers")
    result = names["result"]
    last = result.history[-1]
    assert last["workers"] == 2
    assert last["candidates"] == 64
    assert 32 < last["val_candidates"] <= 64
    assert last["val_hit_rate"] > 0.8
    assert result.model.left[1].num_batches_tracked == last["step"]
    assert result.model(names["queries"][-64:], names["items"][-64:]) < 0.5


def test_debugging(run_guide, monkeypatch, capsys):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["x"]))
    names = run_guide("debugging")
    said, unfinished = capsys.readouterr().out, names["unfinished"]
    assert [x.shape[1] for x in stops] == [2]
    assert names["tried"].history[0]["steps"] == 3
    assert "x = x.view(-1, 7)" in said
    assert unfinished.history[-1]["epoch"] == 2
    weight = unfinished.model.linear.weight
    assert f"epoch 2: weights {weight.tolist()}" in said
    assert weight[0].tolist() == pytest.approx([2, -1], abs=0.2)
