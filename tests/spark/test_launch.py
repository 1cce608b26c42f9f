"""Getting rows to workers and nodes onto slots, on real Spark."""

import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import psutil
import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

from ps import ClusterError, DataError, Mesh, SettingsError, TrainingError
from ps.coordinator.resizing import Resizer
from spark_jobs import Trainer
from tests.support.faults import Saboteur, eventually, fragile, is_gone
from tests.support.mesh import assert_close, assert_same_bits, classes, mlp, plain, sgd
from tests.support.spark import ROOT, confs, frame, run

pytestmark = pytest.mark.spark


def trainer(model=None, workers=2, **settings):
    settings = {"loss": "cross_entropy", "optimizer": sgd, "batch_size": 32, **settings}
    return Trainer(model=model or mlp(), mesh=Mesh(workers=workers), **settings)


def assert_idle(spark):
    tracker = spark.sparkContext.statusTracker()
    eventually(lambda: not tracker.getActiveJobsIds())


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_full_batch_matches_plain_pytorch(spark, workers):
    result = trainer(workers=workers, batch_size=200, epochs=3).fit(frame(spark, classes()))
    assert_close(result.model, plain(mlp(), classes(), optimizer=sgd, batch_size=200, epochs=3))


def test_the_bits_do_not_depend_on_how_the_source_is_split(spark):
    rows = frame(spark, classes())
    first = trainer(fragile(), epochs=2).fit(rows.coalesce(1))
    second = trainer(fragile(), epochs=2).fit(rows.repartition(3).sortWithinPartitions("label"))
    assert_same_bits(first.model, second.model)


def numbered(ids):
    return ids.select(
        F.array(F.col("id").cast("float")).alias("features"), F.col("id").alias("label")
    )


