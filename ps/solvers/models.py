"""The modules that solvers fit. Saved models name them and their arguments, so both must stay."""

import torch
from torch import Tensor, nn

from ps.errors import DataError

_TINY = 1e-300
_ROUNDS = 50  # of updates for a row's amounts


class Linear(nn.Linear):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features, outputs, dtype=torch.float64)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(len(input), -1))


class Factors(nn.Module):
    """Non-negative factors: a row is approximately `amounts @ components`."""

    def __init__(self, features: int, rank: int) -> None:
        super().__init__()
        self.components = nn.Parameter(torch.rand(rank, features, dtype=torch.float64))

    def forward(self, rows: Tensor) -> dict[str, Tensor]:
        """`logits` are each row's amounts, and `loss` is its mean squared error."""
        rows = rows.reshape(len(rows), -1)
        if (least := rows.min()) < 0:
            raise DataError(
                f"nmf takes no negative features, but one is {least:g}: shift or clip them"
            )
        gram, overlaps = self.components @ self.components.T, rows @ self.components.T
        # Least squares is close already. A zero could never grow again, so none is left.
        amounts = overlaps @ torch.linalg.pinv(gram, hermitian=True)
        amounts = amounts.maximum(0.05 * amounts.abs().mean(1, keepdim=True))
        amounts = multiply(amounts, overlaps, gram, _ROUNDS)
        errors = torch.addmm(rows, amounts, self.components, alpha=-1)
        return {"logits": amounts, "loss": errors.square().mean(1)}


def multiply(factor: Tensor, overlaps: Tensor, gram: Tensor, rounds: int) -> Tensor:
    """Lee and Seung's update, towards `factor @ gram = overlaps` with no negative value."""
    for _ in range(rounds):
        factor = factor * overlaps / (factor @ gram).clamp(min=_TINY)
    return factor
