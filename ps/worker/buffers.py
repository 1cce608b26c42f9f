"""Buffers, such as BatchNorm's statistics. Each worker's drift apart until an epoch ends."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class Buffers:
    """Only buffers that differ from the model's first ones travel or are stored."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def changed(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in self._model.named_buffers()
            if name not in self._first or not torch.equal(buffer, self._first[name])
        }

    def load(self, changed: Mapping[str, Tensor], device: torch.device) -> None:
        load_buffers(self._model, {**self._first, **changed}, device)


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    present = dict(model.named_buffers())
    for name, value in buffers.items():
        if name in present and present[name].shape == value.shape:
            present[name].detach().copy_(value)
        else:  # the model makes or grows this one as it runs
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, value.to(device, copy=True))


def merge_buffers(workers: Sequence[tuple[Mapping[str, Tensor], int]]) -> dict[str, Tensor]:
    """Floats are averaged by each worker's rows. Counters and flags take the largest value."""
    merged: dict[str, Tensor] = {}
    seen: dict[str, int] = {}
    for buffers, rows in workers:
        for name, value in buffers.items() if rows else ():
            seen[name] = seen.get(name, 0) + rows
            old = merged.setdefault(name, value)
            if old.shape != value.shape or torch.equal(old, value):
                continue
            if value.is_floating_point():
                merged[name] = old.lerp(value, rows / seen[name])
            else:
                merged[name] = old.maximum(value)
    return merged
