"""Moves tables between the driver and their owners, a block of rows at a time, in order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ps.messages import Fill, Payload, Read
from ps.plan.model import Layout, Plan
from ps.tables.rows import from_payload
from ps.tensors.convert import dtype_of, raw
from ps.tensors.files import pieces

BLOCK_BYTES = 16 << 20


class Block(NamedTuple):
    table: int
    start: int
    values: Tensor  # (rows, planes, width); with no optimizer state yet, there is one plane


class Span(NamedTuple):
    """Where a block lies in its table."""

    table: int
    start: int
    stop: int

    def share(self, index: int, owners: int) -> tuple[int, int]:
        """The rows of this span that the `index`-th owner holds, in its own numbering."""
        return -((index - self.start) // owners), -((index - self.stop) // owners)


def spans(layout: Layout) -> Iterator[Span]:
    for index, table in enumerate(layout.tables):
        stride = max(1, BLOCK_BYTES // table.row_bytes)
        for start in range(0, table.rows, stride):
            yield Span(index, start, min(start + stride, table.rows))


def first_blocks(layout: Layout, weights: Mapping[str, Tensor]) -> Iterator[Block]:
    """The initial blocks of the tables whose values are in `weights`."""
    for index, table in enumerate(layout.tables):
        start = 0
        for values in pieces(weights[table.name]) if table.name in weights else ():
            yield Block(index, start, values[:, None])
            start += len(values)


def deal(blocks: Iterable[Block], plan: Plan) -> Iterator[dict[int, tuple[Fill, Payload]]]:
    """Splits each block into the message and payload for each owner."""
    count = len(plan.table_owners)
    for table, start, values in blocks:
        span = Span(table, start, start + len(values))
        yield {
            owner: (
                Fill(table, span.share(i, count)[0], values.shape[1]),
                raw(values[(i - start) % count :: count]),
            )
            for i, owner in enumerate(plan.table_owners)
        }


def requests(snapshot: int, span: Span, plan: Plan) -> dict[int, Read]:
    count = len(plan.table_owners)
    return {
        owner: Read(snapshot, owner, span.table, *span.share(i, count))
        for i, owner in enumerate(plan.table_owners)
    }


def stitch(span: Span, answers: Mapping[int, Payload], plan: Plan) -> Tensor:
    table, count = plan.layout.tables[span.table], len(plan.table_owners)
    shape = span.stop - span.start, table.planes, table.width
    block = torch.empty(shape, dtype=dtype_of(table.dtype))
    for i, owner in enumerate(plan.table_owners):
        rows = block[(i - span.start) % count :: count]
        rows.copy_(from_payload(answers[owner], table, *rows.shape))
    return block
