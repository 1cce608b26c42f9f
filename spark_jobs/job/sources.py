"""Opening the data that a job file or a command names."""

import re
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from ps import DataError, SettingsError
from spark_jobs.failures import plain_spark_errors
from spark_jobs.job.cells import Needs
from spark_jobs.job.csv_files import read_csv
from spark_jobs.job.formats import FORMATS, Options, Reading, format_of
from spark_jobs.job.json_files import read_json
from spark_jobs.job.table_logs import check_no_log

TABLE = "table:"


def read_sources(
    spark: SparkSession, sources: Sequence[str], reading: Reading, needs: Needs
) -> list[DataFrame]:
    """Each source is a path, a URI, or "table:" and a table's name. All feed one model."""
    with plain_spark_errors():
        paths = [source for source in sources if not source.startswith(TABLE)]
        formats = {path: _format(spark, path, reading) for path in paths}
        reading.check_used(set(formats.values()))
        sparse = [path for path in paths if formats[path] == "libsvm"]
        frames = _read_libsvm(spark, sparse, reading.options_for("libsvm"), needs.width)
        for path, format in formats.items():
            if format != "libsvm":
                frames[path] = _read(spark, path, format, reading.options_for(format), needs)
        return [
            frames[source] if source in frames else spark.read.table(source.removeprefix(TABLE))
            for source in sources
        ]


def list_files(spark: SparkSession, path: str, options: Options) -> list[str] | None:
    """The files that Spark would read there. None if there is no such path."""
    try:
        with plain_spark_errors():
            return spark.read.format("binaryFile").options(**options).load(path).inputFiles()
    except DataError as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise


def _format(spark: SparkSession, path: str, reading: Reading) -> str:
    files = list_files(spark, path, reading.listing())
    if files is None:
        raise DataError(f"cannot read {path!r}: the path does not exist")
    check_no_log(spark, path, files)
    if not files:
        raise DataError(
            f"{path} has no file to read. Spark passes over names that begin with '.' or '_', and "
            "over folders unless the option recursiveFileLookup is true"
        )
    found = {format: file for file in files if (format := format_of(file))}
    if len(found) > 1:
        names = " and ".join(sorted(file.rpartition("/")[2] for file in found.values()))
        raise SettingsError(
            f"{path} holds files of several formats, such as {names}: choose with a pattern, as "
            f"in {path.rstrip('/')}/*.{min(found)}"
        )
    return reading.format or next(iter(found), None) or format_of(path) or "parquet"


def _read(spark: SparkSession, path: str, format: str, options: Options, needs: Needs) -> DataFrame:
    if format in ("csv", "json"):
        return (read_csv if format == "csv" else read_json)(spark, path, options, needs)
    try:
        with plain_spark_errors():
            return spark.read.format(format).options(**options).load(path)
    except DataError as error:
        if not re.search("CANNOT_READ_FILE_FOOTER|is not a Parquet file", str(error)):
            raise
        raise DataError(
            f"{path} is damaged, or is not {format} data. If it is another of "
            f"{', '.join(FORMATS)}, name its format"
        ) from None


def _read_libsvm(
    spark: SparkSession, paths: Sequence[str], options: Options, width: int | None
) -> dict[str, DataFrame]:
    """A file shows only its highest index, so all are read at one width: the model's, if known."""
    options = dict(options)
    if stated := options.pop("numFeatures", None):
        if not stated.isdecimal():
            raise SettingsError(f"numFeatures must be a whole number, not {stated!r}")
        width = int(stated)

    def read(path: str, **more: int) -> DataFrame:
        return spark.read.format("libsvm").options(**options, **more).load(path)

    highest = {path: read(path).schema["features"].metadata["numFeatures"] for path in paths}
    for path, index in highest.items():
        if width is not None and index > width:
            limit = "numFeatures is" if stated else "the model takes"
            raise DataError(f"{path} has a feature of index {index}, but {limit} {width}")
    return {path: read(path, numFeatures=width or max(highest.values())) for path in paths}
