"""A node's memory: keeping it between steps, and what to say when it runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ps.errors import TrainingError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Autograd frees and allocates every gradient in each step. By default glibc returns that
    memory at once, and the next step faults it in again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def explain_shortage(micro_batch_size: int | None) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        on_cpu = "can't allocate memory" in str(error)
        if not on_cpu and not isinstance(error, torch.OutOfMemoryError):
            raise
        size = micro_batch_size
        fix = f"lower micro_batch_size from {size}" if size else "set micro_batch_size"
        raise TrainingError(
            f"{str(error).strip().splitlines()[0]}\nOut of memory: {fix}, which limits the rows "
            "of one forward pass and leaves each step's batch as it is"
        ) from None
