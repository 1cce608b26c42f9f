"""Converts Arrow batches to arrays on the executors, and finds rows with invalid values."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ps import DataError
from ps.data.columns import Column, Ragged
from spark_jobs.columns.inputs import Input, Inputs, alias
from spark_jobs.columns.objects import pickled_rows

Shape = tuple[int, ...]
Mask = NDArray[np.bool_]

_CHUNK_VALUES = 1 << 22  # bounds what sparse Vectors can grow to


class Decoded(NamedTuple):
    batch: pa.RecordBatch
    valid: Mask
    columns: dict[str, Column]  # the valid rows alone; empty if there are none


class Decoder:
    """Decodes batches. A row is invalid if its shape is not the commonest among the first rows."""

    def __init__(self, inputs: Inputs, skip_invalid: bool) -> None:
        self._inputs = inputs
        self._skip_invalid = skip_invalid
        self._shapes: dict[str, Shape | None] = {
            alias(key, index): None if each.joined else each.shape
            for key, each in inputs.items()
            for index in range(len(each.columns))
            if not each.ragged
        }

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Decoded]:
        for batch in batches:
            for name, shape in self._shapes.items():
                self._shapes[name] = _common_shape(batch[name]) if shape is None else shape
            width = sum(math.prod(shape or ()) for shape in self._shapes.values())
            rows = max(1, _CHUNK_VALUES // max(1, width))
            for start in range(0, len(batch), rows):
                yield self._decode(batch.slice(start, rows))

    def _decode(self, batch: pa.RecordBatch) -> Decoded:
        invalid = np.zeros(len(batch), bool)
        columns: dict[str, Column] = {}
        for key, each in self._inputs.items():
            if each.ragged:
                columns[key], bad = _ragged(array := batch[alias(key, 0)], each)
                invalid |= self._allowed(bad, array, each.columns[0], key, shape=None)
                continue
            parts = []
            for index in range(len(each.columns)):
                values, bad = self._column(batch, key, index, each)
                parts.append(values.reshape(len(values), -1) if each.joined else values)
                invalid |= bad
            columns[key] = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        if invalid.all():
            return Decoded(batch, ~invalid, {})
        for key, each in self._inputs.items():
            made = columns[key]
            if not isinstance(made, Ragged) and each.shape not in (None, found := made.shape[1:]):
                raise DataError(f"{each} give shape {found}, but the model takes {each.shape}")
        if invalid.any():
            columns = {key: values[~invalid] for key, values in columns.items()}
        return Decoded(batch, ~invalid, columns)

    def _column(
        self, batch: pa.RecordBatch, key: str, index: int, each: Input
    ) -> tuple[NDArray[Any], Mask]:
        array = numbers = batch[alias(key, index)]
        if each.classes is not None:
            numbers = pc.index_in(array, pa.array(each.classes, array.type))
        shape = self._shapes[alias(key, index)]
        if shape is None:
            values, bad = np.zeros(len(array), each.dtype), np.ones(len(array), bool)
        elif len(shape) != _depth(array.type):
            raise DataError(f"column {each.columns[index]!r} must have rows of shape {shape}")
        else:
            values, bad = _values(numbers, shape, each.dtype)
        if key == "weight":
            bad = bad | (values < 0)
        return values, self._allowed(bad, array, each.columns[index], key, shape)

    def _allowed(
        self, bad: Mask, array: pa.Array, name: str, key: str, shape: Shape | None
    ) -> Mask:
        if bad.any() and not self._skip_invalid:
            sample = array[int(bad.argmax())].as_py()
            if self._inputs[key].ragged:
                shape = (len(sample or ()),)
            raise DataError(
                f"column {name!r} holds {_fault(sample, shape, key)}. Clean or filter the rows, "
                "or train with on_invalid='skip'"
            )
        return bad


def _ragged(array: pa.Array, each: Input) -> tuple[Ragged, Mask]:
    bad = _mask(array.is_null()).copy()
    if each.ragged == "numbers":
        lengths = _lengths(array).clip(0)
        values, not_finite = _values(array.flatten(), (), each.dtype)
        bad[np.repeat(np.arange(len(array)), lengths)[not_finite]] = True
        return Ragged.of(np.ascontiguousarray(values), lengths), bad
    if each.ragged == "objects":
        return pickled_rows(array), bad
    array = array.cast(pa.large_binary())
    _, bounds, data = array.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
    assert each.ragged
    return Ragged(np.frombuffer(data or b"", np.uint8), offsets[:-1], offsets[1:], each.ragged), bad


def _values(array: pa.Array, shape: Shape, dtype: str) -> tuple[NDArray[Any], Mask]:
    """Every row's values, and a mask of the invalid rows, whose values are undefined."""
    if pa.types.is_struct(array.type):
        return _vectors(array, shape[0], dtype)
    if not shape:
        filled = array.fill_null(0) if array.null_count else array
        with np.errstate(over="ignore"):
            values = filled.to_numpy().astype(dtype, copy=False)
        bad = ~np.isfinite(values)
        return values, bad | _mask(array.is_null()) if array.null_count else bad
    fits = _lengths(array) == shape[0]
    fitting = array if fits.all() else array.filter(fits)
    inner, inner_bad = _values(fitting.flatten(), shape[1:], dtype)
    inner = inner.reshape(len(fitting), *shape)
    inner_bad = np.logical_or.reduce(inner_bad.reshape(len(fitting), shape[0]), axis=1)
    if fits.all():
        return inner, inner_bad
    values, bad = np.zeros((len(array), *shape), dtype), ~fits
    values[fits], bad[fits] = inner, inner_bad
    return values, bad


