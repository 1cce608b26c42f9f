"""A worker's side of the tables: fetch a batch's distinct rows, and gather their gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ps.plan.model import Plan
from ps.tables.layers import find_tables
from ps.tables.remote import Found, Remote, veil_nested
from ps.tables.rows import Gradients, IdGroups, Ids, Rows, add_up
from ps.tensors.convert import to_device

FetchRows = Callable[[int, Sequence[Ids]], Tensor]  # takes a table, and each owner's row numbers


class Lookups:
    """Serves a model's table lookups from the owners, and collects the rows' gradients.

    With K owners, row i is row i // K of owner i % K, so that popular rows spread evenly. Here a
    row goes by a key that sorts by owner, and then by the owner's number for it.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, rank: int, fetch: FetchRows, device: torch.device
    ) -> None:
        self._fetch = fetch
        self._device = device
        self._owners = len(plan.table_owners)
        # Our own rows go last, so that other servers start while we work on these.
        self._order = sorted(range(self._owners), key=lambda i: plan.table_owners[i] == rank)
        self._spans = [table.share(0, self._owners) for table in plan.layout.tables]
        self._used: list[list[_Lookup]] = [[] for _ in self._spans]  # in this step
        self._nothing = []
        self._hooks = []
        self._weights: list[Remote] = []
        layers = find_tables(model)
        for index, table in enumerate(plan.layout.tables):
            weight = model.get_parameter(table.name)
            assert isinstance(weight, Remote)
            weight.finder = partial(self._find, index)
            self._weights.append(weight)
            empty = torch.empty(0, table.width, dtype=weight.dtype)
            self._nothing.append(Rows(np.empty(0, np.int64), empty))
            self._hooks += [
                layer.register_forward_pre_hook(veil_nested, with_kwargs=True)
                for layer in layers[table.name]
            ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for weight in self._weights:
            weight.finder = None

    def clear(self) -> None:
        for lookups in self._used:
            lookups.clear()

    def leaves(self) -> list[Tensor]:
        """The tensors whose `.grad` is the step's gradient so far."""
        return [lookup.rows for lookups in self._used for lookup in lookups]

    def summed(self) -> list[Tensor]:
        return [rows.values for rows in self._gradients() if rows]

    def by_owner(self) -> Iterator[tuple[int, Gradients, tuple[int, ...]]]:
        """For each owner: its index, its gradients, and the tables that got none at all."""
        gradients = self._gradients()
        unused = tuple(index for index, rows in enumerate(gradients) if rows is None)
        split = []
        for index, rows in enumerate(gradients):
            keys, values = rows or self._nothing[index]
            ids = self._split(index, keys)
            split.append(list(map(Rows, ids, values.cpu().split([len(each) for each in ids]))))
        return ((i, [each[i] for each in split], unused) for i in self._order)

    def _gradients(self) -> list[Rows | None]:
        found = [[rows for each in lookups if (rows := each.gradient())] for lookups in self._used]
        return [add_up(parts) if parts else None for parts in found]

    def _find(self, table: int, ids: Tensor, padding: int | None) -> Found:
        groups = IdGroups.of(self._key(table, ids.cpu().numpy().astype(np.int64, copy=False)))
        rows = to_device(self._fetch(table, self._split(table, groups.ids)), self._device)
        at = np.flatnonzero(groups.ids == (-1 if padding is None else self._key(table, padding)))
        lookup = _Lookup(groups, rows, int(at[0]) if len(at) else None)
        if torch.is_grad_enabled():
            rows.requires_grad_()
            self._used[table].append(lookup)
        return lookup

    def _key(self, table: int, ids: Any) -> Any:
        number = ids // self._owners
        return (ids - number * self._owners) * self._spans[table] + number

    def _split(self, table: int, keys: Ids) -> list[Ids]:
        firsts = np.arange(self._owners + 1) * self._spans[table]
        edges = keys.searchsorted(firsts)
        return [keys[edges[i] : edges[i + 1]] - firsts[i] for i in range(self._owners)]


class _Lookup:
    def __init__(self, groups: IdGroups, rows: Tensor, padding: int | None) -> None:
        self.groups = groups
        self.rows = rows
        self.padding = padding
        self.places = to_device(torch.from_numpy(groups.inverse()), rows.device)

    def spread(self) -> Tensor:
        spread: Tensor = _Spread.apply(self.rows, self.places, self.groups)  # type: ignore[no-untyped-call]
        return spread

    def gradient(self) -> Rows | None:
        """The rows' gradient, less the padding row, whose optimizer state must not move."""
        if (values := self.rows.grad) is None:
            return None
        if (at := self.padding) is None:
            return Rows(self.groups.ids, values)
        return Rows(np.delete(self.groups.ids, at), torch.cat([values[:at], values[at + 1 :]]))


class _Spread(torch.autograd.Function):
    """Indexing, whose backward pass uses the groups that were found for the fetch."""

    @staticmethod
    def forward(context: Any, rows: Tensor, places: Tensor, groups: IdGroups) -> Tensor:
        context.groups = groups
        return rows.index_select(0, places)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.groups.sum(gradient.contiguous()), None, None
