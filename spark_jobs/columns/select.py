"""On the driver: check the named columns, and select them in the types that workers expect."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError, SettingsError
from ps.data.columns import role_of
from spark_jobs.columns.encoding import Category, Date, Encoder, Number
from spark_jobs.columns.inputs import Input, Inputs
from spark_jobs.columns.names import alias, find_names
from spark_jobs.columns.objects import hashable
from spark_jobs.failures import plain_spark_errors
from spark_jobs.launch.cluster import check_connect_client, is_connect

Names = str | Sequence[str]

_SPARK_TYPES = {"float32": T.FloatType(), "float64": T.DoubleType(), "int64": T.LongType()}
_DATES = T.DateType | T.TimestampType | T.TimestampNTZType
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


def check_frame(what: str, frame: object, may_stream: bool = False) -> None:
    if not isinstance(frame, DataFrame):
        if is_connect(frame):
            check_connect_client()
        package = type(frame).__module__.partition(".")[0].replace("builtins", "")
        kind = f"{package} {type(frame).__name__}".strip()
        raise SettingsError(f"{what} must be a Spark DataFrame, not a {kind}")
    with plain_spark_errors():  # a Connect client first hears of a faulty plan here
        if frame.isStreaming and not may_stream:
            raise SettingsError(f"{what} is a stream, but must be a DataFrame that ends")


def describe_inputs(
    frames: Sequence[DataFrame],
    named: Mapping[str, Names],
    float_type: str,
    collated: bool = False,
    encodes: bool = False,
    hashes: bool = False,
) -> Inputs:
    """Works out each named column's tensor type. `frames` begins with the training rows.

    A label of strings gets its classes later, once the rows have been read, and an encoder its
    statistics. Among keywords, only lists of columns are encoded. A model that `hashes` takes
    strings as ids.
    """
    inputs = {}
    for key, names in named.items():
        role, joined, columns = role_of(key), not isinstance(names, str), _listed(names)
        types = [find(frame, columns[0]).dataType for frame in frames]
        flags = role == "label" and all(isinstance(kind, T.BooleanType) for kind in types)
        integers = all(isinstance(_leaf(kind), T.IntegralType) for kind in types)
        is_int = not joined and role != "weight" and (flags or integers)
        made = Input(columns, joined, "int64" if is_int else float_type, types[0].simpleString())
        if role == "label" and not joined and made.source == "string":
            made = replace(made, dtype="int64", classes=())
        elif collated and not joined and role != "weight":
            objects = None if _is_numeric(types[0]) else "objects"
            made = replace(made, ragged=_ENCODED.get(made.source, objects))
        elif role == "features" and encodes and (joined or key == role):
            encoders = tuple(_encoder(frames[0], each) for each in find_all(frames[0], columns))
            made = replace(made, joined=True, dtype=float_type, encoding=encoders)
        elif role == "features" and hashes:
            leaves = [_leaf(each.dataType) for each in find_all(frames[0], columns)]
            ids = all(isinstance(leaf, T.StringType | T.IntegralType) for leaf in leaves)
            if ids and T.StringType() in leaves:
                made = replace(made, dtype="int64", hashed=True)
        inputs[key] = made
    if encodes and not any(each.encoding for each in inputs.values()):
        raise SettingsError("encode=True takes the columns that features gives as a list")
    return inputs


def _encoder(frame: DataFrame, field: T.StructField) -> Encoder:
    kind = field.dataType
    if isinstance(kind, T.NumericType):
        return Number()
    if isinstance(kind, _DATES):
        return Date(zone=str(frame.sparkSession.conf.get("spark.sql.session.timeZone")))
    if isinstance(kind, T.StringType | T.BooleanType):
        return Category()
    raise DataError(
        f"column {field.name!r} has type {kind.simpleString()}, but encode=True takes numbers, "
        "strings, booleans and dates: give it a keyword of its own in features"
    )


class Part(NamedTuple):
    """One selected column: one of the user's, or an array of several that hold a number each."""

    name: str
    fields: list[T.StructField]
    kind: T.DataType | None  # of each field, once it is cast. None for Python objects
    zone: str | None = None  # of a date, which becomes the seconds on the wall clocks there

    def column(self) -> Column:
        first = self.fields[0]
        if self.zone:
            return _wall_seconds(first, self.zone).alias(self.name)
        if self.kind is None:
            return hashable(quoted(first.name), first.dataType).alias(self.name)
        if len(self.fields) == 1:
            return quoted(first.name).cast(self.kind).alias(self.name)
        # As one expression, since each call of Spark's takes about a millisecond.
        cast = (f"cast({_quote(each.name)} as {self.kind.simpleString()})" for each in self.fields)
        return F.expr(f"array({', '.join(cast)})").alias(self.name)


def _wall_seconds(field: T.StructField, zone: str) -> Column:
    column = quoted(field.name)
    if isinstance(field.dataType, T.TimestampType):
        return F.unix_micros(F.from_utc_timestamp(column, zone)) / 1e6
    clock = column.cast("timestamp_ntz")
    seconds = F.hour(clock) * 3600 + F.minute(clock) * 60 + F.date_part(F.lit("second"), clock)
    return F.unix_date(clock.cast("date")) * 86400.0 + seconds.cast("double")


