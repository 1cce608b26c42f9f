"""Memory in a full fine-tune of 100M parameters with AdamW, through a kill and a resume."""

import gc
import os
import tempfile

import psutil
import torch
from torch import nn

from benchmarks.fresh import in_fresh_session
from benchmarks.memory import watching_memory
from ps import Mesh
from spark_jobs import Trainer
from spark_jobs.job.plan import describe_plan
from tests.support.faults import Saboteur, kill


def build(layer: nn.Module) -> nn.Module:
    middle = (nn.Linear(2048, 2048) for _ in range(23))
    return nn.Sequential(nn.Linear(784, 2048), *middle, layer, nn.Linear(2048, 10))


def measure(rows) -> str:
    rows = rows.limit(64)
    Trainer(model=nn.Linear(784, 10), loss="cross_entropy", mesh=Mesh(workers=2)).fit(rows)
    idle = psutil.Process(os.getpid()).memory_info().rss / 1e6
    with tempfile.TemporaryDirectory() as folder, watching_memory(0.02, "VmRSS") as peaks:
        layer = Saboteur(folder, {3: kill})
        for epochs in (2, 3):
            trainer = None
            gc.collect()  # as in a new process, the last fit's models are gone
            trainer = Trainer(
                model=lambda: build(layer),
                loss="cross_entropy",
                optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-5),
                batch_size=32,
                epochs=epochs,
                mesh=Mesh(workers=2),
                run_dir=f"{folder}/run",
            )
            history = trainer.fit(rows).history
        if not layer.struck() or len(history) != 3:
            raise RuntimeError("the kill or the resume did not happen")
    weights = trainer._spec.layout.bytes / 1e6
    planned = describe_plan(trainer._spec, 1e9)["nodes"][0]["memory_bytes"] / 1e6
    return (
        f"weights {weights:.0f} MB; the driver's peak above idle is "
        f"{(peaks.own - idle) / weights:.2f}x that; a worker's peak {peaks.child:.0f} MB, "
        f"and `psmesh plan` says {planned:.0f}"
    )


if __name__ == "__main__":
    print(in_fresh_session(measure))
