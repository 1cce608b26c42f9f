"""What the estimators need of a DataFrame before `Trainer` sees it."""

from typing import Any

import numpy as np
import torch
from pyspark.ml.linalg import Vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from torch import Tensor

from ps import DataError
from spark_jobs.columns.select import find, quoted
from spark_jobs.failures import plain_spark_errors


def split(frame: DataFrame, indicator: str) -> tuple[DataFrame, DataFrame]:
    """The training rows, and those that `indicator` holds out."""
    held, kind = column(frame, indicator)
    if not isinstance(kind, T.BooleanType):
        raise DataError(
            f"column {indicator!r} has type {kind.simpleString()}, but validationIndicatorCol "
            "must be boolean: cast it"
        )
    problem = f"column {indicator!r} holds a null: make it false to train on the row, else true"
    held = F.coalesce(held, F.raise_error(problem))
    return frame.where(~held), frame.where(held)


def with_classes(frame: DataFrame, name: str) -> DataFrame:
    """`frame`, but reading it fails at a fractional label, which `bce` would take for a chance."""
    label, kind = column(frame, name)
    if not isinstance(kind, T.NumericType | T.BooleanType):
        raise DataError(
            f"column {name!r} has type {kind.simpleString()}, but a classifier's label is the "
            "number of a class, from 0: make one with StringIndexer"
        )
    if not isinstance(kind, T.FractionalType):
        return frame
    words = F.lit(f"column {name!r} holds "), label.cast("string"), F.lit(", which is not a class")
    return frame.where(F.when(label % 1 != 0, F.raise_error(F.concat(*words))).otherwise(True))


def sample(frame: DataFrame, name: str, floats: torch.dtype) -> Tensor | None:
    """A batch of the first row that holds something, twice. None if that is not numbers."""
    values, kind = column(frame, name)
    filled = F.size(values) > 0 if isinstance(kind, T.ArrayType) else values.isNotNull()
    with plain_spark_errors():
        row = frame.where(filled).select(values).first()
    if row is None:
        return None
    value: Any = row[0].toArray() if isinstance(row[0], Vector) else row[0]
    try:
        pair = np.array([value, value])
        if pair.dtype.kind == "i":
            return torch.from_numpy(pair)
        return torch.from_numpy(pair.astype(float)).to(floats)
    except (TypeError, ValueError):
        return None


def column(frame: DataFrame, name: str) -> tuple[Column, T.DataType]:
    field = find(frame, name)
    return quoted(field.name), field.dataType
