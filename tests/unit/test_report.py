import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from ps.state.storage import Folder
from spark_jobs.cli import main
from spark_jobs.report import write_report
from spark_jobs.report.charts import LEFT, RIGHT, Axis, Charts
from tests.support.spark import ROOT

MARKUP = '"><script>alert(1)</script><img src=x>{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), []
        self.feed(path.read_text())
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.words.append(data)


def record(**more):
    return {"epoch": 1, "rows": 100, "steps": 10, "loss": 0.5, "seconds": 2.0, **more}


def report(folder, records, **journal):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (folder / "run.json").write_text(json.dumps(journal))
    write_report(Folder.at(folder))
    return Page(folder / "report.html")


def nodes(count, host="a"):
    node = {"role": "worker", "host": host, "executor": "1", "device": "cpu", "bytes_owned": 1000}
    return [node] * count


def test_a_run_of_the_first_format_with_neither_spark_nor_torch(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/format-1/metrics.jsonl", tmp_path)
    code = (
        "import sys; sys.modules.update(pyspark=None, matplotlib=None, torch=None)\n"
        "from spark_jobs.cli import main; main(['report', sys.argv[1]])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=ROOT)
    text = Page(tmp_path / "report.html").text
    assert "loss 1.213" in text
    assert "mean worker waits 14%" in text


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    folder = tmp_path / "<img src=x>"
    folder.mkdir()
    page = report(
        folder,
        [record(worker_seconds=[{"compute": 1}], **{f"val_{MARKUP}": {MARKUP: 1}})],
        mesh={MARKUP: MARKUP},
        nodes=nodes(1, MARKUP),
        notices=[{"time": "2026-01-01T00:00:00Z", "text": MARKUP}],
    )
    assert page.text.count(MARKUP) == 8
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}


def test_curves_stand_at_the_sum_of_steps_and_leave_out_nulls():
    records = [record(steps=25, val_f=[1, 2]), record(steps=25, loss=None), record(steps=50)]
    records[1]["recoveries"] = 1
    loss, metric = Charts(records).scores()
    assert loss.curves[0].values == [(25, 0.5), (100, 0.5)]
    assert loss.curves[0].points[-1][0] == RIGHT
    assert loss.recoveries == [(LEFT + RIGHT) / 2]
    assert [curve.name for curve in metric.curves] == ["val_f/0", "val_f/1"]


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (-3, -3), (0.9991, 0.9994), (1e-12, 3e-12), (0.3, 1e38), (-1, 1)]
)
def test_an_axis_holds_its_values_under_distinct_labels(low, high):
    axis = Axis(low, high, 0, 100)
    assert 0 <= axis.place(low) <= axis.place(high) <= 100
    assert 2 <= len({label for _, label in axis.ticks()}) == len(axis.ticks()) <= 8


def test_a_straggler_among_many_workers_is_shown_first(tmp_path):
    workers = [{"compute": 1, "waiting": 1}] * 499 + [{"compute": 2, "waiting": 0}]
    tree = [-1, *(rank // 8 for rank in range(499))]
    records = [record(worker_seconds=workers), *[record(recoveries=0)] * 2000]
    page = report(tmp_path, records, nodes=nodes(500), trees={0: tree})
    assert re.search(r"mean worker waits \d+% worker 499 a waits 0%", page.text)
    assert "500 nodes on 1 host own 500.0 kB" in page.text
    assert "steps 20,010" in page.text


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [("", "2", "has no records"), ('{"epoch": 1}\n{"epo', "1", "line 2 is no record")],
)
def test_a_folder_with_no_usable_history(tmp_path, capsys, content, status, message):
    (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=status):
        main(["report", str(tmp_path)])
    assert message in capsys.readouterr().err
