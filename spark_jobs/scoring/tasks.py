"""On the executors: predictions and scores for a partition's rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from ps.data.columns import Columns, Ragged, count_rows
from ps.errors import describe
from ps.node.device import releasing_gpu
from ps.state.packing import pack
from ps.step.context import Context, Phase, using
from ps.step.forward import Forward, Outcome
from ps.step.meaning import Meaning
from ps.step.metrics import Scores
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import Inputs
from spark_jobs.launch.python import RecordBatches
from spark_jobs.launch.task import restoring_threads
from spark_jobs.scoring.broadcast import ModelBroadcast
from spark_jobs.scoring.description import TrainedModel
from spark_jobs.scoring.predictions import conform, predictions, row_outputs

ANSWER = "answer binary, kind string, text string"
_OUTPUT_BYTES = 16 << 20  # of the predictions that are made at once


@dataclass(frozen=True)
class Scorer:
    broadcast: ModelBroadcast
    inputs: Inputs  # those that the batches hold

    def predict(
        self, meaning: Meaning, raw: bool, schema: pa.Schema, width: int, batches: RecordBatches
    ) -> Iterator[pa.RecordBatch]:
        """Yields predictions, of about `width` bytes a row. A skipped row gets nulls."""
        with releasing_gpu(), restoring_threads(), self.broadcast.open() as (trained, forward):
            classes = label.classes if (label := trained.usage.inputs.get("label")) else None
            decoder = Decoder(self.inputs, trained.usage.skip_invalid)
            decoder.most_rows = max(1, _OUTPUT_BYTES // width)
            for _, valid, columns in decoder(batches):
                outcomes = self._run(trained, forward, columns)
                found = (row_outputs(each.output, each.rows, meaning) for each in outcomes)
                parts = [predictions(each, meaning, raw, classes) for each in found]
                made = pa.Table.from_batches([conform(part, schema) for part in parts], schema)
                if made.nbytes > 2 * _OUTPUT_BYTES:  # these rows gave more than the sample did
                    decoder.most_rows = max(1, len(made) * _OUTPUT_BYTES // made.nbytes)
                if not valid.all():
                    made = made.take(pa.array(valid.cumsum() - 1, mask=~valid))
                yield from made.combine_chunks().to_batches()

    def evaluate(self, batches: RecordBatches) -> bytes:
        with self.broadcast.open() as (trained, forward):
            assert trained.objective
            scores = Scores(trained.objective, trained.metrics, forward.model)
            with torch.no_grad(), using(Context(Phase.VALIDATION, logs=scores.logs)):
                for outcome in self._outcomes(trained, forward, batches):
                    scores.add(outcome)
            return scores.packed()

    def sample(self, batches: RecordBatches) -> bytes:
        """The packed output for the first valid rows. Empty if there are none."""
        with self.broadcast.open() as (trained, forward):
            outcomes, meaning = self._outcomes(trained, forward, batches), trained.usage.meaning
            return next((pack(row_outputs(o.output, o.rows, meaning)) for o in outcomes), b"")

    def _outcomes(
        self, trained: TrainedModel, forward: Forward, batches: RecordBatches
    ) -> Iterator[Outcome]:
        for decoded in Decoder(self.inputs, trained.usage.skip_invalid)(batches):
            yield from self._run(trained, forward, decoded.columns)

    @torch.no_grad()
    def _run(self, trained: TrainedModel, forward: Forward, columns: Columns) -> Iterator[Outcome]:
        """Runs the model on copies: Arrow's memory is read-only, and a model may write."""
        feed, size = trained.feed(self.inputs), trained.usage.forward_rows
        for start in range(0, count_rows(columns), size):
            rows = {key: column[start : start + size] for key, column in columns.items()}
            copies = {key: c if isinstance(c, Ragged) else np.array(c) for key, c in rows.items()}
            yield forward(feed(copies, training=False))


def answer(
    title: str, work: Callable[[RecordBatches], bytes], batches: RecordBatches
) -> Iterator[pa.RecordBatch]:
    """Runs `work`, and yields its result or its error as a row, which Spark does not wrap."""
    packed, kind, text = b"", "", ""
    with releasing_gpu(), restoring_threads():
        try:
            packed = work(batches)
        except Exception as error:
            kind, text = describe(error, title)
    yield pa.RecordBatch.from_pydict({"answer": [packed], "kind": [kind], "text": [text]})
