"""Refuses folders whose files mean something only together with a table format's log."""

import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from ps import DataError
from spark_jobs.job.formats import format_of
from spark_jobs.spark_internals import file_system, hadoop_path

_LOGS = {  # a pattern for each, from the table's root
    "Delta": "_delta_log",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-[0-9]*",
}
_HIVE_FOLDER = r"/(base_\d{7}|(delete_)?delta_\d{7,}_\d{7,})[^/]*/"


def check_no_log(spark: SparkSession, path: str, files: Sequence[str]) -> None:
    """Such a table keeps the files of rows that were deleted or replaced, and Spark's plain
    readers would take those too. A single file that is named in full is the user's own choice."""
    files = [unquote(file) for file in files]
    tables = [file for file in files if format_of(file) in (None, "parquet", "orc")]
    named = [file.rpartition("/")[2] for file in files] == [path.rpartition("/")[2]]
    if named or (files and not tables):
        return
    if kind := _find_log(spark, tables or [f"{path.rstrip('/')}/"]):
        name = "delta.`PATH`" if kind == "Delta" else "db.name"
        raise DataError(
            f"{path} holds files of a table in {kind} format, and only its log says which of them "
            f"count. Give Spark the {kind} connector and read 'table:{name}', or export the "
            "table to Parquet"
        )


def _find_log(spark: SparkSession, files: Sequence[str]) -> str | None:
    if any(re.search(_HIVE_FOLDER, file) for file in files):
        return "Hive ACID"
    system = file_system(spark, hadoop_path(spark, files[0]))
    for folder in _possible_roots(files):
        literal = re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", folder)
        for kind, pattern in _LOGS.items():
            with suppress(Py4JJavaError):  # a folder further up may be closed to us
                if system.globStatus(hadoop_path(spark, f"{literal}/{pattern}")):
                    return kind
    return None


def _possible_roots(files: Sequence[str]) -> list[str]:
    """Every folder above the files but those of partitions, the deepest first."""
    folders = {file.rpartition("/")[0] for file in files}
    above = {f[: slash.start()] for f in folders for slash in re.finditer(r"(?<![:/])/|$", f)}
    roots = [folder for folder in above if folder and "=" not in folder.rpartition("/")[2]]
    return sorted(roots, key=len, reverse=True)