def _vectors(array: pa.StructArray, width: int, dtype: str) -> tuple[NDArray[Any], Mask]:
    kind, size, indices, entries = array.flatten()
    values, bad = _values(entries, (width,), dtype)  # right for the dense ones
    sparse = _mask(pc.equal(kind, 0))
    if not sparse.any():
        return values, bad
    values, bad = values.copy(), np.where(sparse, ~_mask(pc.equal(size, width)), bad)
    chosen = sparse & ~bad
    indices = indices.filter(chosen)
    rows = np.repeat(np.flatnonzero(chosen), _lengths(indices))
    numbers, not_finite = _values(entries.filter(chosen).flatten(), (), dtype)
    values[chosen] = 0
    values[rows, indices.flatten().to_numpy()] = numbers
    bad[rows[not_finite]] = True
    return values, bad


def _common_shape(array: pa.Array) -> Shape | None:
    """The commonest shape of the array's rows. None if every row is null or empty."""
    if not _depth(array.type):
        return ()
    if pa.types.is_struct(array.type):
        _, size, _, entries = array.flatten()
        lengths = np.maximum(_lengths(entries), size.fill_null(0).to_numpy())
        inner: Shape | None = ()
    else:
        lengths, inner = _lengths(array), _common_shape(array.flatten())
    found, counts = np.unique(lengths[lengths > 0], return_counts=True)
    return (int(found[counts.argmax()]), *inner) if len(found) and inner is not None else None


def _depth(kind: pa.DataType) -> int:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return 1 + _depth(kind.value_type)
    return int(pa.types.is_struct(kind))


def _lengths(array: pa.Array) -> NDArray[Any]:
    return np.asarray(array.value_lengths().fill_null(-1).to_numpy())


def _mask(array: pa.BooleanArray) -> Mask:
    return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False))


def _fault(sample: Any, shape: Shape | None, key: str) -> str:
    shown = textwrap.shorten(repr(sample), 100, placeholder=" ...")
    if sample is None:
        return "a null"
    if isinstance(sample, str):
        return f"{shown}, which is no class of the training rows"
    if not isinstance(sample, list | dict):
        return f"{shown}, which is not a finite number" + (" of at least 0" * (key == "weight"))
    length = len(sample) if isinstance(sample, list) else sample["size"] or len(sample["values"])
    if not shape or length != shape[0]:
        return f"a row of length {length}" + (f", not {shape[0]}" if shape else "") + f": {shown}"
    uneven = ", or with arrays of differing length" * (len(shape) > 1)
    return f"a row with a null, NaN or infinity in it{uneven}: {shown}"
