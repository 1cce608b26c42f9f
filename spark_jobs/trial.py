"""Tries the model on a few rows before a fit, to size lazy layers and interpret its output."""

import copy
import logging
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from ps import DataError, SettingsError
from ps.data.columns import role_of
from ps.data.feed import Feed
from ps.errors import describe, revive
from ps.model.copies import copy_but, lazy_names
from ps.spec import TrainSpec
from ps.step.context import Context, Phase, using
from ps.step.evidence import Findings, Purpose
from ps.step.forward import Forward
from ps.step.losses import Objective
from ps.step.metrics import needs_classes
from ps.step.probe import probe, unprobed
from ps.tables.layers import put_tables
from ps.tensors.seeding import seeded
from spark_jobs.columns.inputs import Input, Inputs, label_kind, of_role
from spark_jobs.loading.findings import count_outputs, numeric_classes, sample_rows
from spark_jobs.loading.summary import Summary
from spark_jobs.scoring.builders import Builder
from spark_jobs.scoring.description import TrainedModel
from spark_jobs.scoring.predictions import predictions, row_outputs

FeedOf = Callable[[Inputs], Feed]

log = logging.getLogger("psmesh")

_CPU = torch.device("cpu")
_EXACT = 2**24  # float32 has every whole number below this


def size_lazy_layers(
    model: nn.Module, summary: Summary, inputs: Inputs, feed_of: FeedOf, seed: int
) -> None:
    """Runs one batch through `model`. In `eval()`, so that no statistics are taken from it."""
    if not (rows := sample_rows(inputs, summary)):
        raise DataError("the model's lazy layers take their size from the rows, but none is valid")
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with seeded(seed), torch.no_grad(), using(Context(Phase.TRIAL)):
            batch = feed_of(inputs)(rows, training=False)
            torch.default_generator.manual_seed(seed)  # whatever collate drew
            Forward(model.eval(), _CPU)(batch)
    except Exception as error:
        raise revive(*describe(error, "sizing the model's lazy layers")) from None
    for layer, training in modes.items():
        layer.training = training
    if left := lazy_names(model):
        raise SettingsError(
            f"{left[0]} is lazy, and a pass in eval() does not reach it: give the layer its size"
        )


def size_mlp(builder: Builder, summary: Summary, inputs: Inputs, objective: Objective) -> Builder:
    rows = sample_rows(inputs, summary)
    if not isinstance(features := rows.get("features"), np.ndarray) or "label" not in rows:
        raise DataError("sizes of 'auto' need valid rows, with a label and one set of features")
    return builder.sized(
        features[0].size, count_outputs(inputs, summary, objective.outputs == "classes")
    )


def read_output(
    spec: TrainSpec, summary: Summary, inputs: Inputs, feed_of: FeedOf
) -> tuple[Findings, Inputs]:
    """What the output means, and the inputs, whose label may now have classes of its own."""
    objective = spec.objective
    plain = objective.outputs == "values" and objective.is_torch and "label" in inputs
    packages = {type(layer).__module__.partition(".")[0] for layer in spec.model.modules()}
    if (plain and packages <= {"torch", "ps", "ps_models"}) or spec.solver:
        return Findings(objective.meaning), inputs
    found = _probe(spec, summary, inputs, feed_of)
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
    return _probe(spec, summary, inputs, feed_of), inputs


def try_predicting(trained: TrainedModel, summary: Summary) -> None:
    """Predicts for a few rows. A model need not be able to, so what is amiss is a notice."""
    inputs, meaning = trained.usage.inputs, trained.usage.meaning
    rows = {k: c for k, c in sample_rows(inputs, summary).items() if role_of(k) == "features"}
    if not rows:
        return
    try:
        with torch.no_grad():
            batch = trained.feed(of_role(inputs, "features"))(rows, training=False)
            outcome = Forward(copy_but(trained.model, trained.model.parameters()), _CPU)(batch)
        predictions(row_outputs(outcome.output, outcome.rows, meaning), meaning, False, None)
    except (SettingsError, NotImplementedError) as error:
        log.warning("predict would fail: %s", error)


def _probe(spec: TrainSpec, summary: Summary, inputs: Inputs, feed_of: FeedOf) -> Findings:
    objective = spec.objective
    if not (rows := sample_rows(inputs, summary)):
        why = "none of the sampled rows is valid"
        return unprobed(Findings(objective.meaning), objective, "label" in inputs, why)
    model = copy.deepcopy(spec.model)  # as `forward` may write to it
    put_tables(model, spec.first_rows)
    purpose = Purpose(needs_classes(spec.metrics), label_kind(inputs))
    with seeded(spec.seed):
        return probe(model, objective, feed_of(inputs), rows, purpose)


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
