"""The tabular example, at a small size."""

import re

import pytest

from tests.support.spark import ROOT, run

pytestmark = [pytest.mark.spark, pytest.mark.slow]


def test_the_network_beats_logistic_regression(tmp_path):
    example = ROOT / "examples/tabular_pipeline.py"
    arguments = "--master", "local[2]", example, "--rows", 10_000, "--epochs", 15
    output = run("spark-submit", *arguments, cwd=tmp_path, path=[ROOT]).output
    scores = dict(re.findall(r"(logistic regression|network): accuracy ([\d.]+)", output))
    assert float(scores["network"]) > float(scores["logistic regression"]) + 0.03
