"""A click model after DLRM (Naumov and others, 2019)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .mlp import MLP


class DLRM(nn.Module):
    """Gives a click's logit from `dense` numbers, and `ids`, one for each categorical field.

    `fields` gives each one's count of values. They share one table, so a step fetches rows once.
    `table` makes it: pass `ps.Embedding` for one that no process should hold.
    """

    counts: Tensor
    pairs: Tensor

    def __init__(
        self,
        dense: int,
        fields: Sequence[int],
        width: int = 32,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (128, 64),
        table: Callable[..., nn.Embedding] = nn.Embedding,
    ) -> None:
        super().__init__()
        self.table = table(sum(fields), width, sparse=True)
        nn.init.normal_(self.table.weight, std=0.05)
        vectors = len(fields) + 1
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("counts", torch.tensor(list(fields)), persistent=False)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.bottom = MLP([dense, *bottom, width])
        self.top = MLP([width + len(self.pairs), *top, 1])

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        ids = ids.reshape(len(ids), -1)
        if ids.is_floating_point():  # as a list of columns is joined
            if self.counts.max() > 2 / torch.finfo(ids.dtype).eps or ids.frac().any():
                raise ValueError(f"ids must be whole numbers that {ids.dtype} holds exactly")
            ids = ids.long()
        if (wrong := (ids < 0) | (ids >= self.counts)).any():  # it would land in another field
            row, field = wrong.nonzero()[0].tolist()
            raise IndexError(
                f"id {ids[row, field]} is out of range for field {field} of the table, whose "
                f"values are 0 to {self.counts[field] - 1}"
            )
        numbers = self.bottom(dense).relu()
        rows = self.table(ids + (self.counts.cumsum(0) - self.counts))
        vectors = torch.cat([numbers[:, None], rows], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logit: Tensor = self.top(torch.cat([numbers, products], 1))
        return logit
