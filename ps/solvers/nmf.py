"""Non-negative matrix factorisation by multiplicative updates.

A pass finds each row's amounts anew from the components. So workers keep nothing between passes,
and the loss is that of the model as it would score.
"""

import torch
from torch import Tensor

from ps.data.feed import Batch
from ps.solvers.models import Factors, multiply
from ps.solvers.solver import Memory, Solver

_ROUNDS = 20  # of updates for the components, which need no further pass


class Factorisation(Solver):
    def __init__(self, features: int, rank: int) -> None:
        self._sizes = [1, rank * rank, features * rank]
        self.size = sum(self._sizes)

    def statistics(self, model: Factors, batch: Batch, importance: Tensor) -> Tensor:
        rows = batch.inputs.reshape(batch.rows, -1)
        found = model(rows)
        weighted = found["logits"] * importance[:, None]
        sums = found["loss"] @ importance, found["logits"].T @ weighted, rows.T @ weighted
        return torch.cat([each.reshape(-1) for each in sums])

    def update(self, model: Factors, sums: Tensor, memory: Memory) -> None:
        rank = len(model.components)
        _, gram, overlaps = sums.split(self._sizes)
        made = multiply(model.components.T, overlaps.view(-1, rank), gram.view(-1, rank), _ROUNDS)
        lengths = made.norm(dim=0).clamp(min=1e-100)  # the amounts can make up for any scale
        model.components.copy_((made / lengths).T.clamp(min=1e-12))
