"""Compiles the simulated device on first use, once for each version of its source and of torch."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "simulated-gpu"


def library_path():
    torch = Path(PathFinder.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(
            f"the simulated GPU needs torch's CPU build: {sys.executable} -m pip install "
            "--force-reinstall --no-deps --constraint constraints.txt torch "
            "--index-url https://download.pytorch.org/whl/cpu"
        )
    sources = [torch / "version.py", *sorted(HERE.glob("*.h")), HERE / "device.cpp"]
    digest = hashlib.sha256(b"".join([bytes(torch), *map(Path.read_bytes, sources)]))
    library = CACHE / f"{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(torch, draft := library.with_suffix(".draft"))
            draft.rename(library)
    return library


def _compile(torch, target):
    if not shutil.which("g++"):
        sys.exit("the simulated GPU needs g++ 12 or later: sudo apt-get install g++")
    print("compiling the simulated GPU", file=sys.stderr)
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", *options, HERE / "device.cpp", "-o", target, *linking], check=True)
