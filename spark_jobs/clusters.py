"""Finds the `Cluster` of a Spark session."""

from typing import Any

from spark_jobs.failures import plain_spark_errors
from spark_jobs.launch.classic import ClassicCluster
from spark_jobs.launch.cluster import Cluster, is_connect


def cluster_of(session: Any) -> Cluster:
    with plain_spark_errors():
        if not is_connect(session):
            return ClassicCluster(session)
        from spark_jobs.connect.cluster import ConnectCluster

        return ConnectCluster(session)
