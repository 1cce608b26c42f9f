"""On the executors: predictions and scores for a partition's rows."""

import functools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyspark import Broadcast
from torch import Tensor

from ps.errors import describe
from ps.node.device import choose_device
from ps.shipping import unpickle_code
from ps.worker.forward import Forward
from ps.worker.metrics import BINARY, Scores, probabilities
from ps.worker.spool import Columns
from spark_jobs.columns.decode import Decoder
from spark_jobs.launch.task import claim_resources
from spark_jobs.scoring.saved import Trained


@dataclass(frozen=True)
class Parcel:
    """A pickled `Trained` on its way to the executors. Parcels with one digest are equal."""

    digest: str
    pickled: "Broadcast[bytes]" = field(compare=False)
    path: tuple[str, ...] = field(compare=False)

    def open(self) -> tuple[Trained, Forward]:
        return _open(self, claim_resources())


@functools.lru_cache(maxsize=1)  # a Python worker is reused, and loads the model once
def _open(parcel: Parcel, gpu: str | None) -> tuple[Trained, Forward]:
    trained: Trained = unpickle_code(parcel.pickled.value, parcel.path)
    device = choose_device(trained.usage.device, gpu, rank=0)
    if trained.objective:
        trained.objective.to(device)
    return trained, Forward(trained.model.to(device).eval(), device)


def predict_task(
    parcel: Parcel,
    outputs: str,
    raw: bool,
    prefix: str,
    kept: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Passes the first `kept` columns through. A skipped row gets nulls."""
    trained, forward = parcel.open()
    usage = trained.usage
    features = usage.inputs["features"]
    for batch, valid, columns in Decoder({"features": features}, usage.skip_invalid)(batches):
        # With no valid row, one of zeros still shows what types the nulls must have.
        columns = columns or {"features": np.zeros((1, *(features.shape or ())), features.dtype)}
        with torch.no_grad():
            output = torch.cat([forward.output(p) for p in _passes(columns, usage.forward_rows)])
        made = predictions(output.cpu(), outputs, raw, usage.inputs["label"].classes)
        if not valid.all():
            places = pa.array(valid.cumsum() - 1, mask=~valid)
            made = {name: values.take(places) for name, values in made.items()}
        names = [*batch.schema.names[:kept], *(prefix + name for name in made)]
        yield pa.RecordBatch.from_arrays([*batch.columns[:kept], *made.values()], names)


def evaluate_task(parcel: Parcel, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """One row: the scores, or the error, which thus reaches the user without Spark's wrapping."""
    packed, kind, text = b"", "", ""
    try:
        trained, forward = parcel.open()
        assert trained.objective
        scores = Scores(trained.objective, trained.metrics)
        for decoded in Decoder(trained.usage.inputs, trained.usage.skip_invalid)(batches):
            for rows in _passes(decoded.columns, trained.usage.forward_rows):
                with torch.no_grad():
                    scores.add(*forward(rows))
        packed = scores.packed()
    except Exception as error:
        kind, text = describe(error, "evaluation")
    yield pa.RecordBatch.from_pydict({"scores": [packed], "kind": [kind], "text": [text]})


def predictions(
    output: Tensor, outputs: str, raw: bool, classes: Sized | None = None
) -> dict[str, pa.Array]:
    """A class is given by its number. Whatever has several values a row is a flat array."""
    itself = {"raw": _column(output.double())} if raw else {}
    if outputs == "values":
        return {"prediction": _column(output.double()), **itself}
    chances = probabilities(output, outputs)
    multi_label = outputs in BINARY and chances.dim() > 2
    named = chances if classes is None else chances[:, : len(classes)]  # spare outputs have no name
    return {
        "prediction": _column(named.argmax(1).double()),
        "probability": _column(chances[:, 1] if multi_label else chances.movedim(1, -1)),
        **itself,
    }


def _column(values: Tensor) -> pa.Array:
    flat: NDArray[Any] = values.reshape(-1).numpy()
    width = len(flat) // len(values)
    if width == 1:
        return pa.array(flat)
    return pa.ListArray.from_arrays(np.arange(0, len(flat) + 1, width, dtype=np.int32), flat)


def _passes(columns: Columns, rows: int) -> Iterator[Columns]:
    """Copies, since Arrow's memory is read-only and a model may write to its input."""
    for start in range(0, len(columns.get("features", ())), rows):
        yield {role: values[start : start + rows].copy() for role, values in columns.items()}
