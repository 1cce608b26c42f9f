"""Sending the user's code from the driver to other processes."""

import copyreg
import hashlib
import io
import marshal
import os
import site
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import CodeType
from typing import IO, Any

import cloudpickle
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ps.errors import SettingsError, StorageError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle leaves out the name of a function's file, which tracebacks need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # A parametrized layer refuses pickling for its made-up class, which we can send whole.
        if isinstance(value, nn.Module) and is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def pickle_code(value: object) -> bytes:
    pickled = io.BytesIO()
    dump_code(value, pickled)
    return pickled.getvalue()


def dump_code(value: object, file: IO[bytes]) -> None:
    try:
        _Pickler(file).dump(value)
    except OSError as error:
        raise StorageError(f"cannot write the model to TMPDIR: {error}") from None
    except Exception as error:
        raise SettingsError(
            "the model, loss, optimizer, scheduler, collate or a metric refers to something that "
            f"cannot be sent to executors: {error}"
        ) from None


def path_of(file: IO[bytes]) -> str:
    """A path by which this user's other processes on this host may open a file with no name."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def open_copy(paths: Sequence[str], sha256: str) -> IO[bytes] | None:
    """The first file with that checksum. In another container, a path leads anywhere or nowhere."""
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                stack.pop_all()
                return file
    return None


def module_path() -> tuple[str, ...]:
    """Where this process finds the user's own modules, as opposed to installed ones."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    entries = (os.path.abspath(entry) for entry in sys.path)
    return tuple(entry for entry in entries if not entry.startswith(tuple(installed)))


def unpickle_code(pickled: bytes | memoryview, path: Sequence[str]) -> Any:
    """`path` is the driver's `module_path`, which helps on its host and on shared storage."""
    sys.path.extend(entry for entry in path if entry not in sys.path and os.path.exists(entry))
    try:
        return cloudpickle.loads(pickled)
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"the module {error.name!r} is missing on this executor. Install it there, or ship "
            "it as a .py or a .zip, with --py-files, `SparkContext.addPyFile` or, over Spark "
            "Connect, `spark.addArtifact(path, pyfile=True)`"
        ) from None
