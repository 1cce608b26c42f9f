"""CSV, as people and spreadsheets write it."""

import csv
import re
from collections.abc import Collection

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError
from spark_jobs.columns.select import quoted
from spark_jobs.job.cells import NUMBER, Needs, with_types
from spark_jobs.job.formats import Options
from spark_jobs.job.text import (
    DROP,
    MALFORMED,
    first_lines,
    merged,
    short,
    stated_schema,
    suspect_row,
)

_DEFAULTS = {
    "header": "true",
    "escape": '"',  # as spreadsheets and pandas write it
    "ignoreLeadingWhiteSpace": "true",
    "ignoreTrailingWhiteSpace": "true",
    "columnPruning": "false",  # or a ragged row would pass, if it had the columns in use
}
_SEPARATORS = ",;\t|"
_TOTAL = r"(?i)^(grand |sub)?(totals?|sum):?$"


def read_csv(spark: SparkSession, path: str, given: Options, needs: Needs) -> DataFrame:
    options = {**_DEFAULTS, **given}
    decimal = options.pop("decimal", ".")
    stated = stated_schema(spark, options.pop("schema", None))
    if re.match("utf-?(16|32)", options.get("encoding", ""), re.I):
        options.setdefault("multiLine", "true")  # else Spark cuts lines inside a character
    lines = _lines(spark, path, options)
    head = first_lines(lines, path, options)
    options.setdefault("sep", max(_SEPARATORS, key=lambda sep: len(_cells(head[0], sep))))
    header = options["header"].lower() == "true"
    schema = stated
    if header or not stated:
        schema = merged(spark.read.options(**options).csv(path).schema, stated)
    if header:
        _check_header(path, head, schema.names, options["sep"], needs)
        _check_same_header(lines, path)
    # Spark knows no decimal comma, so such columns come as text, and we convert them.
    ours = [f.name for f in schema if decimal == "," and isinstance(f.dataType, T.FractionalType)]
    schema = merged(schema, T.StructType([T.StructField(name, T.StringType()) for name in ours]))
    fixed = {name.lower() for name in stated.names} - {name.lower() for name in ours}
    _check_rows(spark, path, options, schema, fixed)
    frame = spark.read.options(**options).csv(path, schema)
    return with_types(_filled(frame), path, needs, fixed, decimal)


def _lines(spark: SparkSession, path: str, options: Options) -> DataFrame:
    """Through the CSV reader, since the text reader knows no encodings or comments."""
    whole = {"header": "false", "sep": "\x01", "quote": "", "mode": "permissive"}
    return spark.read.options(**options | whole).csv(path, "value string")


def _cells(line: str, sep: str) -> list[str]:
    if len(sep) != 1:
        return line.split(sep.replace("\\t", "\t"))
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=sep, skipinitialspace=True))


def _check_header(path: str, head: list[str], names: list[str], sep: str, needs: Needs) -> None:
    """If a column is missing, look for a cause that its nearest name would not show."""
    missing = {name.lower() for name in needs.columns} - {name.lower() for name in names}
    if not missing:
        return
    if twice := missing & {cell.strip().lower() for cell in _cells(head[0], sep)}:
        raise DataError(f"{path} has several columns called {min(twice)!r}: rename all but one")
    for line in head[1:]:
        if any(missing <= {c.strip().lower() for c in _cells(line, s)} for s in _SEPARATORS):
            raise DataError(
                f"{path} has {short(head[0])} above its header: remove what stands there, or set "
                "the option comment to its first character"
            )
    if sum(bool(re.match(NUMBER, cell)) for cell in _cells(head[0], sep)) > len(names) / 2:
        raise DataError(
            f"{path} begins with {short(head[0])}, which is no header: set the option header to "
            "false, and name the columns with the option schema"
        )
    if len(names) == 1:
        raise DataError(
            f"split at {sep!r}, {path} has the one column {short(names[0])}: set the option sep"
        )


def _check_same_header(lines: DataFrame, path: str) -> None:
    """Spark goes by position, and would take one file's header for that of all."""
    if len(lines.inputFiles()) == 1:
        return
    starts = lines.where("_metadata.file_block_start = 0").select(
        "value", F.col("_metadata.file_name"), "_metadata.file_path"
    )
    headers = (
        starts.withColumn("place", F.monotonically_increasing_id())
        .groupBy("file_path", "file_name")
        .agg(F.min_by("value", "place").alias("header"))
    )
    plain = F.lower(F.regexp_replace("header", '[" \ufeff]', "")).alias("plain")
    found = headers.select("file_name", "header", plain).dropDuplicates(["plain"]).take(2)
    if len(found) > 1:
        shown = " but ".join(f"{row.file_name} has {short(row.header)}" for row in sorted(found))
        raise DataError(f"the files of {path} differ in their headers: {shown}. Make them alike")


def _check_rows(
    spark: SparkSession, path: str, options: Options, schema: T.StructType, fixed: Collection[str]
) -> None:
    first = schema.names[0]
    total = quoted(first).cast("string").rlike(_TOTAL) & F.lit(first.lower() not in fixed)
    # Spark's own files have \" for a quote. Read with another escape, such a cell keeps its quotes.
    cells = F.array([quoted(name).cast("string") for name in schema.names])
    escaped = F.exists(cells, lambda cell: cell.startswith('"') & cell.contains('\\"'))
    row = suspect_row(spark, path, "csv", options, schema, total | escaped)
    if row is None:
        return
    if not row[MALFORMED] and re.match(_TOTAL, str(row[0])):
        raise DataError(
            f"{path} has a row that begins with {row[0]!r}. If it sums the others, remove it. If "
            f"it is data, set the option schema to '`{first}` string'"
        )
    line = row[MALFORMED] or next(cell for cell in map(str, row) if '\\"' in cell)
    found, wanted = len(_cells(line.splitlines()[0], options["sep"])), len(schema)
    if '\\"' in line:
        fault, fix = "a backslash before a quote", "Set the option escape to a backslash"
    elif line.count('"') % 2:
        fault, fix = "an open quote", "If values span lines, set the option multiLine to true"
    elif found != wanted:
        fault, fix = f"{found} value{'s' * (found != 1)} for {wanted} columns", DROP
    else:
        fault, fix = "values that do not fit the schema", DROP
    raise DataError(f"{path} has a row with {fault}: {short(line)}. {fix}")


def _filled(frame: DataFrame) -> DataFrame:
    """Without the rows of bare separators that spreadsheets write."""
    cells = [quoted(name).cast("string") for name in frame.columns]
    return frame.where(F.coalesce(*cells).isNotNull())
