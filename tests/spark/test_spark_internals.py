import gzip
import os
import sys

from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

from spark_jobs import spark_internals as internals


def test_this_release_has_the_private_api_that_we_use(spark, tmp_path):
    context, file = spark.sparkContext, tmp_path / "text.gz"
    file.write_bytes(gzip.compress("déjà vu".encode("latin-1")))
    path = internals.hadoop_path_class(spark)(str(tmp_path), file.name)
    assert internals.file_system(spark, path).exists(path)
    assert internals.file_reader(spark)(str(file), 4) == "déjà".encode("latin-1")
    assert internals.hadoop_setting("fs.defaultFS") == "file:///"
    assert os.path.isdir(internals.temp_dir(context))

    with internals.task_python(context, sys.executable, {"MARK": "1"}):
        seen = context.parallelize([0], 1).map(lambda _: os.environ.get("MARK")).collect()
    assert seen == ["1"]
    assert "MARK" not in context.environment

    context.addJobTag("internals")
    try:
        rdd = internals.bytes_rdd(spark.range(3, numPartitions=3).selectExpr("binary(string(id))"))
        assert sorted(internals.join_partitions(rdd, [0, 2]).collect()) == [b"0", b"2"]
    finally:
        context.removeJobTag("internals")
    context._jsc.sc().listenerBus().waitUntilEmpty()
    (stage,) = internals.tagged_stages(context, "internals", slice(None))
    assert (stage.numTasks(), stage.numActiveTasks()) == (1, 0)
    assert len(internals.stage_hosts(context, stage)) == 1
    assert internals.registered_slots(context) == 4
    assert internals.executor_hosts(context) == {}
    internals.ping_executor(context, "driver")

    # Local mode has no executor to replace and no profiles. The tests on clusters use both.
    profile = ResourceProfileBuilder().require(TaskResourceRequests().cpus(1)).build
    assert profile._java_resource_profile is not None
    backend = context._jvm.java.lang.Class.forName(
        "org.apache.spark.scheduler.cluster.CoarseGrainedSchedulerBackend"
    )
    assert "removeExecutor" in {method.getName() for method in backend.getMethods()}
    assert not context._jsc.sc().killAndReplaceExecutor("none")
