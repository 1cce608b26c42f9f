"""Calling torch's optimizers without the wrappers that prepare them for `torch.compile`.

Those import the compiler on first use, which takes about as long as importing torch, on the driver
and on every executor. They also add to each step. Nothing here is ever compiled.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

_BUILDING = threading.RLock()


@contextmanager
def building() -> Iterator[None]:
    with _BUILDING:
        wrapped = Optimizer.add_param_group
        Optimizer.add_param_group = inspect.unwrap(wrapped)  # type: ignore[method-assign]
        try:
            yield
        finally:
            Optimizer.add_param_group = wrapped  # type: ignore[method-assign]


def skip_capture_check(optimizer: Optimizer) -> None:
    """In each step torch asks if a CUDA graph is being captured, which starts CUDA on any host
    that has a GPU, also for parameters on the CPU. No step here is captured."""
    vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def step(optimizer: Optimizer) -> None:
    """Only for torch's own classes, and only if they have no hooks."""
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)
