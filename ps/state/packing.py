"""Nested containers of tensors and plain values as safetensors bytes, with no pickle."""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ps.errors import SettingsError, StorageError
from ps.messages import Payload


def pack(tree: Any) -> bytes:
    """The tensor `tree` holds the structure as JSON; the others are numbered as they are met."""
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()

    def strip(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            key = str(len(tensors))
            tensors[key] = tensor.clone() if storage in seen else tensor  # it refuses aliases
            seen.add(storage)
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[strip(k), strip(v)] for k, v in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [strip(item) for item in value]}
        if isinstance(value, list):
            return [strip(item) for item in value]
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise SettingsError(
            f"cannot store a {type(value).__name__}: the state of optimizers and metrics may "
            "hold only tensors, numbers, strings, lists, tuples and dicts"
        )

    structure = bytearray(json.dumps(strip(tree)).encode())
    tensors["tree"] = torch.frombuffer(structure, dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def unpack(packed: Payload) -> Any:
    def rebuild(node: dict[str, Any]) -> Any:
        if "tensor" in node:
            return tensors[node["tensor"]]
        return tuple(node["tuple"]) if "tuple" in node else dict(node["dict"])

    try:
        tensors = safetensors.torch.load(bytes(packed))
        return json.loads(tensors["tree"].numpy().tobytes(), object_hook=rebuild)
    except Exception as error:
        raise StorageError(f"unreadable state: {error!r}") from None
