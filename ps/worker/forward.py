"""Running the user's model on rows, the same way in training, validation and scoring."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ps.worker.spool import Columns


class Outcome(NamedTuple):
    output: Any
    label: Tensor
    weight: Tensor | None


def float_type(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


class Forward:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._float = float_type(model)

    def output(self, columns: Columns) -> Any:
        features = torch.from_numpy(columns["features"])
        features = features.to(self._device, self._float if features.is_floating_point() else None)
        if len(features) > 1:
            return self._model(features)
        with _spare_batch_norm(self._model):
            output = self._model(features)
        squeezed = isinstance(output, Tensor) and output.shape[:1] != (1,)
        return output.unsqueeze(0) if squeezed else output

    def __call__(self, columns: Columns) -> Outcome:
        label = torch.from_numpy(columns["label"]).to(self._device)
        weight = columns.get("weight")
        on_device = None if weight is None else torch.from_numpy(weight).to(self._device)
        return Outcome(self.output(columns), label, on_device)


@contextmanager
def _spare_batch_norm(model: nn.Module) -> Iterator[None]:
    """One value a channel has no variance, so such a layer uses its running statistics."""

    def choose(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.train(inputs[0].numel() > inputs[0].shape[1])

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                stack.callback(layer.train)
                stack.enter_context(layer.register_forward_pre_hook(choose))
        yield
