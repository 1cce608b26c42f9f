"""Watches what the cluster has for a fit that is running: free slots, and executors that leave."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ps.coordinator.world import Capacity
from spark_jobs import spark_internals
from spark_jobs.launch import slots
from spark_jobs.launch.jobs import SparkJob, end_all
from spark_jobs.launch.python import run_task

_LOOK_SECONDS = 1.0


class CapacityWatch:
    def __init__(self, context: Any, may_grow: bool) -> None:
        self._context = context
        self._may_grow = may_grow
        self._dynamic = slots.is_dynamic(context)
        self._decommissions = (
            context.getConf().get("spark.decommission.enabled", "").lower() == "true"
        )
        self._looked, self._found = -math.inf, Capacity()
        self._placeholder: SparkJob | None = None

    def look(self, wanted: int, nodes: Iterable[SparkJob]) -> Capacity:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            taken, waiting = slots.GATE.claims()
            self._ask_for(0 if waiting else wanted)
            leaving = sum(map(self._is_leaving, nodes)) if self._decommissions else 0
            spare = 0
            if wanted or leaving or (waiting and self._may_grow):
                spare = spark_internals.registered_slots(self._context) - waiting
                spare -= max(taken, self._running())
            self._looked, self._found = time.monotonic(), Capacity(spare, leaving)
        return self._found

    def count_unplaced(self, nodes: Iterable[SparkJob]) -> int:
        """A task may also wait for a few seconds beside a free slot, for one nearer to its rows."""
        if not (waiting := sum(job.waits_for_slot() for job in nodes)):
            return 0
        free = spark_internals.registered_slots(self._context) - self._running()
        return max(0, waiting - max(0, free))

    def reset(self) -> None:
        """Frees the slots that it holds, and forgets what it saw."""
        self._ask_for(0)
        self._looked, self._found = time.monotonic(), Capacity()

    def _running(self) -> int:
        tracker = self._context.statusTracker()
        stages = filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))
        held = self._placeholder.count_running() if self._placeholder else 0
        return int(sum(stage.numActiveTasks for stage in stages)) - held

    def _is_leaving(self, job: SparkJob) -> bool:
        stages = spark_internals.tagged_stages(self._context, job.tag, slice(-1, None))
        return any(spark_internals.is_decommissioned(self._context, stage) for stage in stages)

    def _ask_for(self, count: int) -> None:
        """Dynamic allocation starts executors only for tasks, so idle ones stand in."""

        def hold(job: SparkJob) -> None:
            with suppress(Exception):  # it ends by being cancelled
                run_task(self._context.parallelize([], count), _wait)

        if self._placeholder and not count:
            self._placeholder.cancel()
            end_all([self._placeholder])
            self._placeholder = None
        elif self._dynamic and count and not self._placeholder:
            self._placeholder = SparkJob(self._context, "slots for more workers", hold)
            self._placeholder.start()


def _wait(_: object) -> list[None]:
    while True:
        time.sleep(60)
