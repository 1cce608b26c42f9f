"""What CSV and JSON share. Spark makes nulls of what it cannot parse, so we look first."""

from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError, SettingsError, checks
from spark_jobs.columns.select import quoted
from spark_jobs.job.formats import Options

MALFORMED = "psmesh_malformed"
DROP = "To leave such rows out, set the option mode to dropmalformed"

_HEAD_LINES = 20
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def stated_schema(spark: SparkSession, text: str | None) -> T.StructType:
    if text is None:
        return T.StructType()
    try:
        return spark.read.schema(text).json([]).schema
    except PySparkException as error:
        raise SettingsError(
            f"the option schema takes names and types, as in 'id string, x double', not {text!r}: "
            + str(error).strip().splitlines()[0]
        ) from None


def merged(found: T.StructType, stated: T.StructType) -> T.StructType:
    """The user may state the types of some columns only."""
    names = {name.lower() for name in found.names}
    for name in stated.names:
        if name.lower() not in names:
            raise checks.unknown("column in the schema", name, found.names)
    types = {field.name.lower(): field.dataType for field in stated}
    return T.StructType(
        [T.StructField(f.name, types.get(f.name.lower(), f.dataType)) for f in found]
    )


def first_lines(lines: DataFrame, path: str, options: Options) -> list[str]:
    head = [row.value for row in lines.take(_HEAD_LINES) if row.value]
    if not head:
        raise DataError(f"{path} is empty")
    if head[0].startswith(_UNDECODED * 2) and "encoding" not in options:
        raise DataError(
            f"{path} is not UTF-8, and looks like UTF-16. Save it as UTF-8, or for CSV set the "
            "option encoding to UTF-16"
        )
    return head


def suspect_row(
    spark: SparkSession, path: str, format: str, options: Options, schema: T.StructType, odd: Column
) -> Row | None:
    """A row that is `odd`, or that does not parse, unless the user has said what to do then."""
    lenient = {**options, "mode": "permissive", "columnNameOfCorruptRecord": MALFORMED}
    # Spark refuses to read the malformed rows alone, as it would if no row had parsed.
    fields = schema.fields or [T.StructField("absent", T.StringType())]
    marked = T.StructType([*fields, T.StructField(MALFORMED, T.StringType())])
    rows = spark.read.format(format).options(**lenient).schema(marked).load(path)
    texts = [quoted(field.name) for field in marked if field.dataType == T.StringType()]
    rows = rows.withColumn("psmesh_text", F.concat_ws(" ", *texts))
    garbled = F.col("psmesh_text").contains(_UNDECODED) & F.lit("encoding" not in options)
    refused = F.lit(options.get("mode", "failfast") == "failfast")
    broken = F.col(MALFORMED).rlike(r"[^\s,;|]") & refused
    row = rows.where(garbled | broken | odd).first()
    if row and "encoding" not in options and _UNDECODED in row.psmesh_text:
        word = next(word for word in row.psmesh_text.split() if _UNDECODED in word)
        raise DataError(
            f"{path} is not UTF-8: it holds {short(word)}. Save it as UTF-8, or set the option "
            "encoding: to ISO-8859-1 for a CSV file from Windows, or to UTF-8 to keep the mark"
        )
    return row


def short(text: str) -> str:
    return repr(text[:100]) + "..." * (len(text) > 100)
