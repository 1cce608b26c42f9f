"""Carries out the server's decisions, and holds published weights until the worker takes them."""

import sys
import threading
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from ps.messages import Gauge, Norm, Payload, Publish, Push
from ps.modules import dtype_of
from ps.node.monitor import Monitor
from ps.node.peers import Peers
from ps.plan.model import Plan
from ps.server.machine import Send, Server


class Exchange:
    """The server runs on whichever thread brings it a message, which saves a hand-over."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        generation: int,
        server: Server[Tensor],
        peers: Peers,
        monitor: Monitor,
    ) -> None:
        self._rank = rank
        self._generation = generation
        self._server = server
        self._peers = peers
        self._monitor = monitor
        self._lock = threading.Lock()
        self._dtypes = [dtype_of(plan.dtype(shard)) for shard in range(len(plan.shards))]
        # When steps do not wait for the wire, this much may queue for a link before they do.
        self._window = 2 * plan.layout.bytes + (1 << 16)
        heard = range(len(plan.shards)) if rank < plan.workers else dict(plan.owned(rank))
        self._clocks = dict.fromkeys(heard, -1)
        self._fresh: dict[int, tuple[int, Tensor]] = {}  # version and weights, not yet pulled
        self._pulled: dict[int, int] = {}  # versions
        self._bytes_sent = 0
        self.clock = -1

    def take_readings(self) -> tuple[int, dict[str, Gauge]]:
        """The bytes sent, and the server's gauges, since the last call."""
        with self._lock:
            readings = self._bytes_sent, self._server.gauges
            self._bytes_sent, self._server.gauges = 0, {}
        return readings

    def share(self) -> None:
        with self._lock:
            self._carry_out(self._server.share())

    def push(self, push: Push, gradient: Tensor | None) -> None:
        push = replace(push, version=self._pulled[push.shard])
        with self._lock:
            self._carry_out(self._server.receive(self._rank, push, gradient))

    def receive(self, sender: int, message: Push | Norm | Publish, payload: Payload) -> None:
        values = None
        if len(payload) and not isinstance(message, Norm):
            values = torch.frombuffer(payload, dtype=self._dtypes[message.shard])
        with self._lock:
            self._carry_out(self._server.receive(sender, message, values))

    def pull(self, clock: float) -> Iterator[tuple[int, Tensor]]:
        def complete() -> bool:
            return self._slowest() >= clock and self._peers.backlog() <= self._window

        done = False
        while not done:
            self._monitor.wait(lambda: self._fresh or complete(), self._generation)
            with self._lock:
                fresh, self._fresh = self._fresh, {}
                done, self.clock = complete(), self._slowest()
            for shard, (version, weights) in fresh.items():
                self._pulled[shard] = version
                yield shard, weights

    def _slowest(self) -> int:
        return min(self._clocks.values(), default=sys.maxsize)

    def _carry_out(self, sends: list[Send[Tensor]]) -> None:
        for to, message, values in sends:
            others = [rank for rank in to if rank != self._rank]
            payload = _raw(values) if others and values is not None else b""
            droppable = isinstance(message, Publish) and not message.settled
            for rank in others:
                congested = droppable and self._peers.backlog(rank) > self._window
                self._bytes_sent += self._peers.send(rank, message, b"" if congested else payload)
            if len(others) < len(to):
                assert isinstance(message, Publish)
                if values is not None:
                    self._fresh[message.shard] = message.version, values
                self._clocks[message.shard] = message.clock


def _raw(values: Tensor) -> memoryview:
    return values.cpu().view(torch.uint8).numpy().data
