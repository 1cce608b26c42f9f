"""Running a Python function over a DataFrame's Arrow batches."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from spark_jobs.launch.slots import has_executors, is_local

OWNS_HOST = "PSMESH_OWNS_HOST"  # in a task's environment, if no cluster manager shares out GPUs
_SWAPPING = threading.Lock()


def map_batches(
    frame: DataFrame,
    function: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]],
    schema: StructType | str,
) -> DataFrame:
    """In local mode it runs on this interpreter, not the `python3` on PATH, which may lack us."""
    context = frame.sparkSession.sparkContext
    with _SWAPPING:
        python, environment = context.pythonExec, context.environment
        if is_local(context) and "PYSPARK_PYTHON" not in os.environ:
            context.pythonExec = sys.executable
        if not has_executors(context):
            context.environment = {**environment, OWNS_HOST: "1"}
        try:
            return frame.mapInArrow(lambda batches: function(batches), schema)
        finally:
            context.pythonExec, context.environment = python, environment
