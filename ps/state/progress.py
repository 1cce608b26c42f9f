"""How far a run has come. With the nodes' parts, this is all that a resume needs."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ps.messages import Gauge, Trained

Record = dict[str, Any]


class Progress(Struct, frozen=True):
    history: tuple[Record, ...] = ()
    # Of the epoch under way:
    step: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    snapshot_bytes: int = 0
    gauges: dict[str, Gauge] = {}
    busy: dict[str, float] = {}  # seconds by phase: the mean of the workers
    busiest: float = 0.0  # seconds that the busiest worker of each leg was not waiting

    @property
    def epoch(self) -> int:
        return len(self.history) + 1

    @property
    def base(self) -> int:
        """The steps of all finished epochs."""
        return sum(record["steps"] for record in self.history)

    def after(self, stop: int, seconds: float, answers: Sequence[Trained]) -> "Progress":
        """With one more leg, which ended at step `stop`."""
        gauges, busy = dict(self.gauges), dict(self.busy)
        workers = sum(bool(answer.busy) for answer in answers)
        for answer in answers:
            for name, gauge in answer.gauges.items():
                gauges[name] = gauges.get(name, Gauge()) + gauge
            for phase, spent in answer.busy.items():
                busy[phase] = busy.get(phase, 0.0) + spent / workers
        return replace(
            self,
            step=stop,
            seconds=self.seconds + seconds,
            bytes_sent=self.bytes_sent + sum(answer.bytes_sent for answer in answers),
            gauges=gauges,
            busy=busy,
            busiest=self.busiest + max(sum(answer.busy.values()) for answer in answers),
        )

    def __str__(self) -> str:
        if self.step:
            return f"epoch {self.epoch}, step {self.step}"
        return f"the end of epoch {len(self.history)}" if self.history else "the start"
