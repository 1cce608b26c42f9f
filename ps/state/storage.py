"""A folder on any file system that `pyarrow.fs` knows."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from ps.errors import StorageError
from ps.messages import Payload
from ps.state.locations import open_location
from ps.state.timeouts import StorageCall, Timeouts
from ps.tensors.mapped import LARGE_BYTES, PIECE_BYTES, gather, in_pieces, map_file

T = TypeVar("T")

_OBJECT_STORES = ("s3", "gcs", "abfs")  # an object appears whole, and there may be no rename


@dataclass(frozen=True)
class Folder:
    """A local or remote folder. Methods raise `StorageError` if storage fails or hangs."""

    system: fs.FileSystem = field(compare=False)
    path: str
    label: str  # for messages: without the credentials and options that a URI may hold
    timeouts: Timeouts = field(compare=False, default_factory=Timeouts)  # shared with subfolders

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        return cls(*open_location(location))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path}/{name}", label=f"{self.label}/{name}")

    @property
    def parent(self) -> "Folder":
        return replace(self, path=self.path.rpartition("/")[0], label=self.label.rpartition("/")[0])

    def __str__(self) -> str:
        return self.label

    @property
    def local_path(self) -> str | None:
        return self.path if self.system.type_name == "local" else None

    def names(self) -> list[str]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        found = self._call("list", lambda _: self.system.get_file_info(selector))
        return sorted(info.base_name for info in found)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        target = self / name

        def read(call: StorageCall) -> bytes | None:
            with suppress(FileNotFoundError), self.system.open_input_file(target.path) as file:
                call.expect(file.size())
                data: bytes = file.read()
                return data
            return None

        return target._call("read", read)

    def map(self, name: str) -> Payload | None:
        """Like `read`, but a large file is mapped: a remote one after it is copied here."""
        target = self / name
        found = target._call("read", lambda _: self.system.get_file_info(target.path))
        if (found.size or 0) <= LARGE_BYTES:
            return self.read(name)
        try:
            if not target.local_path:
                return gather(self.stream(name))
            with open(target.local_path, "rb") as file:
                return map_file(file)
        except OSError as error:
            raise StorageError(f"cannot map {target}: {error}") from None

    def stream(self, name: str) -> Iterator[bytes]:
        target, place = self / name, 0
        # Not closed here, as that would wait for a read that hangs. It closes when it is freed.
        file = target._call("read", lambda _: self.system.open_input_file(target.path))

        def read(call: StorageCall) -> bytes:
            call.expect(size := min(PIECE_BYTES, file.size() - place))
            return file.read_at(size, place) if size > 0 else b""

        while piece := target._call("read", read):
            place += len(piece)
            yield piece

    def write(self, name: str, data: Payload | Iterator[Payload], *, durable: bool = True) -> None:
        """Writes a file atomically: a reader finds the old file or the new one."""

        def write(call: StorageCall) -> None:
            if self.system.type_name in _OBJECT_STORES:
                whole = gather(_expecting(data, call)) if isinstance(data, Iterator) else data
                self._upload(name, whole, call)
            else:
                pieces = data if isinstance(data, Iterator) else in_pieces(data)
                self._write_and_rename(name, pieces, durable, call)

        (self / name)._call("write", write, repeatable=not isinstance(data, Iterator))

    def append(self, name: str, data: bytes) -> None:
        """Adds all of `data` to a local file, or none of it."""

        def append(_: StorageCall) -> None:
            size = os.path.getsize(path := f"{self.path}/{name}")
            try:
                with open(path, "ab") as file:
                    file.write(data)
            except OSError:
                os.truncate(path, size)
                raise

        (self / name)._call("write", append, repeatable=False)

    def delete(self, name: str) -> None:
        """Deletes a file or a whole folder, if it exists."""
        target = self / name

        def delete(call: StorageCall) -> None:
            with suppress(FileNotFoundError):
                is_file = self.system.get_file_info(target.path).is_file
                call.expect()
                (self.system.delete_file if is_file else self.system.delete_dir)(target.path)

        target._call("delete", delete)

    def move(self, name: str, to: "Folder") -> None:
        source, target = self / name, to / name

        def rename(call: StorageCall) -> bool:
            self.system.create_dir(to.path)
            found = self.system.get_file_info(source.path)
            call.expect(found.size or 0)
            if self.system.type_name not in _OBJECT_STORES:
                self.system.move(source.path, target.path)
            elif found.is_file:
                self.system.copy_file(source.path, target.path)
                self.system.delete_file(source.path)
            else:
                return False
            return True

        if not source._call("move", rename, repeatable=False):
            for child in source.names():
                source.move(child, target)
            self.delete(name)

    def _upload(self, name: str, data: Payload, call: StorageCall) -> None:
        """Writes an object in one go. pyarrow commits on close and cannot abort, so nothing may
        raise while the stream is open: the data is at hand, and this thread gets no signal."""
        call.expect(len(data))
        with self.system.open_output_stream(f"{self.path}/{name}", compression=None) as file:
            for piece in in_pieces(data):
                file.write(piece)

    def _write_and_rename(
        self, name: str, pieces: Iterable[Payload], durable: bool, call: StorageCall
    ) -> None:
        self.system.create_dir(self.path)
        draft = f"{self.path}/.{name}.{secrets.token_hex(4)}"
        try:
            with self.system.open_output_stream(draft, compression=None) as file:
                for piece in pieces:
                    call.expect(len(piece))
                    file.write(piece)
                call.expect(file.tell())
            self._sync(draft, durable)
            call.expect()
            self.system.move(draft, f"{self.path}/{name}")
        except BaseException:
            with suppress(OSError):
                self.system.delete_file(draft)
            raise
        self._sync(self.path, durable)

    def _sync(self, path: str, durable: bool) -> None:
        if durable and self.local_path:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _call(self, verb: str, work: Callable[[StorageCall], T], *, repeatable: bool = True) -> T:
        try:
            return self.timeouts.run(f"{verb} {self}", work, repeatable=repeatable)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"cannot {verb} {self}: {error}") from None


def _expecting(pieces: Iterable[Payload], call: StorageCall) -> Iterator[Payload]:
    for piece in pieces:
        call.expect(len(piece))
        yield piece
