"""Newton's method for linear models: logistic regression, and least squares.

Both minimise the mean loss plus `l2 / 2` times the squared weights; the intercept goes free. For
least squares the Hessian is XᵀX and the first step solves it. The next removes its rounding error.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ps.data.feed import Batch
from ps.errors import DataError
from ps.solvers.models import Linear
from ps.solvers.solver import Memory, Solver

_SINGULAR = 1e-13  # the least eigenvalue, once the Hessian is scaled to a diagonal of ones
_IN_PART = "the classes are separable in part, as when a feature's value occurs in one class alone"


class _Totals(NamedTuple):
    loss: float
    importance: float
    rows: float
    steep: float  # the importance of rows whose loss has a slope of a half or more


class _Newton(Solver):
    def __init__(self, names: Sequence[str], outputs: int, l2: float) -> None:
        """`names` are the features', for messages."""
        self._names = [*names, "the intercept"]
        self._l2 = l2
        width = len(self._names)
        self._sizes = [len(_Totals._fields), width * outputs, width * width]
        self.size = sum(self._sizes)

    def identity(self) -> dict[str, str]:
        return {**super().identity(), "l2": f"{self._l2:g}"}

    @abstractmethod
    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: the loss, its slope and its curvature."""

    def statistics(self, model: Linear, batch: Batch, importance: Tensor) -> Tensor:
        rows = batch.inputs.reshape(batch.rows, -1)
        loss, slope, curvature = self._terms(model(rows), batch.label.reshape(batch.rows, -1))
        rows = F.pad(rows, (0, 1), value=1.0)
        gradient = rows.T @ (slope * importance[:, None])
        rows *= (curvature * importance).sqrt_()[:, None]
        penalty = self._l2 / 2 * model.weight.square().sum()
        steep = (slope[:, 0].abs() >= 0.5).double()
        totals = (
            (loss + penalty) @ importance,
            importance.sum(),
            importance.sign().sum(),
            steep @ importance,
        )
        return torch.cat([each.reshape(-1) for each in (*totals, gradient, _gram(rows))])

    def update(self, model: Linear, sums: Tensor, memory: Memory) -> None:
        scalars, gradient, hessian = sums.split(self._sizes)
        totals, width = _Totals(*scalars.tolist()), len(self._names)
        point = torch.cat([model.weight.T, model.bias[None]])
        if memory and totals.loss > memory["loss"] + 1e-12 * memory["first_loss"]:
            point = (point + memory["point"]) / 2  # the last step went too far
        else:
            ridge = F.pad(point.new_full((width - 1,), self._l2), (0, 1))
            gradient = gradient.view(width, -1) / totals.importance + ridge[:, None] * point
            hessian = hessian.view(width, width) / totals.importance + ridge.diag()
            step = self._step(gradient, hessian, totals, memory)
            memory.setdefault("first_loss", totals.loss)
            memory.update(loss=totals.loss, point=point)
            point = point - step
        model.weight.copy_(point[:-1].T)
        model.bias.copy_(point[-1])

    def _step(self, gradient: Tensor, hessian: Tensor, totals: _Totals, memory: Memory) -> Tensor:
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
            "from others, subtract the mean of one that is far from 0, or "
            f"{'raise' if self._l2 else 'set'} l2"
        )


class LeastSquares(_Newton):
    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        error, factor = output - label, 2 / output.shape[1]
        return error.square().mean(1), error * factor, output.new_full((len(output),), factor)


class Logistic(_Newton):
    """Logistic regression, for labels of 0 and 1."""

    def _terms(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        signs = 2 * label - 1
        margin = (output * signs)[:, 0]
        miss = (-margin).sigmoid()
        return -F.logsigmoid(margin), -signs * miss[:, None], miss * (1 - miss)

    def _step(self, gradient: Tensor, hessian: Tensor, totals: _Totals, memory: Memory) -> Tensor:
        """The Newton step. Raises if the classes are separable: the gain then shrinks only by a
        factor each step, not quadratically, while some rows' logits move as far as ever."""
        if self._l2:  # then there is always an optimum
            return super()._step(gradient, hessian, totals, memory)
        if not totals.steep:  # no row is on the wrong side
            raise _separable("the classes are separable")
        step = super()._step(gradient, hessian, totals, memory)
        moments = memory.setdefault("moments", 4 * hessian)  # XᵀX / n, as the weights begin at 0
        gain, moved = float(step.T @ gradient), float(step.T @ moments @ step) * totals.rows
        if memory.get("gain", 1) / 10 < gain < 1e-8 and moved > 0.25:
            raise _separable(_IN_PART)
        memory["gain"] = gain
        return step

    def _singular(self, direction: Tensor, memory: Memory) -> DataError:
        """The error for a singular Hessian. After the first step, separable rows are why."""
        return _separable(_IN_PART) if memory else super()._singular(direction, memory)


def _gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows`. NumPy sees that the product is symmetric, and does half of the work."""
    if not rows.is_cpu:
        return rows.T @ rows
    values = rows.numpy()
    return torch.from_numpy(values.T @ values)


def _separable(finding: str) -> DataError:
    return DataError(f"{finding}, so the coefficients would grow without end: set l2, or raise it")
