"""Spark jobs that run in the background."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pyspark import InheritableThread

from ps import ClusterError
from spark_jobs import failures

Work = Callable[["SparkJob"], None]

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

    def cancel(self) -> None:
        self.cancelled.set()
        if self.thread.is_alive():
            with suppress(Exception):  # no JVM, no job
                self._context.cancelJobsWithTag(self.tag)


def end_all(jobs: Sequence[SparkJob]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for job in jobs:
        job.thread.join(max(0, deadline - time.monotonic()))
    while alive := [job for job in jobs if job.thread.is_alive()]:
        for job in alive:  # again and again, as a job may be submitted just after its cancel
            job.cancel()
        alive[0].thread.join(0.2)
