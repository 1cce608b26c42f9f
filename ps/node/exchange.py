"""Carries out the server's decisions, and holds published weights until the worker takes them."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from ps.codecs.streams import Streams
from ps.messages import Gauge, Norm, Payload, Publish, Push
from ps.modules import dtype_of
from ps.node.monitor import Monitor
from ps.node.peers import Peers
from ps.plan.model import Plan
from ps.server.machine import Send, Server


class Readings(NamedTuple):
    bytes_sent: int
    gauges: dict[str, Gauge]
    codec_seconds: float
    idle_seconds: float


class Exchange:
    """The server runs on whichever thread brings it a message, which saves a hand-over."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        generation: int,
        server: Server[Tensor],
        streams: Streams,
        peers: Peers,
        monitor: Monitor,
    ) -> None:
        self._rank = rank
        self._generation = generation
        self._server = server
        self._streams = streams
        self._peers = peers
        self._monitor = monitor
        self._lock = threading.Lock()
        self._dtypes = [dtype_of(plan.dtype(shard)) for shard in range(len(plan.shards))]
        self._leaves = [s.owner != rank and not plan.children(s.owner, rank) for s in plan.shards]
        # When steps do not wait for the wire, this much may queue for a link before they do.
        self._window = 2 * plan.layout.bytes + (1 << 16)
        heard = range(len(plan.shards)) if rank < plan.workers else dict(plan.owned(rank))
        self._clocks = dict.fromkeys(heard, -1)
        self._fresh: dict[int, tuple[int, Tensor]] = {}  # version and weights, not yet pulled
        self._pulled: dict[int, int] = {}  # versions
        self._bytes_sent = 0
        self._serving = self._idle = 0.0  # seconds
        self.clock = -1
        self.keeps_unsent = streams.keeps_unsent

    def take_readings(self) -> Readings:
        """Those since the last call."""
        with self._lock:
            taken = Readings(
                self._bytes_sent, self._server.gauges, self._streams.seconds, self._idle
            )
            self._bytes_sent, self._server.gauges, self._streams.seconds, self._idle = 0, {}, 0, 0
        return taken

    def share(self) -> None:
        with self._lock:
            for to, news, weights, _ in self._server.share():
                assert isinstance(news, Publish) and weights is not None
                self._publish(to, news, self._streams.published(news.shard, weights), computed=True)

    def push(self, push: Push, gradient: Tensor | None) -> None:
        push = replace(push, version=self._pulled[push.shard])
        with self._lock:
            if gradient is not None:
                gradient = self._streams.push(push, gradient, self._leaves[push.shard])
            self._carry_out(self._server.receive(self._rank, push, gradient))

    def receive(self, sender: int, message: Push | Norm | Publish, payload: Payload) -> None:
        began, values = time.perf_counter(), None
        if len(payload) and not isinstance(message, Norm):
            plain = message.whole or not self._streams.coded
            dtype = self._dtypes[message.shard] if plain else torch.uint8
            values = torch.frombuffer(payload, dtype=dtype)
        with self._lock:
            self._carry_out(self._server.receive(sender, message, values))
            self._serving += time.perf_counter() - began

    def pull(self, clock: float) -> Iterator[tuple[int, Tensor]]:
        def complete() -> bool:
            return self._slowest() >= clock and self._peers.backlog() <= self._window

        done = False
        while not done:
            began = time.perf_counter() - self._serving
            self._monitor.wait(lambda: self._fresh or complete(), self._generation)
            self._idle += max(0.0, time.perf_counter() - self._serving - began)
            with self._lock:
                fresh, self._fresh = self._fresh, {}
                done, self.clock = complete(), self._slowest()
            for shard, (version, weights) in fresh.items():
                self._pulled[shard] = version
                yield shard, weights

    def unsent(self, shard: int) -> Tensor | None:
        return self._streams.unsent(shard)

    def _slowest(self) -> int:
        return min(self._clocks.values(), default=sys.maxsize)

    def _carry_out(self, sends: list[Send[Tensor]]) -> None:
        for to, message, values, computed in sends:
            if isinstance(message, Publish):
                self._publish(to, message, values, computed)
                continue
            if computed and values is not None and isinstance(message, Push):
                values = self._streams.relay(message, values)
            self._send(to, message, values)

    def _publish(
        self, to: Sequence[int], news: Publish, values: Tensor | None, computed: bool
    ) -> None:
        """Hand weights down the tree, and then keep them for this node's worker."""
        to, weights = [rank for rank in to if rank != self._rank], None
        if computed and values is not None:
            values, weights = self._streams.publish(news.shard, values, news.whole)
        if not news.settled and not self._streams.coded:  # a codec's stream can have no gaps
            congested = [rank for rank in to if self._peers.backlog(rank) > self._window]
            self._send(congested, news, None)
            to = [rank for rank in to if rank not in congested]
        self._send(to, news, values)
        if values is not None:
            if weights is None:
                weights = self._streams.take(news.shard, values, news.whole)
            self._fresh[news.shard] = news.version, weights
        self._clocks[news.shard] = news.clock

    def _send(
        self, to: Sequence[int], message: Push | Norm | Publish, values: Tensor | None
    ) -> None:
        payload = values.cpu().view(torch.uint8).numpy().data if to and values is not None else b""
        # Later shards hold earlier layers, which the next forward pass needs first.
        urgency = 0 if isinstance(message, Norm) else message.shard
        for rank in to:
            self._bytes_sent += self._peers.send(rank, message, payload, urgency=urgency)
