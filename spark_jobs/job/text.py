"""CSV and JSON Lines. Left to itself, Spark makes nulls of what it cannot parse; we refuse it."""

import csv
import re
from typing import NoReturn

from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError, SettingsError, checks
from spark_jobs.columns.select import quoted
from spark_jobs.job.cells import NUMBER, Needs, with_types
from spark_jobs.job.formats import Options

_CSV = {
    "header": "true",
    "escape": '"',  # as spreadsheets and pandas write it
    "ignoreLeadingWhiteSpace": "true",
    "ignoreTrailingWhiteSpace": "true",
    "columnPruning": "false",  # or a ragged row would pass, if it had the columns in use
}
_SEPARATORS = ",;\t|"
_TOTAL = r"(?i)^(grand |sub)?(totals?|sum):?$"
_HEAD_LINES = 20
_MALFORMED = "psmesh_malformed"
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_DROP = "To leave such rows out, set the option mode to dropmalformed"


def read_csv(spark: SparkSession, path: str, given: Options, needs: Needs) -> DataFrame:
    options = {**_CSV, **given}
    decimal = options.pop("decimal", ".")
    stated = _stated(spark, options.pop("schema", None))
    if re.match("utf-?(16|32)", options.get("encoding", ""), re.I):
        options.setdefault("multiLine", "true")  # else Spark cuts lines inside a character
    lines = _lines(spark, path, options)
    head = _head(lines, path, options)
    options.setdefault("sep", max(_SEPARATORS, key=lambda sep: len(_cells(head[0], sep))))
    header = options["header"].lower() == "true"
    schema = stated
    if header or not stated:
        schema = _merged(spark.read.options(**options).csv(path).schema, stated)
    if header:
        _check_header(path, head, schema.names, options["sep"], needs)
        _check_same_header(lines, path)
    # Spark knows no decimal comma, so such columns come as text, and we convert them.
    ours = [f.name for f in schema if decimal == "," and isinstance(f.dataType, T.FractionalType)]
    schema = _merged(schema, T.StructType([T.StructField(name, T.StringType()) for name in ours]))
    fixed = {name.lower() for name in stated.names} - {name.lower() for name in ours}
    first = schema.names[0]
    total = quoted(first).cast("string").rlike(_TOTAL) & F.lit(first.lower() not in fixed)
    if row := _suspect(spark, path, "csv", options, schema, total):
        if row[_MALFORMED]:
            _refuse_csv_row(path, row[_MALFORMED], head[0], options["sep"])
        raise DataError(
            f"{path} has a row that begins with {row[0]!r}. If it sums the others, remove it. If "
            f"it is data, set the option schema to '`{first}` string'"
        )
    frame = spark.read.options(**options).csv(path, schema)
    return with_types(_filled(frame), path, needs, fixed, decimal)


def read_json(spark: SparkSession, path: str, given: Options, needs: Needs) -> DataFrame:
    options = dict(given)
    stated = _stated(spark, options.pop("schema", None))
    _head(spark.read.options(**options).text(path), path, options)
    lenient = {**options, "mode": "permissive", "columnNameOfCorruptRecord": _MALFORMED}
    inferred = spark.read.options(**lenient).json(path).drop(_MALFORMED).schema
    schema = _merged(inferred, stated)
    if row := _suspect(spark, path, "json", options, schema, F.lit(False)):
        fits = " that fits the schema" * bool(stated)
        raise DataError(
            f"{path} has a line that is not one JSON object{fits}: {_short(row[_MALFORMED])}. "
            f"For an array of records that spans lines, set the option multiLine to true. {_DROP}"
        )
    frame = spark.read.options(**options).json(path, schema)
    return with_types(frame, path, needs, stated.names, ".")


def _stated(spark: SparkSession, text: str | None) -> T.StructType:
    if text is None:
        return T.StructType()
    try:
        return spark.read.schema(text).json([]).schema
    except PySparkException as error:
        raise SettingsError(
            f"the option schema takes names and types, as in 'id string, x double', not {text!r}: "
            + str(error).strip().splitlines()[0]
        ) from None


def _merged(found: T.StructType, stated: T.StructType) -> T.StructType:
    """The user may state the types of some columns only."""
    names = {name.lower() for name in found.names}
    for name in stated.names:
        if name.lower() not in names:
            raise checks.unknown("column in the schema", name, found.names)
    types = {field.name.lower(): field.dataType for field in stated}
    return T.StructType(
        [T.StructField(f.name, types.get(f.name.lower(), f.dataType)) for f in found]
    )


