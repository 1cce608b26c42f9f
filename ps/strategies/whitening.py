"""Evens out the directions of a round's change to a matrix.

Workers that train alone go back and forth along a few steep directions, which make up most of
their change. The many flat directions, where there is still far to go, are a small part of it.
Whitening moves the singular values of the change towards each other, as Muon does for a gradient,
and keeps its length. It works on blocks of rows, so that a matrix can still be divided among
servers, and a value costs a few hundred operations a round.
"""

import torch
from torch import Tensor

_BLOCK_ROWS, _BLOCK_VALUES = 64, 1 << 20  # the most of each
_ITERATIONS = 5  # each lifts a small singular value by half, and leaves the largest as it is


def block_rows(columns: int) -> int:
    return max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // max(1, columns)))


def whiten_(matrix: Tensor) -> None:
    rows = block_rows(matrix.shape[1])
    whole = len(matrix) // rows * rows
    for blocks in matrix[:whole].unflatten(0, (whole // rows, rows)), matrix[None, whole:]:
        if blocks.numel() and min(blocks.shape[1:]) > 1:
            wide = blocks.mT if blocks.shape[1] > blocks.shape[2] else blocks  # a smaller Gram
            wide.copy_(_whitened(wide.to(torch.promote_types(wide.dtype, torch.float32))))


def _whitened(blocks: Tensor) -> Tensor:
    """Newton-Schulz iterations, on the small Gram matrices alone."""
    length = _length(blocks)
    blocks = blocks / length  # or the squares of a small change could underflow
    gram = blocks @ blocks.mH
    gram /= _length(gram)
    lift = identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    for _ in range(_ITERATIONS):
        step = 1.5 * identity - 0.5 * gram
        lift, gram = step @ lift, step @ gram @ step
    lifted = (lift @ blocks).masked_fill_(blocks == 0, 0)  # what no worker has moved stays put
    return lifted.mul_(length / _length(lifted))


def _length(blocks: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True)
    return length.clamp_(min=1e-30)
