"""Matrix factorisation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class MatrixFactorisation(nn.Module):
    """A rating is `mean`, a bias for the user and one for the item, and their factors' product.

    `table` makes the two tables: pass `ps.Embedding` for ones that no process should hold. With
    that and no sizes, they take any ids.
    """

    def __init__(
        self,
        users: int | None = None,
        items: int | None = None,
        rank: int = 32,
        mean: float = 0.0,
        table: Callable[..., nn.Embedding] = nn.Embedding,
    ) -> None:
        super().__init__()
        if None in (users, items) and table is nn.Embedding:
            raise ValueError("users and items need sizes, unless table is ps.Embedding")
        self.mean = nn.Parameter(torch.tensor([float(mean)]))
        # A row's last value is its bias, so that one lookup fetches both.
        self.users, self.items = (table(rows, rank + 1, sparse=True) for rows in (users, items))
        for each in (self.users, self.items):
            nn.init.normal_(each.weight, std=0.02)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        ours, theirs = self.users(user), self.items(item)
        product: Tensor = (ours[:, :-1] * theirs[:, :-1]).sum(1)
        return product + ours[:, -1] + theirs[:, -1] + self.mean  # type: ignore[no-any-return]
