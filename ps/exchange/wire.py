"""Sends a GPU node's frames from a background thread, so that backward never waits for a copy."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ps.tensors.side_stream import SideStream


class Sender:
    """Frames leave in the order in which they were given. On the CPU, each leaves at once."""

    def __init__(self, side: SideStream, wake: Callable[[], None]) -> None:
        self._in_background = side.concurrent
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "psmesh-sender", side.take_device)
        self._unsent: deque[Future[None]] = deque()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def send(self, write: Callable[[], None], copied: "torch.cuda.Event | None") -> None:
        """Calls `write` once its payload has been `copied` to the host."""
        if not self._in_background:
            write()
            return
        self._unsent.append(sending := self._thread.submit(_when, copied, write))
        sending.add_done_callback(lambda _: self._wake())

    def is_idle(self) -> bool:
        """Raises the error of any send that has failed."""
        while self._unsent and self._unsent[0].done():
            self._unsent.popleft().result()
        return not self._unsent


def _when(copied: "torch.cuda.Event | None", write: Callable[[], None]) -> None:
    if copied is not None:
        copied.synchronize()
    write()
