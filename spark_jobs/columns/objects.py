"""Columns that `collate` gets as plain Python values: structs, maps, dates and the like."""

import datetime
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps.data.columns import Ragged

_KEY, _VALUE, _MICROS = "psmesh_key", "psmesh_value", "psmesh_micros"
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def hashable(column: Column, kind: T.DataType) -> Column:
    """The column in types that Spark can hash and Arrow can carry, whatever the time zone.

    A map becomes its entries, and a timestamp a number, in structs whose field names say so.
    """
    if isinstance(kind, T.UserDefinedType):
        return hashable(F.unwrap_udt(column), kind.sqlType())
    if isinstance(kind, T.ArrayType):
        return F.transform(column, lambda item: hashable(item, kind.elementType))
    if isinstance(kind, T.MapType):
        return F.transform(
            F.map_entries(column),
            lambda entry: F.struct(
                hashable(entry["key"], kind.keyType).alias(_KEY),
                hashable(entry["value"], kind.valueType).alias(_VALUE),
            ),
        )
    if isinstance(kind, T.StructType):
        fields = [hashable(column.getField(f.name), f.dataType).alias(f.name) for f in kind]
        return F.when(column.isNotNull(), F.struct(*fields))
    if isinstance(kind, T.TimestampType):
        return F.when(column.isNotNull(), F.struct(F.unix_micros(column).alias(_MICROS)))
    if isinstance(kind, T.YearMonthIntervalType):
        return column.cast("interval month").cast("int")
    return F.to_json(column) if kind.typeName() == "variant" else column


def pickled_rows(array: pa.Array) -> Ragged:
    """Each row as a pickle that only this host reads. Equal rows give equal bytes, for hashing."""
    restore, stream, lengths = _restorer(array.type), io.BytesIO(), []
    pickler = pickle.Pickler(stream, protocol=4)
    pickler.fast = True  # no memo, which would record which values are the same object
    for value in array.to_pylist():
        start = stream.tell()
        pickler.dump(restore(value))
        lengths.append(stream.tell() - start)
    return Ragged.of(np.frombuffer(stream.getvalue(), np.uint8), np.array(lengths), "objects")


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    convert = _converter(kind)
    return lambda value: None if value is None else convert(value)


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    if _field_names(kind) == [_MICROS]:
        return lambda row: _EPOCH + datetime.timedelta(microseconds=row[_MICROS])
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda row: {name: restore(row[name]) for name, restore in fields.items()}
    if not pa.types.is_list(kind) and not pa.types.is_large_list(kind):
        return lambda value: value
    inner, restore = kind.value_type, _restorer(kind.value_type)
    if _field_names(inner) != [_KEY, _VALUE]:
        return lambda items: list(map(restore, items))
    key = inner[0].type
    collect = list if pa.types.is_nested(key) and _field_names(key) != [_MICROS] else dict
    return lambda entries: collect(tuple(restore(entry).values()) for entry in entries)


def _field_names(kind: pa.DataType) -> list[str]:
    return [field.name for field in kind] if pa.types.is_struct(kind) else []
