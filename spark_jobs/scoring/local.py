"""`predict` on a pandas DataFrame or an Arrow table, in this process and with no JVM."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from ps.step.forward import Forward, Using
from spark_jobs.columns.inputs import Input
from spark_jobs.columns.local import column_names, is_pandas, select_local
from spark_jobs.scoring.description import TrainedModel
from spark_jobs.scoring.predictions import NewColumns, check_free
from spark_jobs.scoring.tasks import Scorer, features_among

_SAMPLED_ROWS = 8
_TYPES = {
    "boolean": pa.bool_(), "tinyint": pa.int8(), "smallint": pa.int16(), "int": pa.int32(),
    "bigint": pa.int64(), "float": pa.float32(), "double": pa.float64(), "string": pa.string(),
}  # fmt: skip


@dataclass(frozen=True)
class _Here:
    """Stands for a model's broadcast. The model stays on whichever device the user has put it."""

    trained: TrainedModel
    using: Using | None

    @contextmanager
    def open(self) -> Iterator[tuple[TrainedModel, Forward]]:
        model = self.trained.model
        device = next((each.device for each in model.parameters()), torch.device("cpu"))
        modes = [(layer, True) for layer in model.modules() if layer.training]
        try:
            yield self.trained, Forward(model.eval() if modes else model, device, using=self.using)
        finally:
            for layer, training in modes:
                layer.training = training


def predict(trained: TrainedModel, data: Any, using: Using | None) -> Any:
    names = column_names(data)
    scorer = Scorer(_Here(trained, using), features_among(trained, names), using is not None)
    rows = select_local(data, scorer.inputs)
    if (sample := scorer.first_output([rows.slice(0, _SAMPLED_ROWS)])) is None:
        sample = scorer.blank_output(trained, using)
    columns = NewColumns.like(sample, trained, using is not None)
    check_free(columns.schema.names, names)
    made = pa.Table.from_batches(scorer.predict(columns, [rows]), columns.schema)
    added = dict(zip(made.schema.names, made.columns, strict=True))
    if columns.numbers_classes:
        added["prediction"] = _as_label(added["prediction"], trained.usage.inputs.get("label"))
    if is_pandas(data):
        return data.assign(
            **{name: each.to_numpy(zero_copy_only=False) for name, each in added.items()}
        )
    for name, column in added.items():
        data = data.append_column(name, column.combine_chunks())
    return data


def _as_label(number: pa.ChunkedArray, label: Input | None) -> pa.ChunkedArray:
    if not label or (label.classes is None and (label.shape != () or label.ragged)):
        return number.cast(pa.int64())
    digits = re.findall(r"\d+", label.source)
    kind = _TYPES.get(label.source) or pa.decimal128(*map(int, digits))
    if label.classes is None:
        return number.cast(kind)
    classes = pa.array(label.classes, pa.string())
    classes = classes if label.source == "string" else classes.cast(pa.float64()).cast(kind)
    return pa.chunked_array([classes]).take(number.cast(pa.int64()))
