"""How many tasks a Spark application can run at once, and which fit gets them."""

import re
import threading
import time
from dataclasses import dataclass

from pyspark import SparkContext
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests

from ps import Mesh, SettingsError
from spark_jobs.spark_internals import registered_slots

_ROWS_PER_WORKER = 32  # with a smaller share of a batch, a worker costs more than it gives


@dataclass(frozen=True)
class TaskSlots:
    count: int  # 0 if nothing is known yet
    exact: bool  # on a cluster, executors come and go
    without_gpu: int = 0  # further slots, which only a server can use

    def for_workers(self, servers: int) -> int:
        return self.count - max(0, servers - self.without_gpu)

    @classmethod
    def of(cls, context: SparkContext) -> "TaskSlots":
        conf = context.getConf()

        def number(key: str, default: float = 0) -> float:
            return float(conf.get(key) or default)

        present = registered_slots(context)
        simulated = re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*", str(context.master))
        if not has_executors(context):
            return cls(present, exact=True)
        cores = number("spark.executor.cores", int(simulated[2]) if simulated else 1)
        each = any_kind = int(cores // number("spark.task.cpus", 1))
        if gpu_share := number("spark.task.resource.gpu.amount"):
            gpus = int(number("spark.executor.resource.gpu.amount"))
            # A task's fraction never spans two GPUs.
            each = min(each, gpus * int(1 / gpu_share) if gpu_share < 1 else int(gpus / gpu_share))
        if simulated:
            started = int(simulated[1]) * int(int(simulated[2]) // cores)
            return cls(started * each, True, started * (any_kind - each))
        executors = number("spark.executor.instances") or number("spark.cores.max") // cores
        if is_dynamic(context):
            first = (number(f"spark.dynamicAllocation.{n}Executors") for n in ("min", "initial"))
            executors = number("spark.dynamicAllocation.maxExecutors", max(1, executors, *first))
        count = max(present, int(executors) * each)
        return cls(count, False, count // max(1, each) * (any_kind - each))


def is_dynamic(context: SparkContext) -> bool:
    """Do executors come only once there are tasks for them?"""
    enabled = context.getConf().get("spark.dynamicAllocation.enabled") or ""
    return has_executors(context) and enabled.lower() == "true"


def has_executors(context: SparkContext) -> bool:
    """False for `local[N]`, whose tasks are threads of the driver's JVM."""
    return not re.fullmatch(r"local(\[.*)?", str(context.master))


def is_local(context: SparkContext) -> bool:
    """Do all executors run on the driver's host?"""
    return str(context.master).startswith("local")


def profile_without_gpu(context: SparkContext) -> ResourceProfile | None:
    """A resource profile for servers, if tasks get GPUs by default. `local[N]` has none."""
    conf = context.getConf()
    if not has_executors(context) or not float(conf.get("spark.task.resource.gpu.amount") or 0):
        return None
    cpus = TaskResourceRequests().cpus(int(float(conf.get("spark.task.cpus") or 1)))
    return ResourceProfileBuilder().require(cpus).build


def profile_for_loading(context: SparkContext) -> ResourceProfile | None:
    """Tasks of one core and no GPU, if the default ones would leave cores idle.

    PySpark 3 and `local[N]` cannot, and dynamic allocation would start executors for them.
    """
    conf = context.getConf()
    cpus, gpus = (float(conf.get(f"spark.task.{k}") or 0) for k in ("cpus", "resource.gpu.amount"))
    able = (
        has_executors(context) and not is_dynamic(context) and not context.version.startswith("3.")
    )
    if not able or (cpus <= 1 and not gpus):
        return None
    return ResourceProfileBuilder().require(TaskResourceRequests().cpus(1)).build


def check_slots(context: SparkContext, mesh: Mesh) -> None:
    """Refuses a mesh that can never fit."""
    choose_workers(context, mesh, batch_size=1, resumed=1)


def choose_workers(context: SparkContext, mesh: Mesh, batch_size: int, resumed: int | None) -> int:
    slots = TaskSlots.of(context)
    deadline = time.monotonic() + mesh.start_timeout
    while not (slots.count or mesh.workers or resumed) and time.monotonic() < deadline:
        time.sleep(0.2)  # the first executor has yet to register
        slots = TaskSlots.of(context)
    servers = mesh.servers or 0
    room = slots.for_workers(servers)
    default = resumed or max(1, min(room, batch_size // _ROWS_PER_WORKER))
    wanted = mesh.workers or max(min(default, mesh.max_workers or default), mesh.min_workers or 1)
    if not slots.exact or wanted <= room:
        return wanted
    if room >= (mesh.min_workers or mesh.workers or 1):
        return room
    nodes = f"{wanted} workers" + (f" and {servers} servers" if servers else "")
    raise SettingsError(
        f"{nodes} need {wanted + servers} task slots at once, but {context.master} has "
        f"{room + servers}: lower workers{' or servers' * bool(servers)}, or give Spark more, as "
        f"with --master 'local[{wanted + servers}]'"
    )


class Gate:
    """Admits a fit's nodes as a group. Two fits that each held some slots would wait for ever."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken: dict[object, tuple[int, int]] = {}  # workers and servers
        self._waiting: dict[object, int] = {}  # the slots that each needs, as far as it knows

    def announce(self, fit: object, slots: int) -> None:
        """Says that a fit has begun, so that no other grows into the slots that it needs."""
        with self._changed:
            self._waiting[fit] = slots

    def enter(
        self, fit: object, workers: int, servers: int, slots: TaskSlots, give_up: threading.Event
    ) -> None:
        with self._changed:
            self._waiting[fit] = workers + servers
            while fit not in self._taken and self._taken and not give_up.is_set():
                all_workers = workers + sum(taken for taken, _ in self._taken.values())
                all_servers = servers + sum(taken for _, taken in self._taken.values())
                if all_workers <= slots.for_workers(all_servers):
                    break
                self._changed.wait(0.2)
            self._taken[fit] = workers, servers
            del self._waiting[fit]
            self._changed.notify_all()

    def is_taken(self) -> bool:
        return bool(self._taken)

    def claims(self) -> tuple[int, int]:
        """The slots of all fits that have been admitted, and of all that wait."""
        with self._changed:
            return sum(map(sum, self._taken.values())), sum(self._waiting.values())

    def leave(self, fit: object) -> None:
        with self._changed:
            self._taken.pop(fit, None)
            self._waiting.pop(fit, None)
            self._changed.notify_all()


GATE = Gate()  # a process has one SparkContext, and so one set of slots
