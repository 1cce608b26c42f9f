import os

import pytest

from tests.support.spark import ENVIRONMENT
from tests.support.standalone import standalone


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    os.environ.update(ENVIRONMENT)
    builder = SparkSession.builder.master("local[4]").config(
        map={
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "4",
            "spark.default.parallelism": "2",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
            "spark.log.level": "OFF",
        }
    )
    with builder.getOrCreate() as session:
        yield session


@pytest.fixture
def cluster(tmp_path):
    """A standalone master, and three hosts for workers. It never gives up on one by itself."""
    try:
        with standalone(tmp_path, hosts=3, settings=["spark.worker.timeout=1000"]) as made:
            yield made
    except PermissionError as error:
        pytest.skip(str(error))
