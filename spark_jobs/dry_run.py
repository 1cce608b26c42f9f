"""Tries the model on a few rows before a fit, to size lazy layers and interpret its output."""

import copy
import logging

import torch
from msgspec.structs import replace
from torch import nn

from ps import DataError, SettingsError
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
from spark_jobs.columns.inputs import Input, Inputs, label_kind, make_feed
from spark_jobs.loading.findings import numeric_classes, sample_rows
from spark_jobs.loading.summary import Summary

log = logging.getLogger("psmesh")

_EXACT = 2**24  # float32 has every whole number below this


def size_lazy_layers(
    model: nn.Module, summary: Summary, inputs: Inputs, collate: Collate | None, seed: int
) -> None:
    """Runs one batch through `model`. In `eval()`, so that no statistics are taken from it."""
    if not (rows := sample_rows(inputs, summary)):
        raise DataError("the model's lazy layers take their size from the rows, but none is valid")
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with seeded(seed), torch.no_grad():
            batch = make_feed(inputs, collate)(rows, training=False)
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
    spec: TrainSpec, summary: Summary, inputs: Inputs, collate: Collate | None
) -> tuple[Findings, Inputs]:
    """What the output means, and the inputs, whose label may now have classes of its own."""
    objective = spec.objective
    plain = objective.outputs == "values" and objective.is_torch and "label" in inputs
    packages = {type(layer).__module__.partition(".")[0] for layer in spec.model.modules()}
    if (plain and packages <= {"torch", "ps", "ps_models"}) or spec.solver:
        return Findings(objective.meaning), inputs
    found = _probe(spec, summary, inputs, collate)
    count, ignored = found.classes, found.meaning.ignored
    if not count or not _is_one_number(inputs.get("label")) or 0 <= ignored < count:
        return found, inputs
    label = _own_classes(inputs["label"], summary, count)
    values = [float(each) for each in label.classes or ()] if label else []
    if label is None or ignored in values:
        return found, inputs
    log.warning(
        "column %r holds %d classes, from %d to %d. The model knows them as 0 to %d, in that "
        "order, and predict gives the column's own numbers",
        *(str(label), count, values[0], values[-1], count - 1),
    )
    inputs = inputs | {"label": label}
    return _probe(spec, summary, inputs, collate), inputs


def _probe(spec: TrainSpec, summary: Summary, inputs: Inputs, collate: Collate | None) -> Findings:
    objective = spec.objective
    if not (rows := sample_rows(inputs, summary)):
        why = "none of the sampled rows is valid"
        return unprobed(Findings(objective.meaning), objective, "label" in inputs, why)
    model = copy.deepcopy(spec.model)  # as `forward` may write to it
    put_tables(model, spec.first_rows)
    purpose = Purpose(needs_classes(spec.metrics), label_kind(inputs))
    with seeded(spec.seed):
        return probe(model, objective, make_feed(inputs, collate), rows, purpose)


def _is_one_number(label: Input | None) -> bool:
    if label is None or label.joined or label.ragged or label.classes is not None:
        return False
    return not label.source.startswith(("array", "vector", "boolean"))


def _own_classes(label: Input, summary: Summary, count: int) -> Input | None:
    """The label, with its values as classes, if it holds `count` that are not 0 to `count` - 1."""
    values = summary.labels
    if len(values) != count or values == set(range(count)) or any(value % 1 for value in values):
        return None
    if label.dtype == "float32" and max(map(abs, values)) >= _EXACT:
        return None
    return replace(label, dtype="int64", classes=numeric_classes(summary))
