"""The Hadoop settings of the running Spark session, which say what some URIs mean."""

import sys
from typing import Any


def hadoop_settings(session: Any) -> Any:
    """The JVM's `Configuration`, as Spark's readers get it."""
    return session._jsparkSession.sessionState().newHadoopConf()


def hadoop_setting(name: str) -> str | None:
    """None if it is not set, or if no session runs in this process."""
    sql: Any = sys.modules.get("pyspark.sql")
    session = sql and sql.SparkSession._instantiatedSession
    if not session or not session._sc._jsc:
        return None
    value: str | None = hadoop_settings(session).get(name)
    return value
