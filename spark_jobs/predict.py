"""`spark-submit [options] spark_jobs/predict.py MODEL INPUT OUTPUT [--option name=value]...`"""

import os
import runpy

if __name__ == "__main__":
    # By its path, since psmesh may be missing from this Python, and train.py then says so.
    script = os.path.join(os.path.dirname(os.path.realpath(__file__)), "train.py")
    runpy.run_path(script)["submit"]("predict")
