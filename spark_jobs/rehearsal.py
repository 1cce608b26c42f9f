"""Before a fit: the model is tried on a few rows, to size lazy layers and to read its output."""

import copy
import logging
import time

import numpy as np
import torch
from pyspark.sql import DataFrame
from torch import nn

from ps import ClusterError, DataError, Mesh, SettingsError
from ps.data.feed import Collate
from ps.errors import describe, revive
from ps.model.copies import lazy_names
from ps.spec import TrainSpec
from ps.step.evidence import Findings, Purpose
from ps.step.forward import Forward
from ps.step.metrics import needs_classes
from ps.step.probe import probe, unprobed
from ps.tables.layers import put_tables
from ps.tensors.seeding import seeded
from spark_jobs.columns.inputs import Inputs, label_kind, make_feed, of_role
from spark_jobs.columns.sample import Sample, is_one_number, own_classes, take_sample
from spark_jobs.launch import slots
from spark_jobs.spark_internals import registered_slots

log = logging.getLogger("psmesh")


def size_lazy_layers(
    model: nn.Module, frame: DataFrame, inputs: Inputs, collate: Collate | None, seed: int
) -> None:
    """Runs one batch through `model`. In `eval()`, so that no statistics are taken from it."""
    if not (rows := take_sample(frame, inputs).rows):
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
    sample = take_sample(frame, inputs)
    found = _try(spec, sample, inputs, collate)
    count, ignored = found.classes, found.meaning.ignored
    if not count or not is_one_number(inputs.get("label")) or 0 <= ignored < count:
        return found, inputs
    needed = inputs if skip_invalid else of_role(inputs, "label")
    label = own_classes(frame, needed, sample, count)
    values = [float(each) for each in label.classes or ()] if label else []
    if label is None or ignored in values:
        return found, inputs
    log.warning(
        "column %r holds %d classes, from %d to %d. The model knows them as 0 to %d, in that "
        "order, and predict gives the column's own numbers",
        *(str(label), count, values[0], values[-1], count - 1),
    )
    inputs = inputs | {"label": label}
    return _try(spec, take_sample(frame, inputs), inputs, collate), inputs


def await_executor(frame: DataFrame, mesh: Mesh) -> None:
    """Spark would let a job wait for ever. With dynamic allocation, the job calls an executor."""
    context, deadline = frame.sparkSession.sparkContext, time.monotonic() + mesh.start_timeout
    while not slots.is_dynamic(context) and not registered_slots(context):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"after start_timeout={mesh.start_timeout:g} s, Spark has no task slot: give it "
                "executors, or raise start_timeout"
            )
        time.sleep(0.2)


def _try(spec: TrainSpec, sample: Sample, inputs: Inputs, collate: Collate | None) -> Findings:
    objective = spec.objective
    if not sample.rows:
        why = "none of the first rows is valid"
        return unprobed(Findings(objective.meaning), objective, "label" in inputs, why)
    model = copy.deepcopy(spec.model)  # as `forward` may write to it
    put_tables(model, spec.first_rows)
    purpose = Purpose(needs_classes(spec.metrics), label_kind(inputs))
    with seeded(spec.seed):
        return probe(model, objective, make_feed(inputs, collate), sample.rows, purpose)
