"""The one place where a node's main thread waits."""

import threading
from collections.abc import Callable


class Superseded(BaseException):
    """The work in hand belongs to a generation that is over. Not an error, so no `Exception`."""


class Monitor:
    """The network's thread changes things `with monitor:`; the main thread waits for them.

    A wait needs no deadline of its own. The coordinator ends it when a node or a link falls
    silent, and so does the coordinator's own silence.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.newest = 0  # the latest generation that the coordinator has opened
        self.over = False

    def __enter__(self) -> None:
        self._changed.acquire()

    def __exit__(self, *_: object) -> None:
        self._changed.notify()
        self._changed.release()

    def wait(self, ready: Callable[[], object], generation: int | None = None) -> None:
        with self._changed:
            while not self.over and generation in (None, self.newest):
                if ready():
                    return
                self._changed.wait()
        raise Superseded
