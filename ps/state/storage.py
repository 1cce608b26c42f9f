"""A folder on any file system that `pyarrow.fs` knows."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import pyarrow as pa
from pyarrow import fs

from ps.errors import SettingsError, StorageError
from ps.messages import Payload


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem = field(compare=False)
    path: str
    label: str  # for messages: without the credentials and options that a URI may hold

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
            raise SettingsError(f"expected a path or a URI, not {location!r}")
        scheme, is_uri, _ = text.partition("://")
        if not is_uri:
            path = os.path.abspath(os.path.expanduser(text))
            return cls(fs.LocalFileSystem(), path, path)
        try:
            system, path = fs.FileSystem.from_uri(text)
        except (OSError, pa.ArrowException) as error:
            why = str(error).replace(text, "it")
            raise SettingsError(f"cannot use this {scheme}:// URI: {why}") from None
        return cls(system, path.rstrip("/"), f"{scheme}://{path.rstrip('/')}")

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.system, f"{self.path}/{name}", f"{self.label}/{name}")

    def __str__(self) -> str:
        return self.label

    @property
    def local_path(self) -> str | None:
        return self.path if self.system.type_name == "local" else None

    def names(self) -> list[str]:
        with self._failing("list"):
            found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in found)

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        with (
            (self / name)._failing("read"),
            suppress(FileNotFoundError),
            self.system.open_input_file(f"{self.path}/{name}") as file,
        ):
            data: bytes = file.read()
            return data
        return None

    def stream(self, name: str) -> Iterator[bytes]:
        with (
            (self / name)._failing("read"),
            self.system.open_input_file(f"{self.path}/{name}") as file,
        ):
            yield from iter(lambda: file.read(16 << 20), b"")

    def write(self, name: str, data: Payload | Iterator[Payload], *, durable: bool = True) -> None:
        """All or nothing: a reader finds the old file or the new one."""
        target = f"{self.path}/{name}"
        with (self / name)._failing("write"):
            if self.system.type_name in _OBJECT_STORES:
                self._put(target, data)
                return
            self.system.create_dir(self.path)
            draft = f"{self.path}/.{name}.{secrets.token_hex(4)}"
            try:
                self._put(draft, data)
                self._sync(draft, durable)
                self.system.move(draft, target)
                self._sync(self.path, durable)
            except OSError:
                with suppress(OSError):
                    self.system.delete_file(draft)
                raise

    def delete(self, name: str) -> None:
        """A file or a whole folder, if it exists."""
        path = f"{self.path}/{name}"
        with (self / name)._failing("delete"), suppress(FileNotFoundError):
            is_file = self.system.get_file_info(path).is_file
            (self.system.delete_file if is_file else self.system.delete_dir)(path)

    def move(self, name: str, to: "Folder") -> None:
        source, target = self / name, to / name
        with source._failing("move"):
            self.system.create_dir(to.path)
            is_file = self.system.get_file_info(source.path).is_file
            if is_file or self.system.type_name not in _OBJECT_STORES:
                self.system.move(source.path, target.path)
                return
        for child in source.names():
            source.move(child, target)
        self.delete(name)

    def _put(self, path: str, data: Payload | Iterator[Payload]) -> None:
        with self.system.open_output_stream(path, compression=None) as file:
            file.writelines(data if isinstance(data, Iterator) else [data])

    def _sync(self, path: str, durable: bool) -> None:
        if durable and self.local_path:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"cannot {verb} {self}: {error}") from None


_OBJECT_STORES = ("s3", "gcs")  # an object appears whole, and there is no rename
