"""The interface of a codec. It has no state, and works on one shard's flat tensor at a time."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ps.tensors.convert import to_device


class Codec(ABC):
    """Compresses a tensor into a packet of bytes. No infinity or NaN ever decodes to a number.

    Each codec is written in torch, for any device and float type. For float32 on the CPU it has
    kernels too, which give the same bits.
    """

    keeps_unsent = False  # a worker's weights keep the part of its change that it has yet to send

    @abstractmethod
    def packet_bytes(self, count: int, difference: bool) -> int:
        """The size to expect for so many values."""

    @abstractmethod
    def encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        """Encode with error feedback, of which there are two kinds.

        For a push, `memory` is the residual: the packet stands for `values + memory`, and what it
        leaves out stays in `memory`. For a `difference`, `memory` is what the receivers hold: the
        packet stands for `values - memory`, and is added to `memory` just as they will add it.
        """

    @abstractmethod
    def decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None:
        """Write `gain` times the packet's values to `out`, or `add` them to it."""

    def _is_fusable(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.dtype == torch.float32


class Rounding(Codec):
    """A codec that sends every value, with fewer bits."""

    def encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor:
        if self._is_fusable(memory):
            return self._fused_encode(values, memory, difference)
        wanted = values - memory if difference else memory.add_(values)
        packet = self._quantise(wanted.float())
        self.decode(packet, memory, gain=1 if difference else -1, add=True)
        return packet

    def decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None:
        packet = to_device(packet, out.device)
        if self._is_fusable(out):
            self._fused_decode(packet, out, gain, add)
        elif not add:
            torch.mul(self._expand(packet, len(out)), gain, out=out)
        elif abs(gain) == 1:  # else one fused pass would round otherwise than the CPU's kernels
            out.add_(self._expand(packet, len(out)).to(out.dtype), alpha=gain)
        else:
            out.add_((self._expand(packet, len(out)) * gain).to(out.dtype))

    @abstractmethod
    def _quantise(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _expand(self, packet: Tensor, count: int) -> Tensor: ...

    @abstractmethod
    def _fused_encode(self, values: Tensor, memory: Tensor, difference: bool) -> Tensor: ...

    @abstractmethod
    def _fused_decode(self, packet: Tensor, out: Tensor, gain: float, add: bool) -> None: ...


def kernels() -> Any:
    return importlib.import_module("ps.codecs.kernels")
