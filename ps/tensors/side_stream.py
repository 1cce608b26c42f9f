"""A second CUDA stream, for work that runs beside the model's: copies, codecs and the optimizer.

The two streams are ordered by events, so the host waits for neither.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_NOTHING = nullcontext()


class SideStream:
    """This one stands for no stream: work is done where it is called, as on the CPU."""

    concurrent = False  # its work runs beside the model's

    def use(self) -> AbstractContextManager[object]:
        """The block's device work goes to this stream. Any thread may call it."""
        return _NOTHING

    def after_model(self, used: Iterable[Tensor] = ()) -> None:
        """From now on, this stream's work follows the model's so far, and may read `used`."""

    def before_model(self, used: Iterable[Tensor] = ()) -> None:
        """From now on, the model's work follows this stream's so far, and may read `used`."""

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host tensor, in memory from which the GPU can copy it with no wait."""
        return tensor

    def to_host(self, tensor: Tensor) -> tuple[Tensor, "torch.cuda.Event | None"]:
        """Starts a copy, which may be read once the event has come."""
        return tensor, None

    def take_device(self) -> None:
        """Makes its GPU the calling thread's. A new thread's calls would land on GPU 0."""


class CudaSideStream(SideStream):
    """Pinned memory comes from torch's cache, which reuses a block once its copies have ended."""

    concurrent = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)

    def use(self) -> AbstractContextManager[object]:
        self.take_device()
        return torch.cuda.stream(self._stream)

    def after_model(self, used: Iterable[Tensor] = ()) -> None:
        _follow(self._stream, torch.cuda.current_stream(self._device), used)

    def before_model(self, used: Iterable[Tensor] = ()) -> None:
        _follow(torch.cuda.current_stream(self._device), self._stream, used)

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def to_host(self, tensor: Tensor) -> tuple[Tensor, "torch.cuda.Event | None"]:
        if tensor.is_cpu:
            return tensor, None
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # whoever waits for it sleeps, and does not spin
        copied.record(self._stream)
        return copy, copied

    def take_device(self) -> None:
        torch.cuda.set_device(self._device)


def _follow(
    later: "torch.cuda.Stream", earlier: "torch.cuda.Stream", used: Iterable[Tensor]
) -> None:
    later.wait_event(earlier.record_event())
    for tensor in filter(torch.is_tensor, used):  # table rows are lists, on the host
        tensor.record_stream(later)  # or its memory could be reused while `later` reads it


def open_side_stream(device: torch.device) -> SideStream:
    return CudaSideStream(device) if device.type == "cuda" else SideStream()
