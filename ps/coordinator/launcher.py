"""The interface between a fit and whatever starts its nodes."""

from collections.abc import Callable
from typing import Protocol

from ps.coordinator.world import Lost, Member
from ps.node.ticket import Ticket

Report = Callable[[Lost | Exception], None]  # an exception ends the fit


class Launcher(Protocol):
    """Runs `run_node` somewhere for each rank. No method but `close` may block for long."""

    def hosts(self) -> tuple[str, str]:
        """The address for the coordinator to bind, and the one by which nodes reach it."""

    def choose_workers(self, preferred: int | None) -> int:
        """How many workers to start. `preferred` is what the run that is being resumed had."""

    def open(self, ticket: Ticket, report: Report) -> None: ...

    def launch(self, workers: int, servers: int, incarnation: int) -> None:
        """End all nodes, spread the rows over `workers`, and start every node anew.

        Servers, which get no rows, take the ranks after the workers.
        """

    def replace(self, member: Member) -> None:
        """End whatever runs as this rank, and start it again on the same rows."""

    def is_preparing(self) -> bool:
        """Is it busy with the rows, or queued behind another fit? That time is not limited."""

    def close(self) -> None:
        """Return once no node is left."""
