"""Every use of Spark's private API, so that a release which changes it breaks one file."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any


def hadoop_path_class(session: Any) -> Any:
    return session._jvm.org.apache.hadoop.fs.Path


def file_system(session: Any, path: Any) -> Any:
    """The Hadoop `FileSystem` that Spark's readers would use for a Hadoop `Path`."""
    return path.getFileSystem(_hadoop_conf(session))


def hadoop_setting(name: str) -> str | None:
    """A Hadoop setting of this process's Spark session. None if either is missing."""
    sql: Any = sys.modules.get("pyspark.sql")
    session = sql and sql.SparkSession._instantiatedSession
    return _hadoop_conf(session).get(name) if session and session._sc._jsc else None


def file_reader(session: Any) -> Callable[[str, int], bytes]:
    """Returns `read(file, size)`, which gives a file's first bytes, decompressed as by Spark."""
    conf, make_path = _hadoop_conf(session), hadoop_path_class(session)
    sources = session._jvm.org.apache.spark.sql.execution.datasources
    open_file = sources.CodecStreams.createInputStream

    def read(file: str, size: int) -> bytes:
        with closing(open_file(conf, make_path(file))) as stream:
            return bytes(stream.readNBytes(size))

    return read


def text_decoder(session: Any) -> Any:
    """Returns `decode(data, encoding)`, which knows Java's names for encodings."""
    return session._jvm.org.apache.commons.io.IOUtils.toString


def temp_dir(context: Any) -> str:
    """The driver's temporary folder, which is removed when the application ends."""
    return str(context._temp_dir)


@contextmanager
def task_python(context: Any, executable: str | None, variables: dict[str, str]) -> Iterator[None]:
    """Gives the UDFs made in this block more environment variables, and another Python if named."""
    before = context.pythonExec, context.environment
    context.pythonExec, context.environment = executable or before[0], before[1] | variables
    try:
        yield
    finally:
        context.pythonExec, context.environment = before


def java_rdd(frame: Any, profile: Any = None) -> Any:
    """A DataFrame's `JavaRDD`, whose tasks get the resources of `profile` if there is one."""
    rdd = frame._jdf.toJavaRDD()
    return rdd.withResources(profile._java_resource_profile) if profile else rdd


def run_partition(context: Any, rdd: Any, index: int) -> None:
    """Computes one partition of a `java_rdd`, as a Spark job of its own."""
    partitions = context._gateway.new_array(context._jvm.int, 1)
    partitions[0] = index
    rdd.collectPartitions(partitions)


def registered_slots(context: Any) -> int:
    """The task slots of the executors that are there now, busy or not."""
    jvm = context._jsc.sc()
    return int(jvm.maxNumConcurrentTasks(jvm.resourceProfileManager().defaultResourceProfile()))


def tagged_stages(context: Any, tag: str, part: slice) -> Iterator[Any]:
    """A `SparkStageInfo` for this part of each tagged job's stages. The last is the job's own."""
    tracker = context._jsc.sc().statusTracker()
    for number in tracker.getJobIdsForTag(tag):
        found = tracker.getJobInfo(number)
        for stage in sorted(found.get().stageIds())[part] if found.isDefined() else []:
            if (info := tracker.getStageInfo(stage)).isDefined():
                yield info.get()


def stage_hosts(context: Any, stage: Any) -> set[str]:
    """The hosts of a stage's first 100 task attempts, which is more than one task ever gets."""
    tasks = context._jsc.sc().statusStore().taskList(stage.stageId(), stage.currentAttemptId(), 100)
    return {task.host() for task in _listed(tasks)}


def executor_hosts(context: Any) -> dict[str, str]:
    """The host of each live executor, by its id."""
    found = _listed(context._jsc.sc().statusStore().executorList(True))
    return {e.id(): e.hostPort().rpartition(":")[0] for e in found if e.id() != "driver"}


def ping_executor(context: Any, name: str) -> None:
    """Waits for an executor's thread dump: the one thing that Spark asks of a single executor."""
    context._jsc.sc().getExecutorThreadDump(name)


def replace_executor(context: Any, name: str, why: str, lost_host: str | None) -> None:
    """Removes an executor as Spark's own timeout does, with any shuffle output on `lost_host`."""
    host = context._jvm.scala.Option.apply(lost_host)
    reason = context._jvm.org.apache.spark.scheduler.ExecutorProcessLost(why, host, False)
    context._jsc.sc().killAndReplaceExecutor(name)
    context._jsc.sc().schedulerBackend().removeExecutor(name, reason)


def _hadoop_conf(session: Any) -> Any:
    return session._jsparkSession.sessionState().newHadoopConf()


def _listed(sequence: Any) -> list[Any]:
    return [sequence.apply(i) for i in range(sequence.size())]
