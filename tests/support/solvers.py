"""Solvers on the mesh of local processes."""

from functools import partial

import torch

from ps.solvers.linear import LeastSquares, Logistic
from ps.solvers.models import Factors, Linear
from ps.solvers.nmf import Factorisation
from ps.state.stopping import Convergence
from tests.support.mesh import train


def solve(model, solver, rows, workers=2, tolerance=1e-10, **settings):
    job = {"micro_batch_size": 500, "epochs": 1000, "loss": "model"}
    return train(
        model, rows, workers, solver=solver, stopper=Convergence(tolerance), **job | settings
    )


def linear(kind, features, label, l2=0.0, weight=None, model=None, **settings):
    width, outputs = features.shape[1], label[0].size
    rows = {"features": features, "label": label} | ({} if weight is None else {"weight": weight})
    solver = kind([f"x{i}" for i in range(width)], outputs, l2)
    return solve(model or Linear(width, outputs), solver, rows, **settings)


newton, least_squares = partial(linear, Logistic), partial(linear, LeastSquares)


def nmf(features, rank, **settings):
    torch.manual_seed(0)
    shape = features.shape[1], rank
    return solve(
        Factors(*shape), Factorisation(*shape), {"features": features}, tolerance=1e-4, **settings
    )
