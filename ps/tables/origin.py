"""A table's initial values as a function of the row, so that every plan starts alike."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ps.tables.rows import Ids
from ps.tensors.hashing import mix


@dataclass(frozen=True)
class Origin:
    """Values are `centre + spread * x`, where x is standard normal, or uniform in (-1, 1)."""

    centre: float
    spread: float
    normal: bool
    seed: int
    padding: int | None = None  # this row is zero

    def rows(self, ids: Ids, width: int) -> Tensor:
        pairs = -(-width // 2)  # a hash has the bits for two values
        keys = mix(ids.astype(np.uint64) + np.uint64(self.seed))
        bits = mix(np.add.outer(keys, np.arange(pairs, dtype=np.uint64))).view(np.int32)[:, :width]
        values = torch.from_numpy(((bits >> 7) | 1).astype(np.float32)).mul_(2.0**-24)
        if self.normal:
            values.erfinv_().mul_(math.sqrt(2))
        values.mul_(self.spread).add_(self.centre)
        if self.padding is not None:
            values[torch.from_numpy(ids == self.padding)] = 0
        return values
