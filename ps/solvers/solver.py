"""What every solver does. All of its arithmetic is in float64."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ps.passes.feed import Batch

Memory = dict[str, Any]  # what a rule keeps from one pass to the next


class Solver(ABC):
    size: int  # of its statistics

    @abstractmethod
    def statistics(self, model: Any, batch: Batch, weights: Tensor) -> Tensor:
        """Weighted sums over the batch's rows, as one flat tensor. The first is of the loss."""

    @abstractmethod
    def update(self, model: Any, means: Tensor, weight: float, memory: Memory) -> None:
        """Change the model's parameters, given all rows' statistics, divided by their `weight`."""

    def settings(self) -> dict[str, Any]:
        """Those that a resumed run must share, beyond the model's shape."""
        return {}


class Rule(torch.optim.Optimizer):
    """A solver's update as an optimizer, whose state is stored and restored like any other's."""

    def __init__(self, solver: Solver, model: nn.Module) -> None:
        super().__init__(model.parameters(), {"solver": type(solver).__name__, **solver.settings()})
        self._solver = solver
        self._model = model

    @torch.no_grad()
    def apply(self, means: Tensor, weight: float) -> None:
        memory = self.state[next(self._model.parameters())]
        self._solver.update(self._model, means, weight, memory)
