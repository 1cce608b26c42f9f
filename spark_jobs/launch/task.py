"""What runs inside a Spark task."""

import os
import socket
from collections.abc import Iterable, Iterator

import pyarrow as pa
import torch
from pyspark import TaskContext

from ps.node.node import run_node
from ps.node.ticket import Seat, Ticket
from ps.worker.spool import Chunk
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import VALIDATION

# Every launch of a rank runs the same closure, so it learns which it is from its job.
MEMBER = "psmesh.member"


def node_task(
    ticket: Ticket, decoder: Decoder | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """With no `decoder`, the node is a server alone."""
    context = TaskContext.get()
    assert context is not None
    rank, incarnation = map(int, (context.getLocalProperty(MEMBER) or "").split())
    seat = Seat(
        rank,
        incarnation,
        host=socket.gethostname(),
        executor=str(os.getppid()),  # each executor forks its Python workers from one daemon
        gpu=claim_resources(),
        scratch=os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None,
    )
    run_node(ticket, seat, _chunks(decoder, batches) if decoder else None)
    yield from ()


def claim_resources() -> str | None:
    """Use as many threads as the task has cores, and return the address of its GPU."""
    context = TaskContext.get()
    assert context is not None
    torch.set_num_threads(max(1, int(context.cpus())))
    gpu = context.resources().get("gpu")
    return gpu.addresses[0] if gpu and gpu.addresses else None


def _chunks(decoder: Decoder, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    for batch, valid, columns in decoder(batches):
        yield Chunk({}, skipped=int((~valid).sum()))
        held = batch[VALIDATION].to_numpy(zero_copy_only=False)[valid]
        for validation, chosen in ((False, ~held), (True, held)):
            if chosen.all():
                yield Chunk(columns, validation)
            elif chosen.any():
                yield Chunk({role: values[chosen] for role, values in columns.items()}, validation)
