"""A training job that both psmesh and DDP can run, as local processes with one thread each."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from ps import Mesh
from ps.coordinator.world import Pace
from ps.fit import fit
from ps.node.memory import keep_freed_memory
from ps.processes import ProcessLauncher
from ps.recipe import Recipe
from ps.state.run import open_run
from ps.worker.losses import Objective
from ps.worker.spool import Chunk


@dataclass(frozen=True)
class Workload:
    """The first epoch warms up, and the rest are timed by the wall clock."""

    model: Callable[[], nn.Module]
    steps: int  # an epoch
    epochs: int = 3
    workers: int = 2
    rows_each: int = 128
    width: int = 784

    def rows(self, rank: int) -> dict[str, np.ndarray]:
        random, count = np.random.default_rng(rank), self.steps * self.rows_each
        features = random.random((count, self.width), np.float32)
        return {"features": features, "label": features[:, :10].argmax(1)}

    def rate(self, seconds: float) -> float:
        return self.steps * (self.epochs - 1) / seconds


@dataclass
class Stopwatch:
    times: list[float] = field(default_factory=list)
    records: list[dict] = field(default_factory=list)

    def progress(self, step: int, total: int) -> None:
        pass

    def record(self, record: dict) -> None:
        self.times.append(time.perf_counter())
        self.records.append(record)


def run_psmesh(work: Workload, pace: Pace | None = None, **mesh: object) -> Stopwatch:
    recipe = Recipe(
        model=work.model(),
        objective=Objective("cross_entropy"),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=1e-3),
        batch_size=work.rows_each * work.workers,
        epochs=work.epochs + 1,  # so that the final checkpoint falls outside the timed span
        mesh=Mesh(workers=work.workers, **mesh),
    )
    launcher = ProcessLauncher(lambda rank, _: [Chunk(work.rows(rank))], work.workers)
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, open_run(folder, recipe.identity()) as run:
        fit(recipe, launcher, run, watch, validates=False, pace=pace or Pace())
    return watch


def psmesh_rate(work: Workload, pace: Pace | None = None, **mesh: object) -> float:
    """Steps a second, with shuffling, snapshots and checkpoints on as a user has them."""
    times = run_psmesh(work, pace, **mesh).times
    return work.rate(times[work.epochs - 1] - times[0])


def ddp_rate(work: Workload, bucket_mb: float | None = None) -> float:
    """DDP on gloo with fused Adam and bucket views. Its batches lie ready, and it saves nothing."""
    context = multiprocessing.get_context("forkserver")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_ddp_worker, args=(work, bucket_mb, rank, folder, results))
            for rank in range(work.workers)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a DDP worker failed")
    return work.rate(max(results.get() for _ in processes))


def _ddp_worker(work: Workload, bucket_mb: float | None, rank: int, folder: str, results) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()  # as our nodes do
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=work.workers)
    model = nn.parallel.DistributedDataParallel(
        work.model(), gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    columns = [torch.from_numpy(column) for column in work.rows(rank).values()]
    batches = list(zip(*(column.split(work.rows_each) for column in columns), strict=True))
    times = []
    for _ in range(work.epochs):
        for features, label in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), label).backward()
            optimizer.step()
        times.append(time.perf_counter())
    results.put(times[-1] - times[0])
    dist.barrier()
    os._exit(0)  # tearing gloo down now and then deadlocks
