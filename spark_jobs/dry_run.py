"""Tries the model on a few rows before a fit, to size lazy layers and interpret its output."""

import copy
import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from msgspec.structs import replace
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from torch import nn

from ps import ClusterError, DataError, Mesh, SettingsError
from ps.data.columns import Columns
from ps.data.feed import Collate
from ps.errors import describe, revive
from ps.model.copies import lazy_names
from ps.spec import TrainSpec
from ps.step.evidence import Findings, Purpose
from ps.step.forward import Forward
from ps.step.metrics import needs_classes
from ps.step.probe import MOST_ROWS, probe, unprobed
from ps.tables.layers import put_tables
from ps.tensors.seeding import seeded
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import Input, Inputs, alias, label_kind, make_feed, of_role
from spark_jobs.columns.select import selection
from spark_jobs.failures import plain_spark_errors
from spark_jobs.launch import slots
from spark_jobs.spark_internals import registered_slots

log = logging.getLogger("psmesh")

_LABELS = 200  # enough to meet every class, if there are few
_PARTITION = 1 << 33  # `monotonically_increasing_id` counts a partition's rows below this
_LABEL = alias("label", 0)


class RowSample(NamedTuple):
    rows: Columns  # empty if none of the first is valid
    labels: set[Any]  # of more rows than those, if the label is one number


def size_lazy_layers(
    model: nn.Module, frame: DataFrame, inputs: Inputs, collate: Collate | None, seed: int
) -> None:
    """Runs one batch through `model`. In `eval()`, so that no statistics are taken from it."""
    if not (rows := _take_sample(frame, inputs).rows):
        raise DataError("the model's lazy layers take their size from the rows, but none is valid")
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with seeded(seed), torch.no_grad():
            copies = {key: column[np.arange(len(column))] for key, column in rows.items()}
            batch = make_feed(inputs, collate)(copies, training=False)
            torch.default_generator.manual_seed(seed)  # whatever collate drew
            Forward(model.eval(), torch.device("cpu"))(batch)
    except Exception as error:
        raise revive(*describe(error, "sizing the model's lazy layers")) from None
    for layer, training in modes.items():
        layer.training = training
    if left := lazy_names(model):
        raise SettingsError(
            f"{left[0]} is lazy, and a pass in eval() does not reach it: give the layer its size"
        )


def read_output(
    spec: TrainSpec, frame: DataFrame, inputs: Inputs, collate: Collate | None, skip_invalid: bool
) -> tuple[Findings, Inputs]:
    """What the output means, and the inputs, whose label may now have classes of its own."""
    objective = spec.objective
    plain = objective.outputs == "values" and objective.is_torch and "label" in inputs
    packages = {type(layer).__module__.partition(".")[0] for layer in spec.model.modules()}
    if (plain and packages <= {"torch", "ps", "ps_models"}) or spec.solver:
        return Findings(objective.meaning), inputs
    await_executor(frame, spec.mesh)
    sample = _take_sample(frame, inputs)
    found = _probe(spec, sample, inputs, collate)
    count, ignored = found.classes, found.meaning.ignored
    if not count or not _is_one_number(inputs.get("label")) or 0 <= ignored < count:
        return found, inputs
    needed = inputs if skip_invalid else of_role(inputs, "label")
    label = _own_classes(frame, needed, sample, count)
    values = [float(each) for each in label.classes or ()] if label else []
    if label is None or ignored in values:
        return found, inputs
    log.warning(
        "column %r holds %d classes, from %d to %d. The model knows them as 0 to %d, in that "
        "order, and predict gives the column's own numbers",
        *(str(label), count, values[0], values[-1], count - 1),
    )
    inputs = inputs | {"label": label}
    return _probe(spec, _take_sample(frame, inputs), inputs, collate), inputs


def await_executor(frame: DataFrame, mesh: Mesh) -> None:
    """Waits, for a limited time, for a task slot. Under dynamic allocation, a job brings one."""
    context, deadline = frame.sparkSession.sparkContext, time.monotonic() + mesh.start_timeout
    while not slots.is_dynamic(context) and not registered_slots(context):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"after start_timeout={mesh.start_timeout:g} s, Spark has no task slot: give it "
                "executors, or raise start_timeout"
            )
        time.sleep(0.2)


def _probe(spec: TrainSpec, sample: RowSample, inputs: Inputs, collate: Collate | None) -> Findings:
    objective = spec.objective
    if not sample.rows:
        why = "none of the first rows is valid"
        return unprobed(Findings(objective.meaning), objective, "label" in inputs, why)
    model = copy.deepcopy(spec.model)  # as `forward` may write to it
    put_tables(model, spec.first_rows)
    purpose = Purpose(needs_classes(spec.metrics), label_kind(inputs))
    with seeded(spec.seed):
        return probe(model, objective, make_feed(inputs, collate), sample.rows, purpose)


def _take_sample(frame: DataFrame, inputs: Inputs) -> RowSample:
    """Brings the first rows to the driver, reading no more partitions than it needs."""
    selected = frame.select(selection(frame, inputs)).dropna()
    numbered = _is_one_number(inputs.get("label"))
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
    complete = [row for row in rows if all(value is not None for value in row)][:MOST_ROWS]
    schema = to_arrow_schema(selected.schema)
    arrays = [pa.array([row[field.name] for row in complete], field.type) for field in schema]
    decoded = Decoder(inputs, skip_invalid=True)([pa.record_batch(arrays, schema.names)])
    try:
        return RowSample(next((each.columns for each in decoded if each.columns), {}), labels)
    except DataError:  # which the workers will report
        return RowSample({}, labels)


def _is_one_number(label: Input | None) -> bool:
    if label is None or label.joined or label.ragged or label.classes is not None:
        return False
    return not label.source.startswith(("array", "vector", "boolean"))


def _own_classes(frame: DataFrame, inputs: Inputs, sample: RowSample, count: int) -> Input | None:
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