def _to_encode(name: str, field: T.StructField, encoder: Encoder) -> Part:
    kinds: Any = T.NumericType | T.BooleanType
    if isinstance(encoder, Date):
        kinds = _DATES | T.StringType
    elif isinstance(encoder, Category):
        kinds |= T.StringType
    if not isinstance(field.dataType, kinds | T.NullType):
        raise DataError(
            f"column {field.name!r} has type {field.dataType.simpleString()}, but the model was "
            f"trained on it as a {type(encoder).__name__.lower()}"
        )
    kind = T.StringType() if isinstance(encoder, Category) else T.DoubleType()
    return Part(name, [field], kind, encoder.zone if isinstance(encoder, Date) else None)


def select_parts(frame: DataFrame, inputs: Inputs) -> list[Part]:
    parts = []
    for key, wanted in inputs.items():
        found = enumerate(find_all(frame, wanted.columns))
        if wanted.encoding:
            parts += [_to_encode(alias(key, i), field, wanted.encoding[i]) for i, field in found]
            continue
        for packs, run in itertools.groupby(found, lambda each: _packs(each[1])):
            listed = list(run)
            for index, field in listed[: 1 if packs else None]:
                fields = [field for _, field in listed] if packs else [field]
                parts.append(Part(alias(key, index), fields, _cast_type(field, key, wanted)))
    return parts


def selection(frame: DataFrame, inputs: Inputs) -> list[Column]:
    return [part.column() for part in select_parts(frame, inputs)]


def select_named(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """Selects columns as they are. `selectExpr` is much the faster for many."""
    select = frame.selectExpr if all(map(_suits_sql, names)) else frame.select
    return select(*map(_quote, names))


def find(frame: DataFrame, name: str) -> T.StructField:
    return find_all(frame, [name])[0]


def find_all(frame: DataFrame, names: Sequence[str]) -> list[T.StructField]:
    schema = frame.schema
    return [schema.fields[place] for place in find_names(schema.names, names)]


def quoted(name: str) -> Column:
    return F.col(_quote(name))


def _quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _suits_sql(name: str) -> bool:
    """Spark's parser would take `${x}` for a variable, even in quotes."""
    return "${" not in name


def _packs(field: T.StructField) -> bool:
    return isinstance(field.dataType, T.NumericType | T.BooleanType) and _suits_sql(field.name)


def _cast_type(field: T.StructField, key: str, wanted: Input) -> T.DataType | None:
    kind, leaf = field.dataType, _leaf(field.dataType)
    problem = None
    if wanted.classes is not None:
        if wanted.source == "string" == kind.simpleString():
            return kind
        if wanted.source != "string" and isinstance(kind, T.NumericType | T.BooleanType):
            return T.DoubleType()
        problem = (
            f"the model was trained on {'strings' if wanted.source == 'string' else 'numbers'}"
        )
    elif wanted.ragged in _ENCODED.values():
        if kind.simpleString() == wanted.source:
            return kind
        problem = f"the model was trained on {wanted.source}"
    elif wanted.ragged == "objects":
        if kind.simpleString().partition("<")[0] == wanted.source.partition("<")[0]:  # any fields
            return None
        problem = f"the model was trained on {wanted.source}"
    elif wanted.ragged and not (isinstance(kind, T.ArrayType) and kind.elementType == leaf):
        problem = "the model was trained on lists"
    elif key == "weight" and not isinstance(kind, T.NumericType | T.BooleanType):
        problem = "a weight must be one number"
    elif wanted.hashed and leaf == T.StringType():
        return kind
    elif wanted.hashed and not wanted.joined:
        problem = "the model was trained on strings"
    elif wanted.dtype == "int64" and not isinstance(leaf, T.IntegralType | T.BooleanType):
        problem = "the model was trained on whole numbers"
    elif kind.simpleString() == "vector":
        return kind
    elif not _is_numeric(kind):
        problem = "it must hold numbers, booleans, arrays of them or Vectors"
        if role_of(key) == "features" and isinstance(kind, T.StringType | _DATES):
            problem += ": set encode=True, and list it among the features"
        if not wanted.joined:
            problem += ". Or a collate function can make tensors of it"
    if problem:
        raise DataError(f"column {field.name!r} has type {kind.simpleString()}, but {problem}")
    return _with_leaf(kind, _SPARK_TYPES[wanted.dtype])


def _is_numeric(kind: T.DataType) -> bool:
    return kind.simpleString() == "vector" or isinstance(_leaf(kind), T.NumericType | T.BooleanType)


def _leaf(kind: T.DataType) -> T.DataType:
    return _leaf(kind.elementType) if isinstance(kind, T.ArrayType) else kind


def _with_leaf(kind: T.DataType, leaf: T.DataType) -> T.DataType:
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(_with_leaf(kind.elementType, leaf))
    return leaf
