"""How far a run has come. With the nodes' parts, this is all that a resume needs."""

from typing import Any

from msgspec import Struct

from ps.messages import Gauge

Record = dict[str, Any]


class Progress(Struct, frozen=True):
    history: tuple[Record, ...] = ()
    # Of the epoch under way:
    step: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    snapshot_bytes: int = 0
    gauges: dict[str, Gauge] = {}

    @property
    def epoch(self) -> int:
        return len(self.history) + 1

    @property
    def base(self) -> int:
        """The steps of all finished epochs."""
        return sum(record["steps"] for record in self.history)

    def __str__(self) -> str:
        if self.step:
            return f"epoch {self.epoch}, step {self.step}"
        return f"the end of epoch {len(self.history)}" if self.history else "the start"
