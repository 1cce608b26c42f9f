"""Logistic regression."""

from torch import Tensor, nn


class LogisticRegression(nn.Linear):
    """Logits from zero weights: one output for the `bce` loss, one a class for `cross_entropy`."""

    def __init__(self, features: int, outputs: int = 1) -> None:
        super().__init__(features, outputs)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(len(input), -1))
