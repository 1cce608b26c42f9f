"""Arrays that take memory only as far as they are written, and grow without being held twice."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ps.plan.model import Table
from ps.tensors.convert import dtype_of
from ps.tensors.mapped import PIECE_BYTES


def reserve(dtype: Any, *shape: int) -> NDArray[Any]:
    """Zeros, in huge pages where there are any, since rows are read at random."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def grown(old: NDArray[Any], length: int, used: int) -> NDArray[Any]:
    """Moves the first `used` entries of a reserved array to a longer one. `old` is left blank."""
    new = reserve(old.dtype, length, *old.shape[1:])
    source, target = (each[:used].reshape(-1).view(np.uint8) for each in (old, new))
    for start in range(0, len(source), PIECE_BYTES):
        target[start : start + PIECE_BYTES] = source[start : start + PIECE_BYTES]
        old.base.madvise(mmap.MADV_DONTNEED, start, PIECE_BYTES)  # type: ignore[union-attr]
    return new


def as_rows(memory: NDArray[np.uint8], table: Table) -> Tensor:
    """(rows, planes, width), from an array with the bytes of a row in each line."""
    values = torch.from_numpy(memory).view(dtype_of(table.dtype)) if len(memory) else None
    shape = len(memory), table.planes, table.width
    return torch.empty(shape, dtype=dtype_of(table.dtype)) if values is None else values.view(shape)
