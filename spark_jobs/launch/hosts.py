"""The hosts of a Spark application, and what to do when one drops off the network.

Spark takes minutes to give up on an executor that has fallen silent. Until then it would put a
lost node's replacement there, or have it wait for shuffle output from there.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spark_jobs.launch.jobs import Job
from spark_jobs.launch.slots import has_executors, is_local

log = logging.getLogger("psmesh")

_ATTEMPTS = 100  # of one task: more than Spark makes
# Seconds. Were Spark to give up on the question first, it would look answered.
_MOST_PATIENCE = 15.0


def driver_hosts(context: Any) -> tuple[str, str]:
    """The address to bind, and Spark's own for the driver, at which executors already reach it."""
    if is_local(context):
        return "127.0.0.1", "127.0.0.1"
    conf = context.getConf()
    host = conf.get("spark.driver.host").strip("[]")
    return conf.get("spark.driver.bindAddress", host).strip("[]"), host


def drop_silent_executors(context: Any, jobs: Sequence[Job], heartbeat_timeout: float) -> None:
    """Of the executors on the hosts where `jobs` ran, remove those that do not answer Spark."""
    if not jobs or not has_executors(context):
        return
    patience = min(heartbeat_timeout / 2, _MOST_PATIENCE)
    spark = context._jsc.sc()
    store = spark.statusStore()
    hosts = {
        task.host()
        for job in jobs
        for stage in job.stages(slice(-1, None))
        for task in _listed(store.taskList(stage.stageId(), stage.currentAttemptId(), _ATTEMPTS))
    }
    executors = _executors(spark)
    silent = _silent(spark, [name for name, host in executors.items() if host in hosts], patience)
    for name in silent:
        why = f"executor {name} on {executors[name]} has not answered for {patience:g} s"
        log.warning("%s, so Spark is told to replace it", why)
        # With its host named, Spark also forgets what a shuffle service there had of its output.
        whole_host = all(n in silent for n, host in executors.items() if host == executors[name])
        host = context._jvm.scala.Option.apply(executors[name] if whole_host else None)
        reason = context._jvm.org.apache.spark.scheduler.ExecutorProcessLost(why, host, False)
        spark.killAndReplaceExecutor(name)  # these two are what Spark's own timeout does
        spark.schedulerBackend().removeExecutor(name, reason)
    deadline = time.monotonic() + patience
    while silent & _executors(spark).keys() and time.monotonic() < deadline:
        time.sleep(0.05)


def _executors(spark: Any) -> dict[str, str]:
    """The host of each."""
    return {
        each.id(): each.hostPort().rpartition(":")[0]
        for each in _listed(spark.statusStore().executorList(True))
        if each.id() != "driver"
    }


def _silent(spark: Any, executors: list[str], patience: float) -> set[str]:
    """A thread dump is the one question that Spark puts to a single executor on request."""

    def ask(name: str) -> None:
        with suppress(Exception):  # the JVM has stopped while this waited
            spark.getExecutorThreadDump(name)

    asking = {name: threading.Thread(target=ask, args=(name,), daemon=True) for name in executors}
    for thread in asking.values():
        thread.start()
    deadline = time.monotonic() + patience
    for thread in asking.values():
        thread.join(max(0, deadline - time.monotonic()))
    return {name for name, thread in asking.items() if thread.is_alive()}


def _listed(sequence: Any) -> list[Any]:
    return [sequence.apply(i) for i in range(sequence.size())]
