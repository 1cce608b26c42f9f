"""The server of the `star` topology, which runs on the driver."""

import socket
import threading
from collections.abc import Callable

from ps.coordinator.world import Member
from ps.node.process import run_node
from ps.node.ticket import Seat, Ticket

_GRACE_SECONDS = 10.0  # a thread that hangs in the user's optimizer cannot be ended


class DriverServer:
    """An ordinary node without a worker, on a thread. It ends when its link is closed."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed
        self._threads: list[threading.Thread] = []

    def start(self, ticket: Ticket, member: Member) -> None:
        def run() -> None:
            try:
                seat = Seat(*member, socket.gethostname(), "driver")
                run_node(ticket, seat, rows=None, owns_process=False)
            except Exception as error:
                self._failed(error)

        self._threads.append(threading.Thread(target=run, name="psmesh-hub", daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)
