"""PySpark's daemon with torch loaded, for `spark.python.daemon.module`.

Python workers are forked from it, so a lost node's replacement has nothing to import.
"""

import os

import numpy as np
import torch
from pyspark.daemon import manager

import spark_jobs.launch.task  # noqa: F401


def _reseed() -> None:
    """Otherwise all workers would draw the same numbers."""
    torch.default_generator.seed()
    np.random.seed()


if __name__ == "__main__":
    os.register_at_fork(after_in_child=_reseed)
    manager()
