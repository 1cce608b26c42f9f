"""How the workers spent their time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ps.state.journal import Node
from ps.state.progress import Record
from spark_jobs.report.records import total

PHASES = ("data", "compute", "codec", "waiting")


@dataclass(frozen=True)
class Bar:
    name: str
    host: str
    seconds: dict[str, float]  # by phase

    def share(self, phase: str) -> float:
        return self.seconds[phase] / (sum(self.seconds.values()) or 1)


def mean_bar(records: Sequence[Record]) -> Bar:
    return Bar("mean worker", "", {phase: total(records, f"{phase}_seconds") for phase in PHASES})


def worker_bars(records: Sequence[Record], nodes: Sequence[Node]) -> list[Bar]:
    """By rank. None for records that hold only the mean."""
    spent: dict[int, list[Record]] = defaultdict(list)
    for record in records:
        workers = record.get("worker_seconds")
        for rank, phases in enumerate(workers if isinstance(workers, list) else ()):
            spent[rank].append(phases if isinstance(phases, dict) else {})
    hosts = {rank: node.host for rank, node in enumerate(nodes) if node.role == "worker"}
    return [
        Bar(f"worker {rank}", hosts.get(rank, ""), {phase: total(each, phase) for phase in PHASES})
        for rank, each in spent.items()
    ]
