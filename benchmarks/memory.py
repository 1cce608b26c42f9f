"""The peak memory of this process and of those below it."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


class Peaks:
    """In MB. RssAnon leaves out mapped files, and VmRSS has them. JVMs do not count."""

    def __init__(self, kind: str) -> None:
        self._pattern = re.compile(rf"{kind}:\s+(\d+)")
        self._peaks: defaultdict[int, float] = defaultdict(float)
        self._own = psutil.Process()

    @property
    def own(self) -> float:
        return self._peaks[self._own.pid]

    @property
    def child(self) -> float:
        """The largest of any."""
        return max(peak for pid, peak in self._peaks.items() if pid != self._own.pid)

    def sample(self) -> None:
        for process in [self._own, *self._own.children(recursive=True)]:
            with suppress(OSError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if process.name() != "java" and (found := self._pattern.search(status)):
                    self._peaks[process.pid] = max(
                        self._peaks[process.pid], int(found[1]) * 1.024e-3
                    )


@contextmanager
def watching_memory(period: float = 0.1, kind: str = "RssAnon") -> Iterator[Peaks]:
    peaks, done = Peaks(kind), threading.Event()

    def watch() -> None:
        while not done.wait(period):
            peaks.sample()

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()
