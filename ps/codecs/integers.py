"""`int8` and `int4`: whole multiples of a scale that 256 values share.

A packet holds the scales as bfloat16, then the levels; the last block is filled with zeros. In
`int4`, byte i of a block has value i in its low half and value i + 128 in its high half. A level
times a bfloat16 is exact in float32, so every device decodes the same bits.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ps.codecs.codec import Rounding, kernels

BLOCK = 256


class Integers(Rounding):
    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._levels = 2 ** (bits - 1) - 1

    def packet_bytes(self, count: int, difference: bool) -> int:
        return _blocks(count) * (2 + BLOCK * self._bits // 8)

    def _quantise(self, values: Tensor) -> Tensor:
        blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        top = torch.linalg.vector_norm(blocks, math.inf, 1, keepdim=True)
        # Rounded down, so that the largest floats stay finite; and never too small to divide by.
        scales = ((top * (1 / self._levels)).view(torch.int32) & ~0xFFFF).clamp_(min=1 << 23)
        scales = scales.where(top < math.inf, 0x7FC00000)
        levels = (blocks * scales.view(torch.float32).reciprocal()).nan_to_num_(0).round_()
        codes = levels.clamp_(-self._levels, self._levels).to(torch.int8)
        if self._bits == 4:
            low, high = codes.chunk(2, 1)
            codes = (low & 15).add_(high, alpha=16)
        parts = (scales >> 16).to(torch.int16), codes
        return torch.cat([part.reshape(-1).view(torch.uint8) for part in parts])

    def _expand(self, packet: Tensor, count: int) -> Tensor:
        scales, codes = _split(packet, count)
        levels = codes.view(len(scales), -1)
        if self._bits == 4:
            levels = torch.cat([levels << 4 >> 4, levels >> 4], 1)
        return (levels * scales.view(torch.bfloat16).float()[:, None]).view(-1)[:count]

    def _fused_encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        packet = torch.empty(self.packet_bytes(len(values), difference), dtype=torch.uint8)
        scales, codes = _split(packet, len(values))
        kernels().encode_integers(
            values.numpy(), memory.numpy(), difference, self._levels, scales.numpy(), codes.numpy()
        )
        return packet

    def _fused_decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None:
        scales, codes = _split(packet, len(out))
        kernels().decode_integers(
            scales.numpy(), codes.numpy(), self._levels, out.numpy(), np.float32(gain), add
        )


def _blocks(count: int) -> int:
    return math.ceil(count / BLOCK)


def _split(packet: Tensor, count: int) -> tuple[Tensor, Tensor]:
    edge = 2 * _blocks(count)
    return packet[:edge].view(torch.int16), packet[edge:].view(torch.int8)
