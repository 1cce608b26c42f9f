"""Reference models: plain `torch.nn` modules that a job file can name."""

from .cnn import CNN
from .dlrm import DLRM
from .factorisation import MatrixFactorisation
from .logistic import LogisticRegression
from .mlp import MLP

__all__ = ["CNN", "DLRM", "MLP", "LogisticRegression", "MatrixFactorisation"]
