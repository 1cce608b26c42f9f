"""The Hadoop settings of the running Spark session, which say what some URIs mean."""

import sys
from typing import Any


def hadoop_setting(name: str) -> str | None:
    """None if it is not set, or if no session runs in this process."""
    sql: Any = sys.modules.get("pyspark.sql")
    session = sql and sql.SparkSession._instantiatedSession
    if not session or not session._sc._jsc:
        return None
    value: str | None = session._jsparkSession.sessionState().newHadoopConf().get(name)
    return value
