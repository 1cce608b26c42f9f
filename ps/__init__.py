"""The parameter-server mesh. It knows nothing of Spark, and runs as plain processes too."""

from ps.errors import (
    ClusterError,
    DataError,
    MeshError,
    SettingsError,
    StorageError,
    TrainingError,
)
from ps.mesh import Mesh

__all__ = [
    "ClusterError",
    "DataError",
    "Mesh",
    "MeshError",
    "SettingsError",
    "StorageError",
    "TrainingError",
]
