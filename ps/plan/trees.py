"""Trees of bounded fanout that cross between hosts as seldom as they can."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from ps.plan.model import Tree

_MOST_ROOTS = 8


def make_trees(hosts: Sequence[str], fanout: int, single: bool = False) -> dict[int, Tree]:
    """A few trees over all workers, by root. `hosts` gives each worker's host.

    Each starts at another point of the same ring. About one node in `fanout` is an inner node, so
    with `fanout` trees each node is that in one of them, and the load on links is even.
    """
    ring = sorted(range(len(hosts)), key=lambda rank: (hosts[rank], rank))
    fanout = min(fanout, len(ring))
    count = 1 if single else min(fanout, _MOST_ROOTS)
    starts = [i * len(ring) // count for i in range(count)]
    return {ring[i]: _grow(ring[i:] + ring[:i], hosts, fanout) for i in starts}


def _grow(order: list[int], hosts: Sequence[str], fanout: int) -> Tree:
    """Builds a tree in which each host sums first: one edge leaves it, at most `fanout` enter."""
    by_host: dict[str, list[int]] = {}
    for rank in order:
        by_host.setdefault(hosts[rank], []).append(rank)
    parents = [-1] * len(order)
    open_to_hosts: deque[int] = deque()  # a node stands here once for each child it has room for
    for first, *others in by_host.values():
        if open_to_hosts:
            parents[first] = open_to_hosts.popleft()
        room = deque([first] * fanout)
        for rank in others:
            parents[rank] = room.popleft()
            room.extend([rank] * fanout if len(room) < len(others) + fanout else ())
        open_to_hosts.extend(islice(room, fanout))
    return Tree(tuple(parents))
