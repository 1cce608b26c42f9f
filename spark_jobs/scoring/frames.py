"""On the driver: the DataFrames of `predict` and `evaluate`."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from py4j.protocol import Py4JError
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from ps import DataError, SettingsError
from ps.data.columns import Ragged
from ps.errors import revive
from ps.model.copies import skeleton
from ps.state.packing import unpack
from ps.step.evidence import Purpose
from ps.step.forward import Forward
from ps.step.meaning import Meaning
from ps.step.metrics import Scores, needs_classes
from spark_jobs.columns.inputs import Input, Inputs, label_kind, of_role
from spark_jobs.columns.select import describe_inputs, selection
from spark_jobs.failures import plain_spark_errors
from spark_jobs.launch.python import RecordBatches, map_batches, map_rows
from spark_jobs.scoring.broadcast import ModelBroadcast
from spark_jobs.scoring.description import TrainedModel
from spark_jobs.scoring.predictions import ModelOutput, predictions, row_outputs, widened
from spark_jobs.scoring.tasks import ANSWER, Scorer, answer

_SCORES = "psmesh_scores"
_SAMPLED_ROWS = 8


def predict(
    trained: TrainedModel, frame: DataFrame, raw: bool = False, prefix: str = ""
) -> DataFrame:
    """Adds predictions, and with `raw` the model's own output. `prefix` begins each new name."""
    inputs, label = _features(trained, frame), trained.usage.inputs.get("label")
    columns, scorer = selection(frame, inputs), _scorer(trained, frame, inputs, lasting=True)
    sample = _sample_output(trained, frame, scorer)
    meaning = _settled(trained, sample)
    made = predictions(sample, meaning, raw, None)
    schema, width = made.schema, made.nbytes // len(made)
    schema = widened(schema) if meaning.wide else schema
    added = {prefix + name: F.col(_SCORES)[name] for name in schema.names}
    if taken := [name for name in frame.columns if name.lower() in added]:
        raise DataError(f"the DataFrame already has a column {taken[0]!r}: rename or drop it")
    types = from_arrow_schema(schema)
    if meaning.classifies and types["prediction"].dataType == T.DoubleType():
        added[prefix + "prediction"] = _as_label(added[prefix + "prediction"], label)
    scores = map_rows(frame, columns, partial(scorer.predict, meaning, raw, schema, width), types)
    named = [column.alias(name) for name, column in added.items()]
    return frame.select("*", scores.alias(_SCORES)).select("*", *named).drop(_SCORES)


def evaluate(trained: TrainedModel, frame: DataFrame) -> dict[str, Any]:
    if trained.objective is None:
        raise SettingsError("the loss was your own code, which was not loaded: pass loss= to load")
    inputs = dict(trained.usage.inputs)
    if (label := inputs.get("label")) and label.classes is None and not label.joined:
        # Classes may come as whole numbers or as doubles, whichever they were in training.
        floats = "float64" if label.dtype == "int64" else label.dtype
        found = describe_inputs([frame], {"label": label.columns[0]}, floats)["label"]
        if found.classes is None:
            inputs["label"] = replace(label, dtype=found.dtype)
    rows = frame.select(selection(frame, inputs))
    scorer = _scorer(trained, frame, inputs, lasting=False)
    try:
        parts = _ask("evaluation", scorer.evaluate, rows)
    finally:
        with suppress(Py4JError):  # then the JVM is gone
            scorer.broadcast.pickled.destroy()
    scores = Scores(trained.objective, trained.metrics, trained.model).merge(parts)
    if not scores:
        raise DataError("there are no valid rows to evaluate")
    return scores


def _features(trained: TrainedModel, frame: DataFrame) -> Inputs:
    """The features to read. Those that stand for a label may be absent: the targets of the
    model's own loss or, if there is no label, any that `collate` gets."""
    usage, names = trained.usage, set(map(str.lower, frame.columns))
    features = of_role(usage.inputs, "features")
    if usage.collated:
        spare = [] if of_role(usage.inputs, "label") else list(features)
    else:
        targets = [count.source or "" for count, _ in usage.meaning.counts]
        spare = ["features.labels", *(name.replace("inputs.", "features.", 1) for name in targets)]
    absent = [
        key for key in features if key in spare and features[key].columns[0].lower() not in names
    ]
    return {key: each for key, each in features.items() if key not in absent} or features


def _scorer(trained: TrainedModel, frame: DataFrame, inputs: Inputs, lasting: bool) -> Scorer:
    if trained.usage.collated and trained.collate is None:
        raise SettingsError(
            "the model was trained with collate, which was not loaded: pass collate= to load"
        )
    return Scorer(ModelBroadcast.of(trained, frame.sparkSession.sparkContext, lasting), inputs)


def _ask(title: str, work: Callable[[RecordBatches], bytes], rows: DataFrame) -> list[bytes]:
    with plain_spark_errors():
        parts = map_batches(rows, partial(answer, title, work), ANSWER).collect()
    for part in parts:
        if part.kind:
            raise revive(part.kind, part.text)
    return [part.answer for part in parts if part.answer]


def _sample_output(trained: TrainedModel, frame: DataFrame, scorer: Scorer) -> ModelOutput:
    """A sample output, to type the new columns. Zeros serve as input, unless `collate` is used."""
    if not trained.usage.collated:
        zeros = {key: _zeros(each) for key, each in scorer.inputs.items()}
        model = skeleton(trained.model).eval()
        with torch.no_grad():
            outcome = Forward(model, next(model.parameters()).device)(
                trained.feed(scorer.inputs)(zeros, training=False)
            )
        return row_outputs(outcome.output, outcome.rows, trained.usage.meaning)
    rows = frame.select(selection(frame, scorer.inputs)).dropna().limit(_SAMPLED_ROWS)
    if not (found := _ask("prediction", scorer.sample, rows)):
        by_class = trained.usage.meaning.outputs in ("classes", "distribution")
        return torch.zeros(1, 2 if by_class else 1)
    sample: ModelOutput = unpack(found[0])
    return sample


def _zeros(each: Input) -> Any:
    zeros = np.zeros((2, *(each.shape or ())), each.dtype)
    return Ragged.of(zeros, np.ones(2, np.int64)) if each.ragged else zeros


def _settled(trained: TrainedModel, sample: ModelOutput) -> Meaning:
    """What the output means. If training never probed it, as in format 1, `sample` decides."""
    meaning = trained.usage.meaning
    if isinstance(sample, dict):
        return replace(meaning, classifies=False)
    if meaning.classifies is not None:
        return meaning
    if meaning.outputs:
        return replace(meaning, classifies=meaning.outputs != "values")
    purpose = Purpose(needs_classes(trained.metrics), label_kind(trained.usage.inputs))
    return replace(meaning, classifies=purpose.wants_classes(sample))


def _as_label(number: Column, label: Input | None) -> Column:
    if label and label.classes is not None:
        # As one literal, which Spark parses once. A list takes a call for each class.
        classes = F.from_json(F.lit(json.dumps(label.classes)), "array<string>")
        named = F.get(classes, number.cast("int"))
        return named if label.source == "string" else named.cast("double").cast(label.source)
    if label and label.shape == () and not label.ragged:
        return number.cast(label.source)
    return number.cast("bigint")
