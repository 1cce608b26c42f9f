"""Evens out the directions of a round's change to a matrix.

Workers that train alone go back and forth along a few steep directions, which make up most of
their change. The many flat directions, where there is still far to go, are a small part of it.
Whitening moves the singular values of the change towards each other, as Muon does for a gradient,
and keeps its length. It works on blocks of rows, so that a matrix can still be divided among
servers, and a value costs a few hundred operations a round.
"""

import torch
from torch import Tensor

BLOCK_ROWS = 64
_ITERATIONS = 5  # each lifts a small singular value by half, and leaves the largest as it is


def whiten_(matrix: Tensor) -> None:
    whole = len(matrix) // BLOCK_ROWS * BLOCK_ROWS
    for blocks in matrix[:whole].unflatten(0, (-1, BLOCK_ROWS)), matrix[None, whole:]:
        if blocks.numel() and min(blocks.shape[1:]) > 1:
            blocks.copy_(_whitened(blocks.to(torch.promote_types(blocks.dtype, torch.float32))))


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
    lifted = lift @ blocks
    return lifted.mul_(length / _length(lifted))


def _length(blocks: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True)
    return length.clamp_(min=1e-30)
