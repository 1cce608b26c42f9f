"""Putting an optimizer's stored state back on the right devices.

Stored tensors have no device. On a GPU, those that an optimizer keeps on the host are marked.
"""

from typing import Any

import torch
from torch import Tensor

from ps.data.feed import map_tensors

_ON_HOST = "on the host"


def mark_host_tensors(state: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return state
    return map_tensors(lambda t: {_ON_HOST: t} if t.is_cpu else t, state)  # type: ignore[arg-type,return-value]


def place(state: Any, like: Tensor) -> Any:
    """A copy on the device of `like`. Fused kernels need its memory layout too, if shapes agree."""
    if isinstance(state, Tensor):
        if state.shape == like.shape:
            return torch.empty_like(like, dtype=state.dtype).copy_(state)
        return state.to(like.device, copy=True)
    if type(state) is dict:
        if _ON_HOST in state:
            return state[_ON_HOST].clone()
        return {key: place(item, like) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(place(item, like) for item in state)
    return state
