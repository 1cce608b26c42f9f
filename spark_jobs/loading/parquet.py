"""Reads Parquet files with pyarrow, which spares the JVM turning columns into rows and back.

The driver takes the files from Spark's own plan, and only if that is a plain scan. A task that
finds a file other than the plan describes raises `Doubt`, and Spark then reads the rows itself.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ps import SettingsError
from ps.state.locations import open_location
from spark_jobs.columns.names import VALIDATION
from spark_jobs.loading.blocks import Doubt, cut_blocks, task_cores
from spark_jobs.spark_internals import FileSplit

_SCHEMES = ("file", "s3a", "hdfs")
_READ_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
_LEAST_COLUMN_BYTES = 16 << 10  # of a batch, since each column has a fixed cost


@dataclass(frozen=True)
class Files:
    """Opens files by the URIs that Spark has for them."""

    systems: dict[str, tuple[Any, str, str]]  # by scheme and host, as `open_location` gives them

    @classmethod
    def of(cls, uris: Iterable[str]) -> "Files | None":
        """None if pyarrow lacks one of the file systems."""
        roots = {_parts(uri)[0] for uri in uris}
        if not all(root.partition(":")[0] in _SCHEMES for root in roots):
            return None
        try:
            return cls({root: open_location(f"{root}/") for root in roots})
        except SettingsError:
            return None

    def open(self, uri: str) -> Any:
        root, path = _parts(uri)
        return self.systems[root][0].open_input_file(self._path(root, path))

    def stamps(self, uris: Iterable[str]) -> list[tuple[str, int, int]] | None:
        """Each file's path, size and time of change. None if one is not known."""
        parts, stamps = sorted(map(_parts, uris)), []
        try:
            for root, (system, _, _) in sorted(self.systems.items()):
                for each in system.get_file_info(
                    [self._path(root, p) for r, p in parts if r == root]
                ):
                    # A program can set a local file's time of writing back, but not this one.
                    changed = os.stat(each.path).st_ctime_ns if root == "file://" else each.mtime_ns
                    stamps.append((each.path, each.size, changed))
        except (OSError, pa.ArrowException):
            return None
        return stamps if all(time for _, _, time in stamps) else None

    def _path(self, root: str, path: str) -> str:
        return self.systems[root][1].rstrip("/") + path


@dataclass(frozen=True)
class ParquetScan:
    tasks: list[list[FileSplit]]
    files: Files
    stored: pa.Schema  # the columns to read, as Spark has them
    parts: dict[str, tuple[list[str], pa.DataType]]  # by alias: stored columns, and their new type
    validation: bool

    def cut(self, progress: Any, numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields the blocks of the tasks whose `numbers` it is given."""
        return cut_blocks(progress, self._rows([n for b in numbers for n in b[0].to_pylist()]))

    def _rows(self, numbers: list[int]) -> Iterator[pa.RecordBatch]:
        for number in numbers:
            for split in self.tasks[number]:
                try:
                    yield from map(self._convert, self._read(split))
                except (OSError, pa.ArrowException) as error:
                    raise Doubt(f"pyarrow cannot read {split.uri}: {error}") from None

    def _read(self, split: FileSplit) -> Iterator[pa.RecordBatch]:
        with self.files.open(split.uri) as stream:
            if stream.size() != split.file_size:
                raise Doubt(f"{split.uri} has changed since Spark listed it")
            file = pq.ParquetFile(
                stream, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            found = {field.name.lower(): field for field in file.schema_arrow}
            ambiguous = len(found) < len(file.schema_arrow)
            for field in self.stored:
                same = found.get(field.name.lower())
                fits = same and same.name == field.name and _plain(same.type) == _plain(field.type)
                if ambiguous or not fits:
                    raise Doubt(f"{split.uri} does not store {field.name} as {field.type}")
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                if group.num_rows and split.start <= group.column(0).data_page_offset < split.stop:
                    yield from self._read_group(file, number)

    def _read_group(self, file: pq.ParquetFile, number: int) -> Iterator[pa.RecordBatch]:
        group = file.metadata.row_group(number)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        size = max(_BATCH_BYTES, _LEAST_COLUMN_BYTES * len(self.stored))
        rows = group.num_rows * size // max(group.total_byte_size, 4 * values)
        yield from file.iter_batches(max(1, rows), [number], self.stored.names, task_cores() > 1)

    def _convert(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        made = {
            name: _side_by_side([_cast(columns[source], kind) for source in sources])
            for name, (sources, kind) in self.parts.items()
        }
        return pa.record_batch(made | {VALIDATION: pa.array(np.full(len(batch), self.validation))})


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts as Spark does, which rounds to the nearest float. A Vector stays as it is."""
    return (
        column if column.type == kind or pa.types.is_struct(kind) else column.cast(kind, safe=False)
    )


def _side_by_side(columns: list[pa.Array]) -> pa.Array:
    if len(columns) == 1:
        return columns[0]
    nulls = None
    if any(column.null_count for column in columns):
        nulls = np.stack([c.is_null().to_numpy(zero_copy_only=False) for c in columns], 1).ravel()
        columns = [column.fill_null(0) for column in columns]
    values = np.stack([column.to_numpy() for column in columns]).T.ravel()
    bounds = np.arange(0, len(values) + 1, len(columns), dtype=np.int32)
    return pa.ListArray.from_arrays(bounds, pa.array(values, mask=nulls))


def _parts(uri: str) -> tuple[str, str]:
    """A file's scheme with its host, and its path."""
    found = re.fullmatch(r"(\w+):(?://([^/]*))?(.*)", uri, re.S)
    return (f"{found[1]}://{found[2] or ''}", unquote(found[3])) if found else ("", uri)


def _plain(kind: pa.DataType) -> object:
    """The type, less what only Arrow tells apart."""
    if pa.types.is_struct(kind):
        return [(field.name, _plain(field.type)) for field in kind]
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return [_plain(kind.value_type)]
    return str(kind).removeprefix("large_")
