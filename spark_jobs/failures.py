"""Turns Spark's errors into psmesh's, without the JVM's stack traces."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException

from ps import ClusterError, DataError, MeshError, SettingsError

_TRACEBACK = "Traceback (most recent call last):"
_OUR_MODULES = r"No module named '(ps|spark_jobs|torch|pyarrow|pandas|numpy|msgspec|safetensors)\b"
_TRANSIENT = (
    "ExecutorLostFailure", "exited unexpectedly", "FetchFailed", "indeterminate", "TaskResultLost",
    "Connection reset", "Broken pipe", "EOFException", "cannot reach the driver", "cannot rollback",
)  # fmt: skip


def summary(error: Exception) -> str:
    """The Python traceback inside the error if it has one, else the lines that name causes."""
    text = _text(error)
    if _TRACEBACK in text:
        python = text[text.index(_TRACEBACK) :]
        return re.split(r"\n\s+at [\w.$/]+\(|\nDriver stacktrace|\nJVM stack", python)[0].rstrip()
    first, *rest = text.strip().splitlines() or [type(error).__name__]
    causes = [line for line in rest if line.startswith("Caused by: ")]
    return " ".join([first, *causes[-1:]])


def is_transient(error: Exception) -> bool:
    """Did the cluster fail, rather than the user's code, so that a retry may succeed?"""
    return any(sign in _text(error) for sign in _TRANSIENT)


def translate(error: Exception) -> MeshError:
    if isinstance(error, Py4JError) and not isinstance(error, Py4JJavaError):
        return ClusterError("Spark's JVM is gone")
    text = summary(error)
    if missing := re.search(_OUR_MODULES, text):
        return ClusterError(
            f"the executors' Python cannot import {missing[1]}: install psmesh there, and point "
            "PYSPARK_PYTHON at that interpreter"
        )
    if scheme := re.search(r'No FileSystem for scheme:? "?(\w+)', text):
        return SettingsError(
            f"Spark has no file system for the scheme {scheme[1]!r}: correct it (S3's is s3a), or "
            "add its connector with --packages"
        )
    if differing := re.search(r"Python in worker has different version.*?in driver:? \S*\d", text):
        return ClusterError(
            f"{differing[0]}: point PYSPARK_PYTHON at an environment like the driver's"
        )
    if _TRACEBACK not in text and re.search(r"Job \d+ cancelled|SparkContext", text):
        return ClusterError(f"Spark stopped the job: {text}")
    return (ClusterError if is_transient(error) else DataError)(f"a Spark job failed: {text}")


@contextmanager
def plain_spark_errors() -> Iterator[None]:
    try:
        yield
    except (Py4JError, PySparkException) as error:
        raise translate(error) from None


def _text(error: Exception) -> str:
    try:
        text = str(error)
    except Exception:  # describing a Java exception takes a JVM, which may be gone
        return type(error).__name__
    return re.sub(r"^An error occurred while calling .*\n: (org\.apache\.spark\.\w+: )?", "", text)
