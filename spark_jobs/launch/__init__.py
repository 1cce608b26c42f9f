"""Running the mesh's nodes as Spark tasks."""

from ps.state.locations import use_hadoop_settings
from spark_jobs.spark_internals import hadoop_setting

use_hadoop_settings(hadoop_setting)
