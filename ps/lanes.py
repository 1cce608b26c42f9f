"""Device work that runs beside the model's: copies to and from a GPU, codecs and the optimizer."""

import torch
from torch import Tensor


class Lane:
    """Any thread may enter it, one at a time. On the CPU there is nothing to arrange."""

    concurrent = False  # the model's work is still under way when its calls return

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def mark(self, used: object) -> "torch.cuda.Event | None":
        """On the model's thread: the point from which this lane may read what is `used`."""
        return None

    def to_model(self, tensor: Tensor) -> Tensor:
        """Inside the lane: the tensor on the device, for the model once the lane has been left."""
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor


class CudaLane(Lane):
    """A stream of its own. Leaving the lane waits for that stream, but never for the model's."""

    concurrent = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._models = torch.cuda.default_stream(device)
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._stream.wait_stream(self._models)

    def __enter__(self) -> None:
        torch.cuda.set_device(self._device)  # a new thread starts on GPU 0
        self._outer = torch.cuda.current_stream()
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        torch.cuda.set_stream(self._outer)
        self._stream.synchronize()

    def mark(self, used: object) -> torch.cuda.Event:
        if isinstance(used, Tensor) and used.is_cuda:
            used.record_stream(self._stream)  # or its memory could be reused while we read it
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event

    def to_model(self, tensor: Tensor) -> Tensor:
        if tensor.is_nested or tensor.layout != torch.strided:  # the model's thread moves these
            return tensor
        if tensor.is_cpu:
            tensor = _pinned(tensor).to(self._device, non_blocking=True)
        tensor.record_stream(self._models)
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else _pinned(tensor)


def _pinned(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def open_lane(device: torch.device) -> Lane:
    return CudaLane(device) if device.type == "cuda" else Lane()
