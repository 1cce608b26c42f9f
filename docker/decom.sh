#!/bin/sh
# With spark.decommission.enabled, Kubernetes runs this before it stops an executor's pod. The signal
# has Spark decommission the executor, and the pod is kept for as long as this script lasts.
set -eu
executor=$(pgrep --oldest --exact java)
kill -s PWR "$executor"
exec tail --pid="$executor" --follow /dev/null
