"""Tells a node that hangs from those that wait for it, for `step_timeout`."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from ps.net.network import Network
from ps.node.monitor import Monitor

_CHECK_SECONDS = 0.3  # a little over the time between two checks of a thread that waits
_REPORT_SECONDS = 0.5  # for the reason to reach the coordinator before the news of the death


class Watchdog(Monitor):
    """A monitor that also times the main thread. A thread that waits for other nodes checks its
    condition several times a second, which counts as progress; one that hangs does not."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._thread = threading.get_ident()
        self._limit: float | None = None
        self._progress = time.monotonic()

    def note_progress(self) -> None:
        self._progress = time.monotonic()

    def wait(self, ready: Callable[[], object], generation: int | None = None) -> None:
        def noting() -> object:
            self.note_progress()
            return ready()

        super().wait(noting if self._limit else ready, generation)

    @contextmanager
    def limit(self, seconds: float | None) -> Iterator[None]:
        self.note_progress()
        self._limit = seconds
        try:
            yield
        finally:
            self._limit = None

    def find_hang(self) -> str | None:
        """Says, once, where the main thread is stuck. Another thread calls this."""
        limit = self._limit
        if not limit or time.monotonic() - self._progress <= limit + _CHECK_SECONDS:
            return None
        self._limit = None
        place = traceback.extract_stack(sys._current_frames()[self._thread], limit=1)[0]
        return (
            f"it made no progress for step_timeout={limit:g} s, and was in {place.name} "
            f"({place.filename}, line {place.lineno})"
        )


def end_process() -> None:
    """Kills this process, since nothing else can end a thread that hangs."""
    time.sleep(_REPORT_SECONDS)
    kill_with_children(os.getpid())


def kill_with_children(pid: int) -> None:
    """A child that hangs in `collate` would never notice that its parent has gone."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
