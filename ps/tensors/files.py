"""Tensors that live in files, and are read and written a piece at a time."""

import json
import math
import mmap
import struct
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import safetensors.torch
import torch
from torch import Tensor

from ps.errors import StorageError
from ps.messages import Payload
from ps.tensors.convert import raw

PIECE_BYTES = 16 << 20

_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_METADATA = {"format": "pt"}
_LENGTH = struct.Struct("<Q")
# Without it, Linux refuses to map a file that is larger than memory for private writes.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_SPILLED: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # by address


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Whole rows at a time. A spilled tensor gives back the memory that reading it took."""
    tensor = torch.atleast_1d(tensor.detach())
    mapping = _SPILLED.get(tensor.data_ptr())
    for piece in tensor.split(max(1, PIECE_BYTES * len(tensor) // max(1, tensor.nbytes))):
        yield piece
        if mapping:
            mapping.madvise(mmap.MADV_DONTNEED)


def spill(
    rows: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype, directory: str | None
) -> Tensor:
    """A tensor in a file with no name, which goes when the tensor does."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(map(raw, rows))
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise StorageError(f"cannot write a table to {directory or 'TMPDIR'}: {error}") from None
    tensor = torch.frombuffer(mapping, dtype=dtype).view(*shape)
    _SPILLED[tensor.data_ptr()] = mapping
    return tensor


def stream_safetensors(tensors: Mapping[str, Tensor]) -> Iterator[Payload]:
    """The bytes of a safetensors file, in pieces. Tensors may share memory, and have any layout."""
    if sum(tensor.nbytes for tensor in tensors.values()) > PIECE_BYTES:
        yield from stream_without_copies(tensors)
        return
    _check_types(tensors)
    apart, seen = {}, set()  # the library refuses tensors that share memory
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    yield safetensors.torch.save(apart, _METADATA)


def _check_types(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _TYPES.values():
            raise StorageError(f"{name} cannot be saved: safetensors has no {tensor.dtype}")


def stream_without_copies(tensors: Mapping[str, Tensor]) -> Iterator[Payload]:
    """The library copies tensors that share memory, and builds the whole file in memory. For
    snapshots, whose slices all do, that takes eight times as long."""
    _check_types(tensors)
    names = {dtype: name for name, dtype in _TYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # for alignment
    header: dict[str, object] = {"__metadata__": _METADATA}
    end = 0
    for name, tensor in ordered:
        span = end, (end := end + tensor.nbytes)
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield _LENGTH.pack(len(text)) + text
    for _, tensor in ordered:
        yield from map(raw, pieces(tensor))


def map_safetensors(file: IO[bytes]) -> dict[str, Tensor]:
    """Of a file that is known to be whole. Writing to the tensors leaves it as it is."""
    return view_safetensors(mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE))


def view_safetensors(data: mmap.mmap | bytearray) -> dict[str, Tensor]:
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    header = json.loads(data[_LENGTH.size : start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        dtype, shape = _TYPES[entry["dtype"]], entry["shape"]
        offset, count = start + entry["data_offsets"][0], math.prod(shape)
        tensors[name] = (
            torch.frombuffer(data, dtype=dtype, count=count, offset=offset).view(shape)
            if count
            else torch.empty(shape, dtype=dtype)
        )
    return tensors
