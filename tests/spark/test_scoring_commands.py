"""`psmesh predict` and `psmesh evaluate`, in the tests' own Spark session."""

import json

import pandas as pd
import pytest
import torch

from ps.state.locations import resolve
from spark_jobs import load
from spark_jobs.job.cells import Needs
from spark_jobs.job.formats import ReadSettings
from spark_jobs.job.outputs import Destination
from spark_jobs.job.sources import read_sources
from tests.support.spark import ROOT, local_frame

pytestmark = [pytest.mark.spark, pytest.mark.slow]

MODEL = str(ROOT / "tests/fixtures/format-1/model")
FEATURES = [[float((row * 7 + i) % 5) for i in range(16)] for row in range(4)]
LABELS = [0, 1, 2, 0]


@pytest.fixture(autouse=True)
def project(tmp_path):
    table = {"the.id": ["007", 'a "b", c', "9", "10"], "features": FEATURES, "label": LABELS}
    pd.DataFrame(table).to_csv(tmp_path / "rows.txt", sep=":", index=False)


ROWS = ["~/rows.txt", "--format", "csv", "--option", "sep=:"]


def logits():
    return load(MODEL).model(torch.tensor(FEATURES)).detach()


def test_predictions_in_csv_keep_the_input_and_replace_nothing(psmesh, tmp_path):
    assert psmesh("predict", MODEL, *ROWS, "~/out.csv.gz").endswith("out.csv.gz, as csv")
    (part,) = (tmp_path / "out.csv.gz").glob("*.csv.gz")
    found = pd.read_csv(part, converters={"probability": json.loads})
    assert list(found["the.id"]) == ["007", 'a "b", c', "9", "10"]
    assert list(found.prediction) == logits().argmax(1).tolist()
    torch.testing.assert_close(torch.tensor(found.probability), logits().softmax(1))
    for taken in ("~/out.csv.gz", "~/rows.txt", "~"):
        assert "already exists" in psmesh("predict", MODEL, *ROWS, taken, status=2)


def test_text_that_a_spreadsheet_would_run_stays_text(spark, tmp_path):
    formulas, plain = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1"], ["-1.5", "+2", "-", "a=b"]
    rows = local_frame(spark, [(text, -1) for text in formulas + plain], "`=a` string, b int")
    Destination.at(str(tmp_path / "out.csv"), None).write(rows.coalesce(1))
    found = pd.read_csv(next((tmp_path / "out.csv").glob("*.csv")))
    assert list(found["'=a"]) == [f"'{text}" for text in formulas] + plain
    assert set(found.b) == {-1}


def test_an_unknown_scheme_is_refused_with_a_hint(psmesh):
    for paths in (["s4://bucket/rows", "~/out"], ["~/rows.txt", "s4:/out"]):
        assert "no file system for the scheme 's4'" in psmesh("predict", MODEL, *paths, status=2)


def test_sparks_settings_say_what_a_uri_means(spark):
    spark.conf.set("fs.defaultFS", "hdfs://names:9000")
    try:
        assert resolve("hdfs:/runs") == "hdfs://names:9000/runs"
    finally:
        spark.conf.unset("fs.defaultFS")


def test_libsvm_is_read_at_the_models_width(psmesh, spark, tmp_path):
    (tmp_path / "a.svm").write_text("0 2:1\n")
    psmesh("predict", MODEL, "~/a.svm", "~/out", "--output-format", "json")
    (out,) = read_sources(spark, [str(tmp_path / "out")], ReadSettings(), Needs(["prediction"]))
    assert out.first().features == [0, 1, *[0] * 14]


def test_a_failed_prediction_names_the_row_and_leaves_the_output_free(psmesh, spark, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"features": [1, 2]}')
    said = psmesh("predict", MODEL, "~/a.jsonl", "~/out", status=2)
    assert said.startswith("psmesh: column 'features' holds a row of length 2, not 16")
    assert "\n" not in said
    psmesh("predict", MODEL, *ROWS, "~/out")
    assert spark.read.parquet(str(tmp_path / "out")).count() == 4


def test_predictions_into_a_table(psmesh, spark):
    psmesh("predict", MODEL, *ROWS, "table:scored")
    assert spark.table("scored").count() == 4
    assert "already exists" in psmesh("predict", MODEL, *ROWS, "table:scored", status=2)


def test_evaluate_prints_torchs_loss(psmesh):
    loss = torch.nn.functional.cross_entropy(logits(), torch.tensor(LABELS)).item()
    assert json.loads(psmesh("evaluate", MODEL, *ROWS, "--json"))["loss"] == pytest.approx(loss)
    assert psmesh("evaluate", MODEL, *ROWS).startswith(f"loss {loss:.6g}"[:-1])