SOURCES = {
    "1000, 33 and 1": lambda s: (
        s.range(1000, numPartitions=1)
        .union(s.range(1000, 1033, numPartitions=1))
        .union(s.range(2000, 2001, numPartitions=1))
    ),
    "3 rows in 8 partitions": lambda s: s.range(3, numPartitions=8),
    "fewer rows than workers": lambda s: s.range(5, 6),
    "coalesce and sample": lambda s: s.range(500, numPartitions=7).sample(0.4).coalesce(2),
    "a join and rand": lambda s: s.range(300).join(s.range(100, 400), "id").where(F.rand() < 0.7),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_row_counts_once_an_epoch(spark, source):
    """The loss is each row's id, so its mean shows which rows were seen."""
    ids = SOURCES[source](spark)
    seen = trainer(nn.Linear(1, 1), 3, loss=lambda out, id: out[:, 0] * 0 + id, epochs=2)
    history = seen.fit(numbered(ids)).history
    expected = [row.id for row in ids.collect()]
    assert [record["rows"] for record in history] == [len(expected)] * 2
    assert [r["loss"] * r["rows"] for r in history] == pytest.approx([sum(expected)] * 2, abs=0.2)


def test_no_rows(spark):
    rows = frame(spark, classes())
    for empty in (rows.limit(0), rows.repartition(2).where(F.rand() > 2)):
        with pytest.raises(DataError, match="training data has no rows"):
            trainer().fit(empty)
    with pytest.raises(DataError, match="validation data has no rows"):
        trainer().fit(rows, validation=rows.limit(0))


def test_too_few_slots(spark):
    with pytest.raises(SettingsError, match=r"5 task slots.*local\[4\] has 4: lower workers"):
        trainer(workers=5).fit(frame(spark, classes()))


@pytest.mark.parametrize(
    ("mesh", "batch_size", "workers"),
    [(Mesh(), 256, 4), (Mesh(), 64, 2), (Mesh(workers=6, min_workers=2), 64, 4)],
)
def test_how_many_workers_start(spark, tmp_path, mesh, batch_size, workers):
    layer = Saboteur(tmp_path)
    Trainer(model=fragile(layer), loss="cross_entropy", batch_size=batch_size, mesh=mesh).fit(
        frame(spark, classes())
    )
    assert len(layer.trained()) == workers


@pytest.mark.slow
@pytest.mark.soak
def test_a_slot_that_never_comes_free(spark, tmp_path, caplog):
    """Nodes that run, and wait for the last one, must not pass for work on the rows."""

    def hold(number):
        (tmp_path / f"held-{number}").touch()
        return eventually((tmp_path / "go").exists, 200)

    rows, mesh = frame(spark, classes()), Mesh(workers=4, min_workers=3, start_timeout=8)
    trainer(workers=4).fit(rows)  # so that no Python worker has to start within the timeout
    with ThreadPoolExecutor() as pool:
        other = pool.submit(spark.sparkContext.parallelize([0], 1).map(hold).collect)
        eventually((tmp_path / "held-0").exists)
        try:
            Trainer(model=mlp(), loss="cross_entropy", mesh=mesh).fit(rows)
        finally:
            (tmp_path / "go").touch()
        assert other.result() == [True]
    assert "4 task slots are needed, but after start_timeout=8 s only 3" in caplog.text


@pytest.mark.parametrize("workers", [2, 3], ids=["slots for both", "slots for one"])
def test_two_fits_at_once(spark, workers):
    rows = frame(spark, classes())
    with ThreadPoolExecutor() as pool:
        trainers = [trainer(workers=workers, epochs=5) for _ in range(2)]
        first, second = pool.map(lambda each: each.fit(rows), trainers)
    assert_same_bits(first.model, second.model)


@pytest.mark.soak
def test_twenty_fits_leave_nothing_behind(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = frame(spark, classes(40))

    def holdings():
        """The most that a Python process has: ours, and then any of Spark's workers."""
        ours = psutil.Process()
        children = [(p, p.as_dict(["cmdline"])["cmdline"] or ()) for p in ours.children(True)]
        workers = [process for process, words in children if "pyspark.daemon" in words]
        busiest = max(p.num_fds() for p in workers), max(p.num_threads() for p in workers)
        return ours.num_fds(), threading.active_count(), *busiest

    trainer().fit(rows)
    before = holdings()
    for _ in range(19):
        trainer().fit(rows)
    eventually(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), 10)
    assert not list(tmp_path.iterdir())
    assert_idle(spark)


def test_the_users_traceback_ends_the_message(spark, tmp_path):
    def fail():
        raise KeyError("the user's own")

    layer = Saboteur(tmp_path, {3: fail})
    with pytest.raises(TrainingError) as caught:
        trainer(fragile(layer)).fit(frame(spark, classes()))
    assert str(caught.value).endswith("""KeyError: "the user's own\"""")
    assert "py4j" not in str(caught.value).lower()
    assert len(layer.struck()) == 1
    assert_idle(spark)


def test_a_source_that_fails(spark):
    rows = frame(spark, classes()).withColumn("label", F.raise_error(F.lit("bad row")).cast("long"))
    with pytest.raises(DataError, match="bad row") as caught:
        trainer().fit(rows)
    assert "\tat " not in str(caught.value)


def test_ctrl_c_spares_other_jobs_and_ends_a_stuck_worker(spark, tmp_path):
    def interrupt_twice_and_hang(driver=os.getpid()):  # noqa: B008
        for _ in range(2):
            os.kill(driver, signal.SIGINT)
            time.sleep(0.3)
        time.sleep(600)

    def other_job(flag=tmp_path / "go"):
        wait = lambda _: [eventually(flag.exists)]  # noqa: E731
        return spark.sparkContext.parallelize([0], 1).mapPartitions(wait).collect()

    layer = Saboteur(tmp_path, {3: interrupt_twice_and_hang})
    handler = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(other_job)
        with pytest.raises(KeyboardInterrupt, match="SIGINT"):
            trainer(fragile(layer)).fit(frame(spark, classes()))
        (tmp_path / "go").touch()
        assert other.result() == [True]
    assert signal.getsignal(signal.SIGINT) is handler
    (stuck,) = layer.struck()
    eventually(lambda: is_gone(stuck))
    assert_idle(spark)


def test_a_cancelled_job_ends_the_fit(spark, tmp_path):
    context = spark.sparkContext
    context.addJobTag("mine")
    try:
        with pytest.raises(ClusterError, match=r"Spark stopped the job.*cancelled"):
            trainer(
                epochs=10_000,
                run_dir=tmp_path,
                callbacks=[lambda _: context.cancelJobsWithTag("mine")],
            ).fit(frame(spark, classes()))
    finally:
        context.removeJobTag("mine")
    assert_idle(spark)


def test_a_model_function_is_seeded(spark):
    rows = frame(spark, classes())
    state = torch.get_rng_state()
    first, second = (trainer(lambda: nn.Linear(12, 3)).fit(rows).model for _ in range(2))
    assert_same_bits(first, second)
    assert torch.equal(state, torch.get_rng_state())


def test_servers_need_slots_too(spark):
    with pytest.raises(SettingsError, match="3 workers and 2 servers need 5 task slots"):
        Trainer(model=mlp(), loss="mse", mesh=Mesh(workers=3, servers=2)).fit(
            frame(spark, classes())
        )


TWO_CPUS_A_TASK = """
from pyspark.sql import SparkSession
from tests.spark.test_launch import *

def note_threads(layer, inputs):
    if os.getpid() != driver:  # which tries the model on a few rows
        open(f"threads-{os.getpid()}-{torch.get_num_threads()}", "w").close()

model, driver = mlp(), os.getpid()
model.register_forward_pre_hook(note_threads)
rows = frame(SparkSession.builder.getOrCreate(), classes())
Trainer(model=model, loss="cross_entropy").fit(rows)
"""


@pytest.mark.slow
@pytest.mark.soak
def test_two_cpus_a_task_halve_the_workers_and_double_their_threads(tmp_path):
    (tmp_path / "job.py").write_text(TWO_CPUS_A_TASK)
    options = ["--master", "local[4]", *confs("spark.task.cpus=2")]
    run("spark-submit", *options, "job.py", cwd=tmp_path, path=[ROOT])
    assert [path.name.split("-")[2] for path in tmp_path.glob("threads-*")] == ["2", "2"]


def test_a_fit_grows_into_free_slots_and_yields_them_to_another(spark, monkeypatch):
    monkeypatch.setattr(Resizer, "launched", lambda *_: None)  # as if a move cost nothing
    rows, others = frame(spark, classes()), []

    def watch(record, run):
        if record["workers"] == 4 and not others:
            others.append(pool.submit(trainer(workers=2).fit, rows))
        if others and others[0].done():
            run.stop()

    with ThreadPoolExecutor() as pool:
        job = {"epochs": 100_000, "callbacks": [watch], "mesh": Mesh(workers=2, max_workers=4)}
        history = Trainer(model=mlp(), loss="cross_entropy", **job).fit(rows).history
    assert [count for count, _ in groupby(r["workers"] for r in history)][:3] == [2, 4, 2]
    assert others[0].result().history[0]["workers"] == 2
    assert_idle(spark)
