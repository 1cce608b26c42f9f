"""What would help when workers mostly wait: another setting, or a look at one of them."""

from collections.abc import Sequence
from statistics import median

from ps.mesh import Mesh, strategy_of
from ps.state.progress import Record

_SMALL_BYTES = 100_000  # below this for each worker, an exchange costs its round trips


class Stragglers:
    """Finds a worker that holds up the others, from each one's busy seconds over several legs."""

    def __init__(self) -> None:
        self._named: set[int] = set()
        self._window = 2.0  # seconds; it grows, so that a long fit does not report every hiccup
        self._seconds = 0.0
        self._busy: list[float] = []

    def add(self, seconds: float, busy: Sequence[float]) -> tuple[int, str] | None:
        """Counts one leg. Returns a rank and how slow it is, once for each rank."""
        if len(busy) != len(self._busy):
            self._seconds, self._busy = 0.0, [0.0] * len(busy)
        self._seconds += seconds
        self._busy = [sum(pair) for pair in zip(self._busy, busy, strict=True)]
        if self._seconds < self._window or len(busy) < 2:
            return None
        totals, self._busy = self._busy, []
        self._window = min(2 * self._window, 60)
        rank = totals.index(slowest := max(totals))
        usual = median(totals[:rank] + totals[rank + 1 :])
        if rank in self._named or slowest < 2 * usual or slowest - usual < 0.4 * self._seconds:
            return None
        self._named.add(rank)
        return rank, (
            f"is slow, and the others wait for it: of the last {self._seconds:.1f} s it was busy "
            f"for {slowest:.1f}, and they for {usual:.1f}. Look for other load on that host, a "
            "weaker device, or rows that cost more"
        )


def advise(mesh: Mesh, workers: int, record: Record, busiest: float) -> str | None:
    """`busiest` is the time for which the slowest worker was at work."""
    share = record["waiting_seconds"] / max(record["seconds"], 1e-9)
    if share <= 0.5 or record["seconds"] < 2:
        return None
    strategy = strategy_of(mesh)
    period = min(strategy.sync_every, record["steps"])
    size = record["bytes_sent"] / workers / record["steps"] * period
    cause = "the network"
    if busiest > 0.75 * record["seconds"]:
        cause, remedy = "the slowest of them", "look for a slow or overloaded executor"
    elif size > _SMALL_BYTES and mesh.codec not in ("int4", "threshold"):
        remedy = "codec='int4' sends an eighth of the bytes of fp32"
    elif mesh.topology == "star":
        cause, remedy = "the driver", "topology='sharded' spreads its load over all links"
    else:
        otherwise = "fewer workers or a larger batch_size give each more to do"
        remedy = strategy.advice(record["steps"], mesh.codec) or otherwise
    return f"workers spent {share:.0%} of epoch {record['epoch']} waiting for {cause}: {remedy}"
