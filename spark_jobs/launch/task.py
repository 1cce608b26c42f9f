"""What runs inside a Spark task."""

import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import torch
from pyspark import TaskContext

from ps.data.spool import Chunk
from ps.node.device import gpu_in_turn, releasing_gpu
from ps.node.process import run_node
from ps.node.ticket import Seat, Ticket
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import VALIDATION
from spark_jobs.launch.python import OWNS_HOST

# Every launch of a rank runs the same closure, so it learns which it is from its job.
MEMBER = "psmesh.member"


def node_task(
    ticket: Ticket, decoder: Decoder | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Runs one node in this task. With no `decoder`, it is a server without a worker."""
    context = TaskContext.get()
    assert context is not None
    rank, incarnation = map(int, (context.getLocalProperty(MEMBER) or "").split())
    seat = take_seat(rank, incarnation)
    if decoder is None:  # as on a cluster, where a server asks for none
        seat = replace(seat, gpu=None)
    with releasing_gpu():
        run_node(ticket, seat, _chunks(decoder, batches) if decoder else None)
    yield from ()


def take_seat(rank: int, incarnation: int) -> Seat:
    return Seat(
        rank,
        incarnation,
        host=socket.gethostname(),
        executor=str(os.getppid()),  # each executor forks its Python workers from one daemon
        gpu=claim_resources(turn=rank),
        scratch=_emptiest_disk(),
    )


def _emptiest_disk() -> str | None:
    """Of the executor's local directories, that with the most free space."""
    folders = filter(os.path.isdir, os.environ.get("SPARK_LOCAL_DIRS", "").split(","))
    return max(folders, key=lambda folder: shutil.disk_usage(folder).free, default=None)


def claim_resources(turn: int) -> str | None:
    """Use as many threads as the task has cores, and return the address of its GPU.

    In local mode, where Spark assigns none, tasks take the visible GPUs in turn.
    """
    context = TaskContext.get()
    assert context is not None
    torch.set_num_threads(max(1, int(context.cpus())))
    gpu = context.resources().get("gpu")
    if gpu and gpu.addresses:
        return gpu.addresses[0]
    if OWNS_HOST not in os.environ:
        return None
    return gpu_in_turn(turn)


def _chunks(decoder: Decoder, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    for batch, valid, columns in decoder(batches):
        yield Chunk({}, skipped=int((~valid).sum()))
        held = batch[VALIDATION].to_numpy(zero_copy_only=False)[valid]
        for validation, chosen in ((False, ~held), (True, held)):
            if chosen.all():
                yield Chunk(columns, validation)
            elif chosen.any():
                yield Chunk({role: values[chosen] for role, values in columns.items()}, validation)
