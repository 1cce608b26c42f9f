"""A Spark application of which this process is a client. It has DataFrames, and nothing else."""

import pickle
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ps import Mesh
from ps.coordinator.launcher import Report
from ps.coordinator.world import Pace
from ps.messages import Payload
from ps.node.ticket import Ticket
from ps.state.storage import Folder
from spark_jobs.connect.tunnel import Tunnel
from spark_jobs.launch.cluster import (
    BlockFunction,
    Cluster,
    Tasks,
    briefly,
    check_connect_client,
    is_ours,
    literal_path,
    open_shared,
)
from spark_jobs.launch.python import RecordBatches, map_batches

_BEAT_SECONDS = 3.0  # each message through the tunnel costs the server a call into Python
_INLINE_BYTES = 16 << 20  # a plan has limited room, but a file can never be taken back
_PARALLELISM = ("spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism")

_tasks: dict[str, Tasks] = {}  # of each job of this process, by tag, as the server last said
_shared: set[tuple[str, str]] = set()  # sessions, and the files that each has been given


class ConnectCluster(Cluster):
    pace = Pace(leg=8.0)  # between two legs lies a round trip through the tunnel
    idle_settings = "spark.sql.execution.pyspark.udf"
    hosts_servers = False

    def __init__(self, session: Any) -> None:
        check_connect_client()
        self._settings: dict[str, str] = {}
        self.session = session
        super().__init__(session, session.session_id)
        self.counts_slots = not any(map(self.setting, _PARALLELISM))

    def setting(self, key: str) -> str:
        if key not in self._settings:
            self._settings[key] = self.session.conf.get(key, None) or ""
        return self._settings[key]

    def registered_slots(self) -> int:
        """A range is split by the cores that Spark has, though into two at least."""
        if local := re.fullmatch(r"local(\[\s*(\d+).*)?", self.master):
            cores = int(local[2] or 1)
        elif not self.counts_slots:
            return 0
        else:
            (plan,) = self.session.sql("EXPLAIN SELECT * FROM range(1)").first()
            cores = int(found[1]) if (found := re.search(r"splits=(\d+)", plan)) else 0
        return cores // self.number("spark.task.cpus", 1)

    def busy_slots(self) -> int:
        """Other clients' tasks cannot be seen."""
        return sum(map(sum, list(_tasks.values())))

    def job_thread(self, tag: str, title: str, work: Callable[[], None]) -> threading.Thread:
        inherited = {each for each in self.session.getTags() if not is_ours(each)}

        def note(stages: Any, inflight_tasks: int, done: bool, **_: object) -> None:
            if threading.current_thread() is thread and stages and not done:
                upstream = any(stage.num_tasks > 1 and not stage.done for stage in stages)
                _tasks[tag] = Tasks(0, inflight_tasks) if upstream else Tasks(inflight_tasks, 0)

        def run() -> None:
            for each in (*inherited, tag):
                self.session.addTag(each)
            self.session.registerProgressHandler(note)
            try:
                work()
            finally:
                self.session.removeProgressHandler(note)
                _tasks.pop(tag, None)

        thread = threading.Thread(target=run, name=title, daemon=True)
        return thread

    def cancel(self, tag: str) -> None:
        briefly(partial(self.session.interruptTag, tag))

    def tasks(self, tag: str) -> Tasks | None:
        return _tasks.get(tag)

    def is_leaving(self, tag: str) -> bool:
        """A client is not told."""
        return False

    def drop_silent_executors(self, tags: Sequence[str], heartbeat_timeout: float) -> None:
        """A client cannot, so that is left to `spark.network.timeout`."""

    def task_python(self) -> AbstractContextManager[object]:
        return nullcontext()

    def coordinator_hosts(self, network: str | None) -> tuple[str, str]:
        """The tunnel alone dials the coordinator. `network` is for its far end."""
        return "127.0.0.1", "127.0.0.1"

    @contextmanager
    def route(self, ticket: Ticket, mesh: Mesh, report: Report) -> Iterator[Ticket]:
        tunnel = Tunnel(self.session, self.driver_hosts(), ticket.coordinator, mesh, report)
        with closing(tunnel):
            yield replace(ticket, coordinator=tunnel.address, beat_seconds=_BEAT_SECONDS)

    def shuffle(self, blocks: DataFrame, keys: Sequence[int]) -> "_PersistedBlocks":
        return _PersistedBlocks(blocks, keys)

    def counter(self, zero: Any) -> Any:
        return _Uncounted(zero)

    def broadcast(self, data: bytes) -> "_Carried":
        if len(data) <= _INLINE_BYTES:
            return _Carried(data)
        return _Carried(self.share_file(f"psmesh-{sha256(data).hexdigest()}", [data]))

    def share_file(self, name: str, pieces: Iterable[Payload]) -> str:
        if (self.name, name) not in _shared:
            with TemporaryDirectory(prefix="psmesh-") as folder:
                Folder.at(folder).write(name, iter(pieces), durable=False)
                self.session.addArtifact(f"{folder}/{name}", file=True)
            _shared.add((self.name, name))
        return name

    def read_start(self, file: str, size: int) -> bytes:
        """Spark's text reader leaves a line's bytes as they are."""
        lines = self.session.read.text(literal_path(file), lineSep="\n")
        starts, count = lines.select(F.substring(F.col("value").cast("binary"), 1, size)), 64
        while True:
            found = [bytes(line) for (line,) in starts.take(count)]
            if len(data := b"\n".join(found)) >= size or len(found) < count:
                return data[:size]
            count = max(2 * count, int(1.2 * count * size / len(data)))


class _PersistedBlocks:
    """A client cannot keep a shuffle, so the executors keep its result on their disks. A task
    scans all of that, since no query can name the partitions that it wants."""

    def __init__(self, blocks: DataFrame, keys: Sequence[int]) -> None:
        self._keys = keys
        # Spark would give an equal plan the same rows, also once their source has changed.
        unique = blocks.withColumn("mark", F.lit(token_hex(8)))
        self._blocks = unique.repartition(len(keys), "key").persist(StorageLevel.DISK_ONLY)

    def run(self, partitions: Sequence[int], function: BlockFunction, profile: Any) -> list[Any]:
        # Spark skips a task that has no input.
        blocks = self._blocks.sparkSession.range(1, numPartitions=1).selectExpr("binary(NULL)")
        if wanted := [int(self._keys[number]) for number in partitions]:
            blocks = blocks.union(self._blocks.where(F.col("key").isin(wanted)).select("block"))
        work = partial(_on_blocks, function)
        results = map_batches(blocks.coalesce(1), work, "result binary", profile).collect()
        return [pickle.loads(result) for (result,) in results]

    def remove(self) -> None:
        briefly(self._blocks.unpersist)


def _on_blocks(function: BlockFunction, batches: RecordBatches) -> Iterator[pa.RecordBatch]:
    blocks = (each.as_py() for batch in batches for each in batch.column(0).drop_null())
    for result in function(blocks):
        yield pa.record_batch({"result": [pickle.dumps(result)]})


@dataclass(frozen=True)
class _Uncounted:
    """Accumulators do not reach a client."""

    value: Any

    def add(self, amount: Any) -> None: ...


@dataclass(frozen=True)
class _Carried:
    """Bytes that travel inside each task, or the name of a file that the session keeps."""

    data: bytes | str

    @property
    def value(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        with open_shared(self.data) as file:
            return file.read()

    def unpersist(self) -> None: ...

    def destroy(self) -> None: ...
