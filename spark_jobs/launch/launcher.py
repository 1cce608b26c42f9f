"""Runs each node as a Spark job of one task.

A barrier stage restarts every task when one fails. One ordinary job of many tasks deadlocks when
an executor dies, as the stage's retry gives the free slot to a twin of a live task. A job for each
node has neither fault: the survivors run on, and only the lost node is submitted again.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyspark import InheritableThread
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ps import ClusterError, DataError, Mesh, MeshError
from ps.coordinator.world import Lost, Member
from ps.launcher import Report
from ps.node.ticket import Ticket
from spark_jobs.columns.decode import Decoder
from spark_jobs.launch import failures, slots
from spark_jobs.launch.python import map_batches
from spark_jobs.launch.task import MEMBER, node_task

_PREPARE = -1  # the job that deals out the rows, where a rank would stand
_PARTING_SECONDS = 2.0  # a task that ends by itself leaves its Python worker warm for the next fit


class _Job:
    """A thread whose Spark jobs carry a tag of their own, so that only they are cancelled."""

    def __init__(self, context: Any, title: str, work: Callable[["_Job"], None]) -> None:
        self.tag = f"psmesh-{secrets.token_hex(8)}"
        self.cancelled = threading.Event()
        self._context = context

        def run() -> None:
            with suppress(Exception):  # then the JVM is gone, and `work` is about to say so
                context.addJobTag(self.tag)
                context.setJobDescription(f"psmesh {title}")
            work(self)

        self.thread = InheritableThread(run, name=f"psmesh {title}", daemon=True)

    def cancel(self) -> None:
        self.cancelled.set()
        if self.thread.is_alive():
            with suppress(Exception):  # no JVM, no job
                self._context.cancelJobsWithTag(self.tag)


class SparkLauncher:
    def __init__(self, rows: DataFrame, decoder: Decoder, mesh: Mesh, batch_size: int) -> None:
        self._rows = rows
        self._decoder = decoder
        self._mesh = mesh
        self._batch_size = batch_size
        self._context: Any = rows.sparkSession.sparkContext
        self._lock = threading.RLock()
        self._current: dict[int, _Job] = {}  # by rank
        self._jobs: list[_Job] = []
        self._queued = False
        self._looked = (0.0, False)  # when `is_preparing` last asked Spark, and the answer

    def hosts(self) -> tuple[str, str]:
        """Executors already reach the driver at Spark's own address for it."""
        if slots.is_local(self._context):
            return "127.0.0.1", "127.0.0.1"
        conf = self._context.getConf()
        host = conf.get("spark.driver.host").strip("[]")
        return conf.get("spark.driver.bindAddress", host).strip("[]"), host

    def choose_workers(self, preferred: int | None) -> int:
        return slots.choose_workers(self._context, self._mesh, self._batch_size, preferred)

    def open(self, ticket: Ticket, report: Report) -> None:
        self._ticket = ticket
        self._report = report

    def launch(self, workers: int, servers: int, incarnation: int) -> None:
        with self._lock:
            self._cancel_all()
            self._start(_PREPARE, "rows", partial(self._prepare, workers, servers, incarnation))

    def replace(self, member: Member) -> None:
        self._start(member.rank, f"node {member.rank}", partial(self._run_node, member))

    def is_preparing(self) -> bool:
        if time.monotonic() - self._looked[0] > 0.5:
            with failures.plain_spark_errors():
                self._looked = time.monotonic(), self._queued or self._upstream_is_running()
        return self._looked[1]

    def close(self) -> None:
        with self._lock:
            if preparing := self._current.get(_PREPARE):
                preparing.cancel()
        deadline = time.monotonic() + _PARTING_SECONDS
        for job in self._jobs:
            job.thread.join(max(0, deadline - time.monotonic()))
        while alive := [job for job in self._jobs if job.thread.is_alive()]:
            for job in alive:  # again and again, as a job may be submitted just after its cancel
                job.cancel()
            alive[0].thread.join(0.2)
        slots.GATE.leave(self)

    def _start(self, rank: int, title: str, work: Callable[[_Job], None]) -> None:
        with self._lock:
            if old := self._current.get(rank):
                old.cancel()  # a frozen task would keep its slot
            job = self._current[rank] = _Job(self._context, title, work)
            self._jobs = [*(each for each in self._jobs if each.thread.is_alive()), job]
            try:
                job.thread.start()
            except Exception as error:
                self._jobs.remove(job)
                raise ClusterError(f"Spark has stopped: {failures.summary(error)}") from None

    def _cancel_all(self) -> None:
        while self._current:
            self._current.popitem()[1].cancel()

    def _prepare(self, workers: int, servers: int, incarnation: int, job: _Job) -> None:
        try:
            self._queued = True
            slots.GATE.enter(self, workers, servers, slots.Slots.of(self._context), job.cancelled)
            self._queued = False
            # By content, so that a row goes to the same worker however the source is split.
            dealt = self._rows.repartition(workers, F.xxhash64(*self._rows.columns))
            # One RDD serves every node's job, so the work before the shuffle is done once.
            rdd = self._tasks(dealt, self._decoder)
            if rdd.getNumPartitions() != workers:  # Spark has found that there is nothing to deal
                raise DataError("the training data has no rows")
            partitions = [(rdd, i) for i in range(workers)] + self._server_partitions(servers)
            with self._lock:
                if not job.cancelled.is_set():
                    self._partitions = partitions
                    for rank in range(len(partitions)):
                        self.replace(Member(rank, incarnation))
        except Exception as error:
            if not job.cancelled.is_set():
                self._report(error if isinstance(error, MeshError) else failures.translate(error))

    def _tasks(self, rows: DataFrame, decoder: Decoder | None) -> Any:
        task = partial(node_task, self._ticket, decoder)
        return map_batches(rows, task, "nothing boolean")._jdf.toJavaRDD()

    def _server_partitions(self, servers: int) -> list[tuple[Any, int]]:
        if not servers:
            return []
        rdd = self._tasks(self._rows.sparkSession.range(servers, numPartitions=servers), None)
        if profile := slots.profile_without_gpu(self._context):
            rdd = rdd.withResources(profile._java_resource_profile)
        return [(rdd, i) for i in range(servers)]

    def _run_node(self, member: Member, job: _Job) -> None:
        outcome: Lost | Exception = Lost(member, "its task ended")
        try:
            self._context.setLocalProperty(MEMBER, f"{member.rank} {member.incarnation}")
            partitions = self._context._gateway.new_array(self._context._jvm.int, 1)
            rdd, partitions[0] = self._partitions[member.rank]
            rdd.collectPartitions(partitions)
        except Exception as error:
            passing = failures.is_passing(error)
            outcome = (
                Lost(member, failures.summary(error)) if passing else failures.translate(error)
            )
        if not job.cancelled.is_set():
            self._report(outcome)

    def _upstream_is_running(self) -> bool:
        """Has a task been started in any stage of ours, other than a node's own?"""
        tracker = self._context._jsc.sc().statusTracker()
        for rank, job in list(self._current.items()):
            for number in tracker.getJobIdsForTag(job.tag):
                found = tracker.getJobInfo(number)
                stages = sorted(found.get().stageIds()) if found.isDefined() else []
                for stage in stages if rank == _PREPARE else stages[:-1]:
                    info = tracker.getStageInfo(stage)
                    if info.isDefined() and info.get().numActiveTasks():
                        return True
        return False
