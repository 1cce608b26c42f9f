"""On the driver: check the named columns, and select them in the types that workers expect."""

import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError, SettingsError, checks
from ps.data.columns import role_of
from spark_jobs.columns.inputs import VALIDATION, Input, Inputs, alias
from spark_jobs.columns.objects import hashable
from spark_jobs.failures import plain_spark_errors

log = logging.getLogger("psmesh")

Names = str | Sequence[str]

_SPARK_TYPES = {"float32": T.FloatType(), "float64": T.DoubleType(), "int64": T.LongType()}
_MAX_CLASSES = 100_000
_NO_TENSOR = [-1]  # which sorts before every shape
_ENCODED = {"string": "text", "binary": "bytes"}


def name_columns(
    features: object, label: object, weight: object, collated: bool
) -> dict[str, Names]:
    """The columns behind each key. `collate` gets each column apart, under its own name."""
    named = _keyed("features", features) | ({} if label is None else _keyed("label", label))
    if weight is not None:
        if not isinstance(weight, str):
            raise SettingsError(f"weight must be a column's name, not {weight!r}")
        named["weight"] = weight
    if collated:
        if (names := named.pop("features", None)) is None:
            raise SettingsError("collate makes forward's keywords, so features must list columns")
        joined = [name for each in named.values() if not isinstance(each, str) for name in each]
        named |= {f"features.{name}": name for name in _listed(names)}
        named |= {f"part.{name}": name for name in joined}
    return named


def _keyed(role: str, names: object) -> dict[str, Names]:
    keyed: dict[str, Any] = {role: names}
    if isinstance(names, Mapping) and names and all(isinstance(key, str) for key in names):
        keyed = {f"{role}.{key}": each for key, each in names.items()}
    for each in keyed.values():
        listed = each if isinstance(each, list | tuple) and each else [each]
        if not all(isinstance(name, str) for name in listed):
            raise SettingsError(
                f"{role} must be a column's name, a list of names or a dict of those, not {names!r}"
            )
    return keyed


def _listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def check_frame(what: str, frame: object) -> None:
    if type(frame).__module__.startswith("pyspark.sql.connect"):
        raise SettingsError("Spark Connect is not supported: run in a classic Spark session")
    if not isinstance(frame, DataFrame):
        raise SettingsError(f"{what} must be a Spark DataFrame, not a {type(frame).__name__}")
    if frame.isStreaming:
        raise SettingsError(f"{what} is a stream, but must be a DataFrame that ends")


def describe_inputs(
    frames: Sequence[DataFrame], named: Mapping[str, Names], float_type: str, collated: bool = False
) -> Inputs:
    """Works out each named column's tensor type. `frames` begins with the training rows."""
    inputs = {}
    for key, names in named.items():
        role, joined, columns = role_of(key), not isinstance(names, str), _listed(names)
        types = [find(frame, columns[0]).dataType for frame in frames]
        flags = role == "label" and all(isinstance(kind, T.BooleanType) for kind in types)
        integers = all(isinstance(_leaf(kind), T.IntegralType) for kind in types)
        is_int = not joined and role != "weight" and (flags or integers)
        made = Input(columns, joined, "int64" if is_int else float_type, types[0].simpleString())
        if role == "label" and not joined and made.source == "string":
            made = replace(made, dtype="int64", classes=_classes(frames[0], columns[0]))
        elif collated and not joined and role != "weight":
            objects = None if _is_numeric(types[0]) else "objects"
            made = replace(made, ragged=_ENCODED.get(made.source, objects))
        inputs[key] = made
    return inputs


def with_ragged(
    frames: Sequence[DataFrame], inputs: Inputs, roles: Collection[str], objects: bool = False
) -> Inputs:
    """Marks the flat arrays of these roles that differ in length. That takes a pass over them.

    With `objects`, it also marks those that fit no tensor: nested unevenly, or holding nulls.
    """
    pattern = "array<.*" if objects else "array<[^<]*>"
    lists = [
        key
        for key, each in inputs.items()
        if role_of(key) in roles
        and not (each.joined or each.ragged)
        and re.fullmatch(pattern, each.source)
    ]
    if not lists:
        return inputs

    def measures(frame: DataFrame) -> list[Column]:
        fields = [find(frame, inputs[key].columns[0]) for key in lists]
        shapes = [_shape(quoted(f.name), f.dataType, objects) for f in fields]
        return [shape.alias(f"shape_{i}") for i, shape in enumerate(shapes)]

    rows = functools.reduce(DataFrame.union, [frame.select(measures(frame)) for frame in frames])
    with plain_spark_errors():
        (ends,) = rows.select(
            [F.array(F.min(name), F.max(name)) for name in rows.columns]
        ).collect()
    found = dict(inputs)
    for key, (least, most) in zip(lists, ends, strict=True):
        nested = inputs[key].source.startswith("array<array")
        if least == _NO_TENSOR or (nested and least != most):
            found[key] = replace(inputs[key], ragged="objects")
            log.warning(
                "column %r holds nulls or uneven arrays inside its rows, so collate gets it as "
                "lists, not as tensors",
                str(inputs[key]),
            )
        elif least != most:
            found[key] = replace(inputs[key], ragged="numbers")
    return found


