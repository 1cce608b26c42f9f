"""`spark-submit [options] spark_jobs/train.py job.toml [--set table.key=value]...`"""

import os
import sys


def submit(command: str) -> None:
    # Python put this script's directory first, where our modules would shadow the user's.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    try:
        from spark_jobs.cli import main
    except ImportError as error:
        sys.exit(
            f"psmesh: {sys.executable} lacks {error.name}: install psmesh there, or point "
            "PYSPARK_PYTHON at an interpreter that has it"
        )
    main([command, *sys.argv[1:]])


if __name__ == "__main__":
    submit("train")
