"""`fp16` and `bf16`. A finite value that is too large goes as the largest, and the rest later."""

import numpy as np
import torch
from torch import Tensor

from ps.codecs.codec import Rounding, kernels


class Halves(Rounding):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._is_bf16 = dtype == torch.bfloat16

    def packet_bytes(self, count: int, difference: bool) -> int:
        return 2 * count

    def _quantise(self, values: Tensor) -> Tensor:
        most = torch.finfo(self._dtype).max
        held = values.where(values.isinf(), values.clamp(-most, most))
        return held.to(self._dtype).view(torch.uint8)

    def _expand(self, packet: Tensor, count: int) -> Tensor:
        return packet.view(self._dtype).float()

    def _fused_encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        out = torch.empty(len(values), dtype=torch.int16)
        kernels().encode_halves(
            values.numpy(), memory.numpy(), difference, self._is_bf16, out.numpy()
        )
        return out.view(torch.uint8)

    def _fused_decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None:
        halves = packet.view(torch.int16).numpy()
        kernels().decode_halves(halves, self._is_bf16, out.numpy(), np.float32(gain), add)
