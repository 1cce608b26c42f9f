"""On the driver: the DataFrames of `predict` and `evaluate`."""

import copy
import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError, SettingsError
from ps.errors import revive
from ps.shipping import module_path, pickle_code
from ps.worker.forward import Forward
from ps.worker.metrics import FOR_CLASSES, Scores
from spark_jobs.columns.inputs import Input
from spark_jobs.columns.select import describe_inputs, selection
from spark_jobs.launch.failures import plain_spark_errors
from spark_jobs.launch.python import map_batches
from spark_jobs.scoring.saved import Trained
from spark_jobs.scoring.tasks import Parcel, evaluate_task, predict_task, predictions


def predict(trained: Trained, frame: DataFrame, raw: bool = False, prefix: str = "") -> DataFrame:
    """`raw` adds the model's own output, under that name. `prefix` begins each new name."""
    inputs = trained.usage.inputs
    sample = _sample_output(trained)
    outputs = trained.usage.outputs or _guess_outputs(trained, sample)
    added = {
        prefix + name: T.ArrayType(T.DoubleType())
        if pa.types.is_list(values.type)
        else T.DoubleType()
        for name, values in predictions(sample, outputs, raw).items()
    }
    if taken := [name for name in frame.columns if name.lower() in added]:
        raise DataError(f"the DataFrame already has a column {taken[0]!r}: rename or drop it")
    # The user's columns go by position, as their names may hold dots or be repeated.
    wide = frame.select("*", *selection(frame, {"features": inputs["features"]}))
    kept = [f"kept_{i}" for i in range(len(frame.columns))]
    wide = wide.toDF(*kept, *wide.columns[len(kept) :])
    fields = [*wide.schema.fields[: len(kept)], *(T.StructField(*item) for item in added.items())]
    task = partial(predict_task, _parcel(trained, frame), outputs, raw, prefix, len(kept))
    scored = map_batches(wide, task, T.StructType(fields))
    if outputs != "values" and added[name := f"{prefix}prediction"] == T.DoubleType():
        scored = scored.withColumn(name, _as_label(F.col(name), inputs["label"]))
    return scored.toDF(*frame.columns, *added)


def evaluate(trained: Trained, frame: DataFrame) -> dict[str, Any]:
    if trained.objective is None:
        raise SettingsError("the loss was your own code, which was not loaded: pass loss= to load")
    inputs = dict(trained.usage.inputs)
    if (label := inputs["label"]).classes is None and not label.joined:
        # Classes may come as whole numbers or as doubles, whichever they were in training.
        floats = "float64" if label.dtype == "int64" else label.dtype
        found = describe_inputs([frame], {"label": label.columns[0]}, floats)["label"]
        if found.classes is None:
            inputs["label"] = msgspec.structs.replace(label, dtype=found.dtype)
    usage = msgspec.structs.replace(trained.usage, inputs=inputs)
    task = partial(evaluate_task, _parcel(replace(trained, usage=usage), frame))
    rows = frame.select(selection(frame, inputs))
    with plain_spark_errors():
        parts = map_batches(rows, task, "scores binary, kind string, text string").collect()
    for part in parts:
        if part.kind:
            raise revive(part.kind, part.text)
    scores = Scores(trained.objective, trained.metrics).merge(part.scores for part in parts)
    if not scores:
        raise DataError("there are no valid rows to evaluate")
    return scores


def _parcel(trained: Trained, frame: DataFrame) -> Parcel:
    pickled = pickle_code(trained)
    broadcast = frame.sparkSession.sparkContext.broadcast(pickled)
    return Parcel(hashlib.sha256(pickled).hexdigest(), broadcast, module_path())


def _sample_output(trained: Trained) -> torch.Tensor:
    """Spark needs the new columns' types before any row is read, so run the model on zeros."""
    features = trained.usage.inputs["features"]
    zeros = np.zeros((2, *(features.shape or ())), features.dtype)
    model = copy.deepcopy(trained.model).cpu().eval()
    with torch.no_grad():
        output = Forward(model, torch.device("cpu")).output({"features": zeros})
    if not isinstance(output, torch.Tensor):
        raise SettingsError(f"predict needs a model that returns a tensor, not {type(output)}")
    return output


def _guess_outputs(trained: Trained, sample: torch.Tensor) -> str:
    """For a loss of the user's own: classes, if the metrics or the label's type point to them."""
    label = trained.usage.inputs["label"]
    several = sample.dim() == 2 and sample.shape[1] > 1
    whole = label.dtype == "int64" and label.shape == ()
    measured = any(isinstance(m, str) and m in FOR_CLASSES for m in trained.metrics.values())
    named = label.classes is not None or label.source == "boolean"
    return "classes" if measured or named or (whole and several) else "values"


def _as_label(number: Column, label: Input) -> Column:
    if label.classes is not None:
        return F.get(F.lit(list(label.classes)), number.cast("int"))
    return number.cast(label.source if label.shape == () else "bigint")
