"""A server's arithmetic when it owns rows too. To its machine, they are one more shard."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ps.server.machine import Gradient
from ps.server.shards import Shards
from ps.tables.rows import Rows, Values, add_up
from ps.tables.store import RowStore


class WithRows:
    def __init__(self, dense: Shards, store: RowStore, counts: Sequence[int]) -> None:
        """`counts` gives the steps that each table's optimizer has taken."""
        self._dense = dense
        self._store = store
        self._plan = store.plan
        self.counts = list(counts) or [0] * len(store.plan.layout.tables)

    def average(self, shard: int, parts: Sequence[tuple[Any, float]]) -> Values:
        if not self._plan.holds_rows(shard):
            return self._dense.average(shard, parts)
        total = sum(weight for _, weight in parts)
        factors = [weight / total for _, weight in parts] if len(parts) > 1 else None
        by_table: zip[tuple[Rows, ...]] = zip(*(values for values, _ in parts), strict=True)
        return [add_up(each, factors) for each in by_table]

    def squared_norm(self, means: Sequence[Values]) -> float:
        dense = [mean for mean in means if isinstance(mean, Tensor)]
        rows = [each.values for mean in means if isinstance(mean, list) for each in mean]
        return self._dense.squared_norm(dense) + self._dense.squared_norm(rows)

    def update(self, step: int, gradients: Mapping[int, Gradient[Any]], scale: float) -> None:
        dense = {shard: g for shard, g in gradients.items() if not self._plan.holds_rows(shard)}
        self._dense.update(step, dense, scale)  # which also moves the schedulers on
        for shard in gradients.keys() - dense.keys():
            for table, rows in enumerate(gradients[shard].values or ()):
                if table not in gradients[shard].unused:
                    self._update(
                        table, rows.ids, rows.values if scale == 1 else rows.values * scale
                    )

    def weights(self, shard: int, ahead: float | None = None) -> Values | None:
        """Of rows, only the clock is published. Workers fetch those that they need."""
        return None if self._plan.holds_rows(shard) else self._dense.weights(shard, ahead)

    def _update(self, table: int, ids: Any, gradient: Tensor) -> None:
        self.counts[table] += 1
        optimizer = self._dense.optimizers.tables[self._plan.layout.tables[table].name]
        with self._store.lock:
            update = partial(optimizer.update, self.counts[table], gradient=gradient)
            self._store.own[table].change(ids, update)