def _shape(column: Column, kind: T.DataType, inside: bool) -> Column:
    """A row's shape; null for a null row. With `inside`, `_NO_TENSOR` if it has none."""
    if not isinstance(kind, T.ArrayType):
        return F.array(F.lit(0))
    shape, nothing = F.array(F.array_size(column)), F.lit(_NO_TENSOR)
    if inside and isinstance(kind.elementType, T.ArrayType):
        inner = F.array_distinct(F.transform(column, lambda x: _shape(x, kind.elementType, True)))
        uneven = (F.array_size(inner) > 1) | F.array_contains(inner, nothing)
        shape = F.when(uneven, nothing).otherwise(F.concat(shape, F.flatten(inner)))
    if inside and kind.containsNull:
        shape = F.when(F.exists(column, lambda x: x.isNull()), nothing).otherwise(shape)
    return F.when(column.isNotNull(), shape)


def selection(frame: DataFrame, inputs: Inputs) -> list[Column]:
    return [
        _convert(find(frame, name), key, wanted).alias(alias(key, index))
        for key, wanted in inputs.items()
        for index, name in enumerate(wanted.columns)
    ]


def tagged_rows(
    train: DataFrame, validation: DataFrame | float | None, inputs: Inputs, seed: int
) -> DataFrame:
    """Training and validation rows in one DataFrame, so that one task receives both."""
    rows = train.select(selection(train, inputs))
    if isinstance(validation, float):  # chosen by content, so the same rows on any cluster
        draw = F.pmod(F.xxhash64(F.lit(seed), *rows.columns), F.lit(1 << 30))
        return rows.withColumn(VALIDATION, draw < validation * (1 << 30))
    if validation is None:
        return rows.withColumn(VALIDATION, F.lit(False))
    held = validation.select(selection(validation, inputs))
    names = [name for each in inputs.values() for name in each.columns]
    for name, (_, ours), (_, theirs) in zip(names, rows.dtypes, held.dtypes, strict=True):
        if ours != theirs:
            raise DataError(f"column {name!r} is {ours} for training, but {theirs} for validation")
    return rows.withColumn(VALIDATION, F.lit(False)).union(held.withColumn(VALIDATION, F.lit(True)))


def find(frame: DataFrame, name: str) -> T.StructField:
    """Finds a column by name, in any letter case. Unlike in Spark, a dot is just a character."""
    fields = frame.schema.fields
    found = [f for f in fields if f.name == name] or [
        f for f in fields if f.name.lower() == name.lower()
    ]
    if not found:
        raise checks.unknown("column", name, frame.columns)
    if len(found) > 1:
        raise DataError(f"{len(found)} columns are called {name!r}: rename or drop all but one")
    return found[0]


def quoted(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def _convert(field: T.StructField, key: str, wanted: Input) -> Column:
    column, kind, leaf = quoted(field.name), field.dataType, _leaf(field.dataType)
    problem = None
    if wanted.classes is not None:
        if wanted.source == "string" == kind.simpleString():
            return column
        if wanted.source != "string" and isinstance(kind, T.NumericType | T.BooleanType):
            return column.cast("double").cast("string")
        problem = (
            f"the model was trained on {'strings' if wanted.source == 'string' else 'numbers'}"
        )
    elif wanted.ragged in _ENCODED.values():
        if kind.simpleString() == wanted.source:
            return column
        problem = f"the model was trained on {wanted.source}"
    elif wanted.ragged == "objects":
        if kind.simpleString().partition("<")[0] == wanted.source.partition("<")[0]:  # any fields
            return hashable(column, kind)
        problem = f"the model was trained on {wanted.source}"
    elif wanted.ragged and not (isinstance(kind, T.ArrayType) and kind.elementType == leaf):
        problem = "the model was trained on lists"
    elif key == "weight" and not isinstance(kind, T.NumericType | T.BooleanType):
        problem = "a weight must be one number"
    elif wanted.dtype == "int64" and not isinstance(leaf, T.IntegralType | T.BooleanType):
        problem = "the model was trained on whole numbers"
    elif kind.simpleString() == "vector":
        return column
    elif not _is_numeric(kind):
        problem = "it must hold numbers, booleans, arrays of them or Vectors"
        if not wanted.joined:
            problem += ", unless a collate function makes tensors of it"
    if problem:
        raise DataError(f"column {field.name!r} has type {kind.simpleString()}, but {problem}")
    return column.cast(_with_leaf(kind, _SPARK_TYPES[wanted.dtype]))


def _classes(frame: DataFrame, name: str) -> tuple[str, ...]:
    distinct = frame.select(quoted(find(frame, name).name).alias("class")).dropna().distinct()
    with plain_spark_errors():
        rows = distinct.take(_MAX_CLASSES + 1)
    if len(rows) > _MAX_CLASSES:
        raise DataError(f"column {name!r} holds over {_MAX_CLASSES:,} strings: are they classes?")
    return tuple(sorted(row[0] for row in rows))


def _is_numeric(kind: T.DataType) -> bool:
    return kind.simpleString() == "vector" or isinstance(_leaf(kind), T.NumericType | T.BooleanType)


def _leaf(kind: T.DataType) -> T.DataType:
    return _leaf(kind.elementType) if isinstance(kind, T.ArrayType) else kind


def _with_leaf(kind: T.DataType, leaf: T.DataType) -> T.DataType:
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(_with_leaf(kind.elementType, leaf))
    return leaf
