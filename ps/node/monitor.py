"""The one place where a node's main thread waits."""

from collections.abc import Callable

from ps.net.network import Network


class Superseded(BaseException):
    """The work in hand belongs to a generation that is over. Not an error, so no `Exception`."""


class Monitor:
    """A wait needs no deadline of its own. The coordinator ends it when a node or a link falls
    silent, and so does the coordinator's own silence."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.newest = 0  # the latest generation that the coordinator has opened
        self.over = False

    def wake(self) -> None:
        """For a thread that has changed what the main thread waits for."""
        self._network.ring()

    def wait(self, ready: Callable[[], object], generation: int | None = None) -> None:
        def ready_or_raise() -> object:
            if self.over or generation not in (None, self.newest):
                raise Superseded
            return ready()

        self._network.serve_until(ready_or_raise)
