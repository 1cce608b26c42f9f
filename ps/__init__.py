"""The parameter-server mesh. It knows nothing of Spark, and runs as plain processes too."""

import importlib
from typing import TYPE_CHECKING, Any

from ps.errors import (
    ClusterError,
    DataError,
    MeshError,
    SettingsError,
    StorageError,
    TrainingError,
)

if TYPE_CHECKING:
    from ps.mesh import Mesh
    from ps.tables.layers import Embedding, EmbeddingBag

__all__ = [
    "ClusterError",
    "DataError",
    "Embedding",
    "EmbeddingBag",
    "Mesh",
    "MeshError",
    "SettingsError",
    "StorageError",
    "TrainingError",
]


def __getattr__(name: str) -> Any:
    """`Mesh` and the layers need torch, which `psmesh --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module("ps.mesh" if name == "Mesh" else "ps.tables.layers"), name
    )
