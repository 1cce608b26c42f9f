"""Newton's method for linear models: logistic regression, and least squares.

Both minimise the mean loss plus `l2 / 2` times the squared weights; the intercept goes free. For
least squares the Hessian is XᵀX and the first step solves it. The next removes its rounding error.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ps.errors import DataError
from ps.passes.feed import Batch
from ps.solvers.models import Linear
from ps.solvers.solver import Memory, Solver

_SINGULAR = 1e-13  # the least eigenvalue, once the Hessian is scaled to a diagonal of ones


class _Newton(Solver):
    def __init__(self, names: Sequence[str], outputs: int, l2: float) -> None:
        """`names` are the features', for messages."""
        self._names = [*names, "the intercept"]
        self._l2 = l2
        width = len(self._names)
        self._sizes = [1, 1, width * outputs, width * width]
        self.size = sum(self._sizes)

    def settings(self) -> dict[str, Any]:
        return {"l2": self._l2}

    @abstractmethod
    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each row: the loss, whether it is wrong, and the loss's slope and curvature."""

    def statistics(self, model: Linear, batch: Batch, weights: Tensor) -> Tensor:
        rows = batch.inputs.reshape(batch.rows, -1)
        loss, wrong, slope, curvature = self._terms(
            model(rows), batch.label.reshape(batch.rows, -1)
        )
        rows = F.pad(rows, (0, 1), value=1.0)
        gradient = rows.T @ (slope * weights[:, None])
        rows *= (curvature * weights).sqrt_()[:, None]
        penalty = self._l2 / 2 * model.weight.square().sum()
        sums = (loss + penalty) @ weights, wrong.double() @ weights, gradient, rows.T @ rows
        return torch.cat([each.reshape(-1) for each in sums])

    def update(self, model: Linear, means: Tensor, weight: float, memory: Memory) -> None:
        loss, wrong, gradient, hessian = means.split(self._sizes)
        width = len(self._names)
        point = torch.cat([model.weight.T, model.bias[None]])
        if memory and loss > memory["loss"] + 1e-12 * memory["first_loss"]:  # it went too far
            point = (point + memory["point"]) / 2
        else:
            ridge = F.pad(point.new_full((width - 1,), self._l2), (0, 1))
            gradient = gradient.view(width, -1) + ridge[:, None] * point
            hessian = hessian.view(width, width) + ridge.diag()
            step = self._step(gradient, hessian, float(wrong), weight, memory)
            memory.setdefault("first_loss", float(loss))
            memory.update(loss=float(loss), point=point)
            point = point - step
        model.weight.copy_(point[:-1].T)
        model.bias.copy_(point[-1])

    def _step(
        self, gradient: Tensor, hessian: Tensor, wrong: float, weight: float, memory: Memory
    ) -> Tensor:
        scales = hessian.diagonal().clamp(min=1e-300).rsqrt()[:, None]
        values, vectors = torch.linalg.eigh(hessian * scales * scales.T)
        if values[0] < _SINGULAR:
            raise self._singular(vectors[:, 0].abs(), memory)
        step: Tensor = scales * (vectors @ (vectors.T @ (scales * gradient) / values[:, None]))
        return step

    def _singular(self, direction: Tensor, memory: Memory) -> DataError:
        involved = [self._names[i] for i in (direction > 0.01 * direction.max()).nonzero()[:, 0]]
        listed = ", ".join(involved[:8]) + ", ..." * (len(involved) > 8)
        fault = "is always 0" if len(involved) == 1 else "are linearly dependent, or nearly so"
        return DataError(
            f"the system is singular: {listed} {fault}. Drop a feature that is constant or follows "
            f"from others, or {'raise' if self._l2 else 'set'} l2"
        )


class LeastSquares(_Newton):
    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        error, ones = output - label, output.new_ones(len(output))
        return (
            error.square().mean(1),
            ones,
            error * (2 / error.shape[1]),
            ones * (2 / error.shape[1]),
        )


class Logistic(_Newton):
    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if (stray := (label != 0) & (label != 1)).any():
            raise DataError(
                f"newton takes two classes, 0 and 1, but the label holds {label[stray][0]:g}"
            )
        signs = 2 * label - 1
        margin = (output * signs)[:, 0]
        miss = (-margin).sigmoid()
        return -F.logsigmoid(margin), margin <= 0, -signs * miss[:, None], miss * (1 - miss)

    def _step(
        self, gradient: Tensor, hessian: Tensor, wrong: float, weight: float, memory: Memory
    ) -> Tensor:
        """Near an optimum, each step's gain is about the square of the last. If some rows can be
        split off, the gain only shrinks by a factor, while their logits move as far as ever."""
        if not self._l2 and not wrong:
            raise _separable("the classes are separable, or there is only one")
        step = super()._step(gradient, hessian, wrong, weight, memory)
        moments = memory.setdefault("moments", 4 * hessian)  # XᵀX / n, as the weights begin at 0
        gain, moved = float(step.T @ gradient), float(step.T @ moments @ step) * weight
        if not self._l2 and memory.get("gain", 1) / 10 < gain < 1e-8 and moved > 0.25:
            raise _separable(_IN_PART)
        memory["gain"] = gain
        return step

    def _singular(self, direction: Tensor, memory: Memory) -> DataError:
        """If it was not at first, then all the rows that span some direction are split off."""
        return _separable(_IN_PART) if memory else super()._singular(direction, memory)


_IN_PART = "the classes are separable in part, as when a feature's value occurs in one class alone"


def _separable(finding: str) -> DataError:
    return DataError(f"{finding}, so the coefficients would grow without end: set l2, or raise it")
