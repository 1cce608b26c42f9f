"""Some rows of a table: finding the distinct ones, adding them up, and putting them in a frame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ps.messages import Payload
from ps.plan.model import Table
from ps.tensors.convert import dtype_of, raw, to_device

Ids = NDArray[np.int64]


class Rows(NamedTuple):
    ids: Ids  # distinct
    values: Tensor


Gradients = list[Rows]  # one owner's, by table
Values = Tensor | Gradients  # of a shard


class IdGroups(NamedTuple):
    """Equal ids brought together. Each group keeps the order in which its members came."""

    ids: Ids  # distinct, and ascending
    order: Ids  # the places of the given ids, group after group
    starts: Ids  # of each group in `order`

    @classmethod
    def of(cls, ids: Ids) -> "IdGroups":
        # A sort of ids with their places attached is several times as fast as `argsort`.
        shift, places = len(ids).bit_length(), np.arange(len(ids))
        low = (1 << shift) - 1
        if not int(ids.view(np.uint64).max(initial=0)) >> (63 - shift):
            packed = np.sort(ids << shift | places)
            order, ordered = packed & low, packed >> shift
        else:  # hashes, which their high bits nearly always tell apart
            ordered = ids[order := np.sort(ids & ~low | places) & low]
            if (ordered[1:] < ordered[:-1]).any():
                ordered = ids[order := np.argsort(ids, kind="stable")]
        first = np.ones(len(ids), bool)
        np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
        starts = np.flatnonzero(first)
        return cls(ordered[starts], order, starts)

    def sizes(self) -> Ids:
        return np.diff(self.starts, append=len(self.order))

    def inverse(self) -> Ids:
        """The group of each given id."""
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.repeat(np.arange(len(self.ids)), self.sizes())
        return inverse

    def sum(self, values: Tensor, factors: Tensor | None = None) -> Tensor:
        """Sums each group's `values`, each times its factor."""
        order, starts = (
            to_device(torch.from_numpy(a), values.device) for a in (self.order, self.starts)
        )
        factors = None if factors is None else factors[order]
        return F.embedding_bag(order, values, starts, mode="sum", per_sample_weights=factors)


def add_up(parts: Sequence[Rows], factors: Sequence[float] | None = None) -> Rows:
    if len(parts) == 1 and not factors:
        return parts[0]
    groups = IdGroups.of(np.concatenate([part.ids for part in parts]))
    values = torch.cat([part.values for part in parts])
    each = np.repeat(factors, [len(part.ids) for part in parts]) if factors else None
    scales = None if each is None else torch.from_numpy(each).to(values)
    return Rows(groups.ids, groups.sum(values, scales))


def from_payload(payload: Payload, table: Table, *shape: int) -> Tensor:
    dtype = dtype_of(table.dtype)
    flat = torch.frombuffer(payload, dtype=dtype) if len(payload) else torch.empty(0, dtype=dtype)
    return flat.view(shape)


def pack_rows(tables: Sequence[Rows]) -> Payload:
    """Serialises rows: each table's count, then their ids, then values, widest type first."""
    counts = np.array([len(rows.ids) for rows in tables], np.int64)
    values = sorted((rows.values for rows in tables), key=lambda each: -each.element_size())
    parts = [counts.data, *(rows.ids.data for rows in tables), *map(raw, values)]
    return b"".join(parts)


def unpack_rows(payload: Payload, tables: Sequence[Table], with_state: bool = False) -> list[Rows]:
    """Reverses `pack_rows`. `with_state` rows hold their optimizer state too."""
    counts = np.frombuffer(payload, np.int64, len(tables))
    ids = np.frombuffer(payload, np.int64, counts.sum(), counts.nbytes)
    rest, values = memoryview(payload)[counts.nbytes + ids.nbytes :], {}
    for i, table in sorted(enumerate(tables), key=lambda item: -item[1].itemsize):
        size = counts[i] * (table.row_bytes if with_state else table.width * table.itemsize)
        shape = (table.planes, table.width) if with_state else (table.width,)
        values[i], rest = from_payload(rest[:size], table, int(counts[i]), *shape), rest[size:]
    ends = counts.cumsum()
    return [Rows(ids[end - counts[i] : end], values[i]) for i, end in enumerate(ends)]
