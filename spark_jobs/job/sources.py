"""Opening the data that a job file names."""

from pyspark.sql import DataFrame, SparkSession

from ps import SettingsError
from spark_jobs.launch.failures import plain_spark_errors


def read_source(spark: SparkSession, source: object) -> DataFrame:
    """`source` is the path or URI of Parquet data, or "table:" and a table's name."""
    if not isinstance(source, str) or not source:
        raise SettingsError(f"data must be named by a path, a URI or 'table:name', not {source!r}")
    with plain_spark_errors():
        if source.startswith("table:"):
            return spark.read.table(source.removeprefix("table:"))
        return spark.read.parquet(source)
