"""The versions that all processes of a fit must share."""

import sys
from collections.abc import Mapping
from importlib import metadata

import numpy as np
import torch

from ps.errors import ClusterError


def versions() -> dict[str, str]:
    """Returns each version, without what may differ: Python's patch level, and torch's build."""
    try:
        ours = {"psmesh": metadata.version("psmesh")}
    except metadata.PackageNotFoundError:  # it came as files, not as an installed package
        ours = {}
    return ours | {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": str(torch.__version__).partition("+")[0],
        "NumPy": np.__version__,
    }


def mismatch(theirs: Mapping[str, str], who: str) -> str | None:
    """Code travels by pickle, and every replica must round as the others do."""
    ours = versions()
    differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    if not differing:
        return None
    there, here = (", ".join(f"{n} {found[n]}" for n in differing) for found in (theirs, ours))
    return f"{who} runs {there}, but the driver runs {here}: give all hosts the same environment"


def check_versions(theirs: Mapping[str, str], who: str) -> None:
    if problem := mismatch(theirs, who):
        raise ClusterError(f"{problem}. `psmesh doctor` checks each executor")
