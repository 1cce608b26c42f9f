"""`python -m tests.gpu` runs the GPU tests and then the benchmark, in under 8 minutes. It needs no
Spark, `make` or network. With `--simulated` it runs the tests alone, on the simulated device.

Other arguments go to pytest.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build/gpu-wheels"
SECONDS = 450
NEEDED = "cloudpickle msgspec numba numpy psutil pyarrow pytest safetensors torch".split()  # noqa: SIM905


def python(*arguments, path):
    paths = os.pathsep.join(filter(None, [str(path), str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": paths}
    if status := subprocess.call(command, cwd=ROOT, env=environment):
        sys.exit(status)


def unpack_missing(folder):
    for name in NEEDED:
        if importlib.util.find_spec(name):
            continue
        if not (wheel := next(WHEELS.glob(f"{name}-*.whl"), None)):
            sys.exit(f"{name} is missing: install it, or bring it along with `make gpu-wheels`")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def on_real_gpu(options):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as packages:
        unpack_missing(packages)
        check = "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
        python("-c", check, path=packages)
        tests = ["tests/gpu/test_training.py", "tests/unit/test_codecs.py"]
        python("-m", "pytest", *tests, "-m", "cuda", *options, path=packages)
        left = SECONDS - (time.monotonic() - began)
        python("-m", "benchmarks.gpu", f"--seconds={left:.0f}", path=packages)


def on_simulated_gpu(options):
    device = ROOT / "tests/gpu/simulated"
    python("-c", "import torch", path=device)  # which compiles it
    tests = ["tests/gpu", "tests/unit/test_codecs.py"]
    python("-m", "pytest", *tests, "-m", "cuda", *options, path=device)


if __name__ == "__main__":
    given = [argument for argument in sys.argv[1:] if argument != "--simulated"]
    (on_simulated_gpu if "--simulated" in sys.argv else on_real_gpu)(given)
