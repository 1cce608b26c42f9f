"""What every solver does. All of its arithmetic is in float64."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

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
