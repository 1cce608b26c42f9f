"""Keeping the allocator from handing pages back to the kernel between steps."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Autograd frees and allocates every gradient in each step. By default glibc returns that
    memory at once, and the next step faults it in again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