def _lines(spark: SparkSession, path: str, options: Options) -> DataFrame:
    """Through the CSV reader, since the text reader knows no encodings or comments."""
    whole = {"header": "false", "sep": "\x01", "quote": "", "mode": "permissive"}
    return spark.read.options(**options | whole).csv(path, "value string")


def _head(lines: DataFrame, path: str, options: Options) -> list[str]:
    head = [row.value for row in lines.take(_HEAD_LINES) if row.value]
    if not head:
        raise DataError(f"{path} is empty")
    if head[0].startswith(_UNDECODED * 2) and "encoding" not in options:
        raise DataError(
            f"{path} is not UTF-8 text; it may be UTF-16. Save it as UTF-8, or set the option "
            "encoding"
        )
    return head


def _cells(line: str, sep: str) -> list[str]:
    if len(sep) != 1:
        return line.split(sep.replace("\\t", "\t"))
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=sep, skipinitialspace=True))


def _check_header(path: str, head: list[str], names: list[str], sep: str, needs: Needs) -> None:
    """If a column is missing, look for a cause that its nearest name would not show."""
    missing = {name.lower() for name in needs.columns} - {name.lower() for name in names}
    if not missing:
        return
    for line in head[1:]:
        if any(missing <= {c.strip().lower() for c in _cells(line, s)} for s in _SEPARATORS):
            raise DataError(
                f"{path} has {_short(head[0])} above its header: remove what stands there, or set "
                "the option comment to its first character"
            )
    if sum(bool(re.match(NUMBER, cell)) for cell in _cells(head[0], sep)) > len(names) / 2:
        raise DataError(
            f"{path} begins with {_short(head[0])}, which is no header: set the option header to "
            "false, and name the columns with the option schema"
        )
    if len(names) == 1:
        raise DataError(
            f"split at {sep!r}, {path} has the one column {_short(names[0])}: set the option sep"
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
        shown = " but ".join(f"{row.file_name} has {_short(row.header)}" for row in sorted(found))
        raise DataError(f"the files of {path} differ in their headers: {shown}. Make them alike")


def _suspect(
    spark: SparkSession, path: str, format: str, options: Options, schema: T.StructType, odd: Column
) -> Row | None:
    """A row that is `odd`, or that does not parse, unless the user has said what to do then."""
    lenient = {**options, "mode": "permissive", "columnNameOfCorruptRecord": _MALFORMED}
    # Spark refuses to read the malformed rows alone, as it would if no row had parsed.
    fields = schema.fields or [T.StructField("absent", T.StringType())]
    marked = T.StructType([*fields, T.StructField(_MALFORMED, T.StringType())])
    rows = spark.read.format(format).options(**lenient).schema(marked).load(path)
    texts = [quoted(field.name) for field in marked if field.dataType == T.StringType()]
    rows = rows.withColumn("psmesh_text", F.concat_ws(" ", *texts))
    garbled = F.col("psmesh_text").contains(_UNDECODED) & F.lit("encoding" not in options)
    refused = F.lit(options.get("mode", "failfast") == "failfast")
    broken = F.col(_MALFORMED).rlike(r"[^\s,;|]") & refused
    row = rows.where(garbled | broken | odd).first()
    if row and "encoding" not in options and _UNDECODED in row.psmesh_text:
        word = next(word for word in row.psmesh_text.split() if _UNDECODED in word)
        raise DataError(
            f"{path} is not UTF-8: it holds {_short(word)}. Save it as UTF-8, or set the option "
            "encoding, as to windows-1252"
        )
    return row


def _refuse_csv_row(path: str, row: str, first: str, sep: str) -> NoReturn:
    found, wanted = len(_cells(row.splitlines()[0], sep)), len(_cells(first, sep))
    if row.count('"') % 2:
        fault = "an open quote", ". If values span lines, set the option multiLine to true"
    elif '\\"' in row:
        fault = "a backslash before a quote", ". Set the option escape to a backslash"
    elif found != wanted:
        fault = f"{found} value{'s' * (found != 1)}, where the first has {wanted}", ""
    else:
        fault = "values that do not fit the schema", ""
    raise DataError(f"{path} has a row with {fault[0]}: {_short(row)}{fault[1]}. {_DROP}")


def _filled(frame: DataFrame) -> DataFrame:
    """Without the rows of bare separators that spreadsheets write."""
    cells = [quoted(name).cast("string") for name in frame.columns]
    return frame.where(F.coalesce(*cells).isNotNull())


def _short(text: str) -> str:
    return repr(text[:100]) + "..." * (len(text) > 100)
