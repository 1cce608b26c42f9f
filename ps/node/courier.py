"""Taking pushes off the hands of a backward pass that runs on a GPU."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ps.lanes import Lane


class Courier:
    """On the CPU, work is done at once. Else a thread waits until the GPU has got that far."""

    def __init__(self, lane: Lane, wake: Callable[[], None]) -> None:
        self._lane = lane
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "psmesh-courier")
        self._errands: deque[Future[None]] = deque()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def send(self, work: Callable[[], None], used: object) -> None:
        if (computed := self._lane.mark(used)) is None:
            work()
            return

        def errand() -> None:
            computed.synchronize()
            work()

        self._errands.append(self._thread.submit(errand))
        self._errands[-1].add_done_callback(lambda _: self._wake())

    def is_idle(self) -> bool:
        """Raises what any finished work did."""
        while self._errands and self._errands[0].done():
            self._errands.popleft().result()
        return not self._errands
