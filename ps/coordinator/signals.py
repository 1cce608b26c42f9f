"""Ctrl-C and SIGTERM during a fit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def diverted_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Take over both signals: PySpark's own handler would cancel every job of the application.

    Python gives signals to the main thread alone, so a fit on any other leaves them be.
    """
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {n: signal.signal(n, lambda number, _: handle(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
