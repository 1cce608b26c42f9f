"""`threshold`: the signs of an update's largest entries, and one size for them all (Strom, 2015).

A packet holds that size as a float32. Then comes an int32 for each entry, its index times two plus
its sign, or, if that would be no shorter, a bitmap of two bits a value: present, and negative.
"""

import math

import torch
from torch import Tensor

from ps.codecs.codec import Codec, kernels
from ps.tensors.convert import to_device

_SAMPLED = 48  # how many of a sample are to lie above the threshold
_STRIDES = (1, 11, 23, 47, 97, 193, 389)  # primes, so that a sample covers every column
_CLIP = 5  # a residual is held to this many times the size that is sent


class Threshold(Codec):
    """Sends the entries above a threshold, which is sampled anew each time and so is no state.

    A server passes on what all its workers sent, so its packets may be `workers` times as dense.
    """

    keeps_unsent = True

    def __init__(self, density: float, workers: int) -> None:
        self._densities = {False: density, True: min(1.0, density * workers)}

    def packet_bytes(self, count: int, difference: bool) -> int:
        return 4 + min(4 * math.ceil(count * self._densities[difference]), _bitmap_bytes(count))

    def encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        least = self._threshold(values, memory, difference)
        if self._is_fusable(memory):
            arrays = values.numpy(), memory.numpy()
            places = torch.from_numpy(kernels().find_large(*arrays, difference, least.numpy()[()]))
        else:
            wanted = values - memory if difference else memory.add_(values)
            places = (~(wanted.float().abs() < least)).nonzero().view(-1)
        kept = memory[places]
        large = (values[places] - kept if difference else kept).float()
        size = large.abs().nan_to_num(0).median() if len(large) else large.new_zeros(())
        size = size.where(large.isfinite().all(), math.nan)
        sent = size.where(~(negative := large < 0), -size).to(memory.dtype)
        limit = (_CLIP * size).to(memory.dtype)
        memory[places] = kept + sent if difference else (kept - sent).clamp(-limit, limit)
        return torch.cat([size.view(1).view(torch.uint8), _pack(places, negative, len(values))])

    def decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None:
        packet = to_device(packet, out.device)
        places, negative = _unpack(packet[4:], len(out))
        size = packet[:4].view(torch.float32) * gain
        if not add:
            out.zero_()
        out[places] += size.where(~negative, -size).to(out.dtype)

    def _threshold(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        density = self._densities[difference]
        stride = max(s for s in _STRIDES if s == 1 or len(values) / s * density >= _SAMPLED)
        sample = values[::stride].add(memory[::stride], alpha=-1 if difference else 1).float()
        sizes = sample.abs().nan_to_num(0, 0)
        least = sizes.topk(math.ceil(len(sizes) * density), sorted=False).values.min()
        return least.clamp(min=torch.finfo(torch.float32).tiny)  # zeros are never worth sending


def _bitmap_bytes(count: int) -> int:
    return math.ceil(count / 4)


def _pack(places: Tensor, negative: Tensor, count: int) -> Tensor:
    if 4 * len(places) < _bitmap_bytes(count):
        return (places * 2 + negative).int().view(torch.uint8)
    pairs = places.new_zeros(4 * _bitmap_bytes(count), dtype=torch.uint8)
    pairs[places] = 1 + 2 * negative.byte()
    return (pairs.view(-1, 4) << _shifts(pairs)).sum(1, dtype=torch.uint8)


def _unpack(body: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if len(body) < _bitmap_bytes(count):
        entries = body.view(torch.int32).long()
        return entries >> 1, (entries & 1).bool()
    pairs = (body[:, None] >> _shifts(body)).view(-1) & 3
    places = pairs.nonzero().view(-1)
    return places, pairs[places] > 1


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 8, 2, dtype=like.dtype, device=like.device)
