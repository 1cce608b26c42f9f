"""Spark jobs that run in the background."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pyspark import InheritableThread

from ps import ClusterError, Mesh
from ps.coordinator.signals import diverted_signals
from ps.errors import Interrupted
from spark_jobs import failures, spark_internals
from spark_jobs.launch.slots import GATE

Work = Callable[["SparkJob"], None]

_TICK_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # a task that ends by itself leaves its Python worker warm for the next fit


class SparkJob:
    """A thread whose Spark jobs carry a tag of their own, so that only they are cancelled."""

    def __init__(self, context: Any, title: str, work: Work) -> None:
        self.cancelled = threading.Event()
        self.tag = f"psmesh-{secrets.token_hex(8)}"
        self._context = context

        def run() -> None:
            with suppress(Exception):  # then the JVM is gone, and `work` is about to say so
                context.addJobTag(self.tag)
                context.setJobDescription(f"psmesh {title}")
            work(self)

        self.thread = InheritableThread(run, name=f"psmesh {title}", daemon=True)

    def start(self) -> None:
        try:
            self.thread.start()
        except Exception as error:
            raise ClusterError(f"Spark has stopped: {failures.summary(error)}") from None

    def count_running(self) -> int:
        stages = spark_internals.tagged_stages(self._context, self.tag, slice(None))
        return sum(stage.numActiveTasks() for stage in stages)

    def waits_for_slot(self) -> bool:
        stages = list(spark_internals.tagged_stages(self._context, self.tag, slice(None)))
        return bool(stages) and not any(stage.numActiveTasks() for stage in stages)

    def cancel(self) -> None:
        self.cancelled.set()
        if self.thread.is_alive():
            with suppress(Exception):  # no JVM, no job
                self._context.cancelJobsWithTag(self.tag)


def run_in_foreground(
    context: Any, title: str, work: Work, tick: Callable[[], None], mesh: Mesh
) -> None:
    """Runs `work`, and calls `tick` meanwhile. A signal cancels this job, and spares others."""
    errors: list[Exception] = []

    def run(job: SparkJob) -> None:
        try:
            work(job)
        except Exception as error:
            errors.append(error)

    job, idle_since = SparkJob(context, title, run), time.monotonic()
    with diverted_signals(lambda number: errors.append(Interrupted(number)), job.cancelled.set):
        job.start()
        try:
            while not errors and job.thread.is_alive():
                job.thread.join(_TICK_SECONDS)
                tick()
                if job.thread.is_alive() and (GATE.is_taken() or not job.waits_for_slot()):
                    idle_since = time.monotonic()
                if time.monotonic() - idle_since > mesh.start_timeout + _TICK_SECONDS:
                    raise ClusterError(
                        f"after start_timeout={mesh.start_timeout:g} s, Spark has no task slot: "
                        "give it executors, or raise start_timeout"
                    )
        finally:
            job.cancel()
            end_all([job])
    if errors:
        raise errors[0]


def end_all(jobs: Sequence[SparkJob]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for job in jobs:
        job.thread.join(max(0, deadline - time.monotonic()))
    while alive := [job for job in jobs if job.thread.is_alive()]:
        for job in alive:  # again and again, as a job may be submitted just after its cancel
            job.cancel()
        alive[0].thread.join(0.2)
