"""`psmesh predict` and `psmesh evaluate`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from pyspark.sql import DataFrame, SparkSession

from ps import DataError, TrainingError
from ps.errors import revive
from spark_jobs.columns.inputs import Inputs, of_role
from spark_jobs.job.cells import Needs
from spark_jobs.job.formats import Reading
from spark_jobs.job.outputs import Output
from spark_jobs.job.sources import read_sources
from spark_jobs.result import load


def predict_job(
    spark: SparkSession, model: str, source: str, reading: Reading, output: Output
) -> None:
    output.check_free(spark)
    result = load(model)
    features = of_role(result._trained.usage.inputs, "features")
    predictions = result.predict(_read(spark, source, reading, features))
    try:
        output.write(predictions)
    except DataError as error:  # whatever a task raised, under Spark's wrapping
        _, traceback, rest = str(error).partition("Traceback (most recent call last):")
        if not traceback:
            raise
        if ours := re.search(r"^ps\.errors\.(\w+): (.*)", rest, re.M | re.S):
            raise revive(ours[1], ours[2]) from None
        raise TrainingError(f"prediction failed:\n{traceback}{rest}") from None
    print(f"the predictions are in {output.target}, as {output.format}", flush=True)


def evaluate_job(
    spark: SparkSession, model: str, source: str, reading: Reading, as_json: bool
) -> None:
    result = load(model)
    scores = result.evaluate(_read(spark, source, reading, result._trained.usage.inputs))
    print(msgspec.json.encode(scores).decode() if as_json else _plain(scores), flush=True)


def _read(spark: SparkSession, source: str, reading: Reading, inputs: Inputs) -> DataFrame:
    shapes = [each.shape for each in of_role(inputs, "features").values()]
    needs = Needs(
        columns=[name for each in inputs.values() for name in each.columns],
        strings=[each.columns[0] for each in inputs.values() if each.source == "string"],
        width=math.prod(shapes[0]) if len(shapes) == 1 and shapes[0] else None,
    )
    return read_sources(spark, [source], reading, needs)[0]


def _plain(scores: Mapping[str, Any]) -> str:
    return "\n".join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in scores.items()
    )
