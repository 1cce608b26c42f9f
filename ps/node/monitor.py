"""The one place where a node's main thread waits, and the watchdog for when it hangs."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from ps.messages import Train, Validate
from ps.net.link import Link
from ps.net.network import Network
from ps.node.machine import Node, Superseded

_CHECK_SECONDS = 0.3  # a little over the time between two checks of a thread that waits


class Monitor:
    """A wait needs no deadline. The coordinator ends it when a node or a link falls silent, and so
    does the coordinator's own silence. A thread that waits checks its condition several times a
    second, which counts as progress; one that hangs does not."""

    def __init__(
        self, network: Network, control: Link, node: Node, step_timeout: float | None
    ) -> None:
        self._network = network
        self._control = control
        self._node = node
        self._limit = step_timeout
        self._thread = threading.get_ident()
        self._progress = time.monotonic()

    def wake(self) -> None:
        """For a thread that has changed what the main thread waits for."""
        self._network.ring()

    def note_progress(self) -> None:
        self._progress = time.monotonic()

    def wait(self, ready: Callable[[], object]) -> None:
        """Raises `Superseded` if the coordinator hangs up."""

        def check() -> object:
            self._progress = time.monotonic()
            if self._control.ended:
                raise Superseded
            return ready()

        self._network.serve_until(check)

    def wait_in_generation(self, ready: Callable[[], object]) -> None:
        """Raises `Superseded` also if a new generation begins."""
        self.wait(lambda: self._node.is_superseded or ready())
        if self._node.is_superseded:
            raise Superseded

    def find_hang(self) -> str | None:
        """Says, once, where the main thread is stuck. Another thread calls this."""
        limit, timed = self._limit, isinstance(self._node.order, Train | Validate)
        if not limit or not timed or time.monotonic() - self._progress <= limit + _CHECK_SECONDS:
            return None
        self._limit = None
        place = traceback.extract_stack(sys._current_frames()[self._thread], limit=1)[0]
        return (
            f"it made no progress for step_timeout={limit:g} s, and was in {place.name} "
            f"({place.filename}, line {place.lineno})"
        )
