"""Running a Python function over a DataFrame's Arrow batches."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from spark_jobs.launch.slots import is_local

_SWAPPING = threading.Lock()


def map_batches(
    frame: DataFrame,
    function: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]],
    schema: StructType | str,
) -> DataFrame:
    """In local mode it runs on this interpreter, not the `python3` on PATH, which may lack us."""
    context = frame.sparkSession.sparkContext
    with _SWAPPING:
        chosen = context.pythonExec
        if is_local(context) and "PYSPARK_PYTHON" not in os.environ:
            context.pythonExec = sys.executable
        try:
            return frame.mapInArrow(lambda batches: function(batches), schema)
        finally:
            context.pythonExec = chosen
