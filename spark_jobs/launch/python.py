"""Running a Python function over a DataFrame's Arrow batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructType

from spark_jobs.clusters import cluster_of

RecordBatches = Iterable[pa.RecordBatch]
BatchFunction = Callable[[RecordBatches], Iterator[pa.RecordBatch]]


def map_batches(
    frame: DataFrame, function: BatchFunction, schema: StructType | str, profile: Any = None
) -> DataFrame:
    options = {"profile": profile} if profile else {}
    with cluster_of(frame.sparkSession).task_python():
        return frame.mapInArrow(lambda batches: function(batches), schema, **options)


def map_rows(
    frame: DataFrame, columns: list[Column], function: BatchFunction, schema: StructType
) -> Column:
    """Applies `function` to `columns`, giving a struct column. Others stay in the JVM."""
    import pandas as pd

    fields = zip(columns, frame.select(columns).schema, strict=True)
    row = F.struct(
        *(
            F.unwrap_udt(column).alias(field.name) if hasattr(field.dataType, "sqlType") else column
            for column, field in fields
        )
    )
    kind = to_arrow_type(frame.select(row).schema[0].dataType)

    def on_arrow(rows: Iterator[pa.Array]) -> Iterator[pa.Array]:
        given = map(pa.RecordBatch.from_struct_array, rows)
        return (made.to_struct_array() for made in function(given))

    def on_pandas(rows: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        given = (pa.RecordBatch.from_pandas(each, pa.schema(kind), False) for each in rows)
        return (made.to_pandas() for made in function(given))

    udfs: Any = F
    with cluster_of(frame.sparkSession).task_python():
        if hasattr(F, "arrow_udf"):  # from PySpark 4.1
            udf = udfs.arrow_udf(on_arrow, schema)
        else:
            udf = udfs.pandas_udf(on_pandas, schema)
        made: Column = udf.asNondeterministic()(row)  # or Spark may run it again for a filter
    return made
