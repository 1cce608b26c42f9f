"""The plan and its parts."""

import math
from collections.abc import Iterator

from msgspec import Struct


class Parameter(Struct, frozen=True):
    """One trained tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    divisible: bool  # its optimizer treats each element alone, so slices may live apart

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout(Struct, frozen=True):
    """The trained tensors, in the model's order. Frozen ones are not here, and never travel."""

    parameters: tuple[Parameter, ...]
    single_owner: bool = False  # the optimizer may look across tensors

    @property
    def bytes(self) -> int:
        return sum(p.size * p.itemsize for p in self.parameters)


class Piece(Struct, frozen=True, array_like=True):
    """Elements `start:stop` of a flattened parameter, which is named by its place in the layout."""

    parameter: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Shard(Struct, frozen=True):
    """Pieces of one dtype that travel together, end to end in one frame."""

    owner: int
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Plan(Struct, frozen=True):
    """The mesh, by rank. It holds no address, so replacing a node does not change it."""

    layout: Layout
    workers: int
    shards: tuple[Shard, ...]

    @property
    def nodes(self) -> int:
        return self.workers

    def owned(self, rank: int) -> Iterator[tuple[int, Shard]]:
        return ((i, shard) for i, shard in enumerate(self.shards) if shard.owner == rank)

    def dtype(self, shard: int) -> str:
        return self.layout.parameters[self.shards[shard].pieces[0].parameter].dtype
