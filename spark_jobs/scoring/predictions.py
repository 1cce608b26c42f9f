"""From a model's output to the columns that `predict` adds."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from ps import SettingsError
from ps.step.meaning import BINARY, Meaning, find_logits, probabilities

ModelOutput = Tensor | dict[str, Tensor]

_LEAST = 1e-15  # of a probability, so that its logit is finite


def row_outputs(output: Any, rows: int, meaning: Meaning) -> ModelOutput:
    """The scores in an output or, from a mapping without `logits`, its per-row tensors."""
    found: Any = output if find_logits(output) is None else meaning.scores(output, "predict")
    if isinstance(found, Mapping):
        found = {k: v.cpu() for k, v in found.items() if k != "loss" and _has_rows(v, rows)} or None
    elif _has_rows(found, rows):
        found = found.cpu()
    else:
        found = None
    if found is None:
        shape = f" of shape {tuple(output.shape)}" if isinstance(output, Tensor) else ""
        raise SettingsError(
            f"the model gave a {type(output).__name__}{shape} for {rows} rows, but predict needs a "
            "tensor with a row for each, or a tuple or a mapping with such tensors"
        )
    return found  # type: ignore[no-any-return]


def predictions(
    output: ModelOutput, meaning: Meaning, raw: bool, classes: Sized | None
) -> pa.RecordBatch:
    """The prediction columns. Classes are numbers, and several values a row are a flat array."""
    if isinstance(output, dict):
        fields = [_column(values) for values in output.values()]
        return pa.record_batch({"prediction": pa.StructArray.from_arrays(fields, list(output))})
    outputs = meaning.outputs
    itself = {"raw": _column(_as_logits(output, outputs))} if raw else {}
    if not meaning.classifies:
        return pa.record_batch({"prediction": _column(output), **itself})
    chances = probabilities(output, outputs)
    multi_label = outputs in BINARY and chances.dim() > 2
    named = chances if classes is None else chances[:, : len(classes)]  # spare outputs have no name
    shown = chances[:, 1] if multi_label else chances.movedim(1, -1)
    return pa.record_batch(
        {"prediction": _column(named.argmax(1)), "probability": _column(shown), **itself}
    )


def widened(schema: pa.Schema) -> pa.Schema:
    """Makes `prediction` an array, where this batch happened to give one value a row."""
    field = schema.field("prediction")
    return schema.set(0, field.with_type(pa.list_(field.type))) if _is_flat(field) else schema


def conform(made: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Fits a batch to `schema`, by wrapping single values where that expects arrays."""
    if _is_flat(schema.field("prediction")) and not _is_flat(made.schema.field("prediction")):
        raise SettingsError(
            "the model gave one value a row for the first rows, and several for others, but a "
            "column has one type: have collate pad to at least two positions"
        )
    bounds = np.arange(len(made) + 1, dtype=np.int32)
    columns = [
        pa.ListArray.from_arrays(bounds, column) if field.type == pa.list_(column.type) else column
        for column, field in zip(made.columns, schema, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema.names)


def _as_logits(output: Tensor, outputs: str | None) -> Tensor:
    if outputs == "probabilities":
        return output.double().logit(_LEAST)
    return output.double().clamp(_LEAST).log() if outputs == "distribution" else output


def _is_flat(field: pa.Field) -> bool:
    return not pa.types.is_nested(field.type)


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def _column(values: Tensor) -> pa.Array:
    flat: NDArray[Any] = values.double().reshape(-1).numpy()
    width = len(flat) // len(values)
    if width == 1:
        return pa.array(flat)
    return pa.ListArray.from_arrays(np.arange(0, len(flat) + 1, width, dtype=np.int32), flat)
