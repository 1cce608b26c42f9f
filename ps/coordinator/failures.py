"""Counts failures against `max_failures`."""

from ps.coordinator.world import Lost
from ps.errors import ClusterError

_MEMORY = (
    "times now. Unless hosts were taken away, the usual cause is a lack of memory: lower "
    "batch_size, set micro_batch_size, or raise spark.executor.memoryOverhead"
)


class Failures:
    """Counts failures since training last got further than ever before. Nodes that are lost
    together, as with their host, count once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0
        self._deaths = 0  # of the whole fit
        self._furthest = 0
        self._counted_up_to = 0  # the incarnations that ran when the last failure struck

    def trained_to(self, step: int) -> None:
        if step > self._furthest:
            self._furthest, self._count = step, 0

    def recovered(self, step: int) -> None:
        """Notes that a recovery is complete, with all nodes at `step`."""
        self._furthest = max(self._furthest, step)
        self._counted_up_to = 0

    def count(self, cause: str, lost: Lost | None, latest_incarnation: int) -> str:
        """Counts a failure, and raises past the limit. Returns a hint for the notice, if any."""
        if lost and lost.member.incarnation <= self._counted_up_to:
            return ""
        self._counted_up_to = latest_incarnation
        self._count += 1
        hint = ""
        if lost and lost.died:
            self._deaths += 1
            hint = f". A process has been killed {self._deaths} {_MEMORY}" * (self._deaths > 1)
        if self._count > self._limit:
            stuck = " with no progress between them" * (self._count > 1)
            raise ClusterError(
                f"{cause}. That is failure {self._count}{stuck}, and max_failures="
                f"{self._limit}{hint}"
            )
        return hint
