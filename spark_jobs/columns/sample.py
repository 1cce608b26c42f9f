"""A few rows on the driver, to try the model on, and the classes that a label column holds."""

import math
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec.structs import replace
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from ps import DataError
from ps.data.columns import Columns
from ps.step.probe import MOST_ROWS
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import Input, Inputs, alias
from spark_jobs.columns.select import selection
from spark_jobs.failures import plain_spark_errors

_LABELS = 200  # enough to meet every class, if there are few
_PARTITION = 1 << 33  # `monotonically_increasing_id` counts a partition's rows below this
_LABEL = alias("label", 0)


class Sample(NamedTuple):
    rows: Columns  # empty if none of the first is valid
    labels: set[Any]  # of more rows than those, if the label is one number


def take_sample(frame: DataFrame, inputs: Inputs) -> Sample:
    """One Spark job, which reads no more partitions than it needs."""
    selected = frame.select(selection(frame, inputs)).dropna()
    numbered = is_one_number(inputs.get("label"))
    early = F.monotonically_increasing_id() % _PARTITION < MOST_ROWS
    columns = []
    for field in selected.schema:
        is_udt = hasattr(field.dataType, "sqlType")
        column = F.unwrap_udt(field.name) if is_udt else F.col(field.name)
        always = numbered and field.name == _LABEL
        columns.append((column if always else F.when(early, column)).alias(field.name))
    selected = selected.select(columns)
    with plain_spark_errors():
        rows = selected.take(_LABELS if numbered else MOST_ROWS)
    labels = {row[_LABEL] for row in rows} if numbered else set()
    whole = [row for row in rows if all(value is not None for value in row)][:MOST_ROWS]
    schema = to_arrow_schema(selected.schema)
    arrays = [pa.array([row[field.name] for row in whole], field.type) for field in schema]
    decoded = Decoder(inputs, skip_invalid=True)([pa.record_batch(arrays, schema.names)])
    try:
        return Sample(next((each.columns for each in decoded if each.columns), {}), labels)
    except DataError:  # which the workers will report
        return Sample({}, labels)


def is_one_number(label: Input | None) -> bool:
    if label is None or label.joined or label.ragged or label.classes is not None:
        return False
    return not label.source.startswith(("array", "vector", "boolean"))


def own_classes(frame: DataFrame, inputs: Inputs, sample: Sample, count: int) -> Input | None:
    """The label, with its values as classes, if it holds `count` that are not 0 to `count` - 1.

    That takes a pass over the rows that have all `inputs`, unless the sample has settled it.
    """
    label, usual = replace(inputs["label"], dtype="int64", classes=()), set(range(count))
    if sample.labels >= usual or any(value % 1 > 0 for value in sample.labels):
        return None
    rows = frame.select(selection(frame, inputs | {"label": label})).dropna()
    with plain_spark_errors():
        found = rows.select(_LABEL).distinct().take(count + 4)  # with room for NaN and infinities
    classes = sorted((row[0] for row in found if math.isfinite(float(row[0]))), key=float)
    values = set(map(float, classes))
    if len(values) != count or values == usual or any(value % 1 for value in values):
        return None
    return replace(label, classes=tuple(classes))
