"""What every solver does. All of its arithmetic is in float64."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ps.data.feed import Batch

Memory = dict[str, Any]  # what `update` keeps from one pass to the next; empty at first


class Solver(ABC):
    size: int  # of its statistics

    @abstractmethod
    def statistics(self, model: Any, batch: Batch, importance: Tensor) -> Tensor:
        """Sums over the rows, each by its `importance`, end to end. The first is of the loss."""

    @abstractmethod
    def update(self, model: Any, sums: Tensor, memory: Memory) -> None:
        """Change the model's parameters, given the statistics of all rows."""

    def identity(self) -> dict[str, str]:
        """What a resumed run must have in common with the stored one."""
        return {"solver": type(self).__name__}


class Update(torch.optim.Optimizer):
    """A solver's rule as an optimizer, whose state is stored and restored like any other's."""

    def __init__(self, solver: Solver, model: nn.Module) -> None:
        super().__init__(model.parameters(), {})
        self._solver = solver
        self._model = model

    @torch.no_grad()
    def apply(self, sums: Tensor) -> None:
        memory = self.state[next(self._model.parameters())]
        self._solver.update(self._model, sums, memory)
