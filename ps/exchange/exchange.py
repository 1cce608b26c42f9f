"""Carries out the server's decisions, and holds published weights until the worker takes them."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from ps.codecs.feedback import NoFeedback
from ps.exchange.fetcher import Fetcher
from ps.exchange.wire import Sender
from ps.messages import Fetch, Fetched, Gauge, Norm, Payload, Publish, Push
from ps.net.peers import Peers
from ps.node.monitor import Monitor
from ps.server.machine import Send, Server
from ps.tables.rows import Values, pack_rows, unpack_rows
from ps.tables.store import RowStore
from ps.tensors.convert import dtype_of, raw
from ps.tensors.side_stream import SideStream


class Readings(NamedTuple):
    bytes_sent: int
    gauges: dict[str, Gauge]
    codec_seconds: float
    idle_seconds: float


class Exchange:
    """The server runs on whichever thread brings it a message, which saves a hand-over."""

    def __init__(
        self,
        store: RowStore,
        rank: int,
        generation: int,
        server: Server[Values],
        streams: NoFeedback,
        peers: Peers,
        monitor: Monitor,
        side: SideStream,
    ) -> None:
        self._plan = plan = store.plan
        self._rank = rank
        self._generation = generation
        self._server = server
        self._streams = streams
        self._peers = peers
        self._monitor = monitor
        self._lock = threading.Lock()
        self._side = side  # all of the server's arithmetic runs there
        self._sender = Sender(side, monitor.wake)
        self._dtypes = [dtype_of(plan.dtype(shard)) for shard in range(len(plan.shards))]
        self._leaves = [s.owner != rank and not plan.children(s.owner, rank) for s in plan.shards]
        # When steps do not wait for the wire, this much may queue for a link before they do.
        self._window = 2 * plan.layout.bytes + (1 << 16)
        heard = [i for i, owner in enumerate(plan.owners) if rank < plan.workers or owner == rank]
        self._clocks = dict.fromkeys(heard, -1)
        self._fresh: dict[int, tuple[int, Tensor]] = {}  # version and weights, not yet pulled
        self._pulled: dict[int, int] = {}  # versions
        self._bytes_sent = 0
        self._serving = self._idle = 0.0  # seconds
        self._computed_at = 0.0  # a GPU is at work, and not idle, until its pushes reach the host
        self._fetcher = Fetcher(store, rank, peers, self._wait)
        self.fetch = self._fetcher.fetch
        self.clock = self.skipped = -1

    def close(self) -> None:
        self._sender.close()

    def take_readings(self) -> Readings:
        """Those since the last call."""
        with self._lock:
            sent, self._fetcher.bytes_sent = self._bytes_sent + self._fetcher.bytes_sent, 0
            taken = Readings(sent, self._server.gauges, self._streams.seconds, self._idle)
            self._bytes_sent, self._server.gauges, self._streams.seconds, self._idle = 0, {}, 0, 0
        return taken

    def share(self) -> None:
        with self._lock, self._side.use():
            for to, news, weights, _ in self._server.share():
                assert isinstance(news, Publish) and not isinstance(weights, list)
                known = None if weights is None else self._streams.published(news.shard, weights)
                self._publish(to, news, known, computed=True)

    def push(self, push: Push, gradient: Values | None) -> None:
        whole = push.whole and self._streams.keeps_unsent  # else a packet leaves out little
        push = replace(push, version=self._pulled[push.shard], whole=whole)
        self._side.after_model([gradient] if isinstance(gradient, Tensor) else [])
        with self._lock, self._side.use():
            if isinstance(gradient, Tensor):
                gradient = self._streams.push(push, gradient, self._leaves[push.shard])
            self._carry_out(self._server.receive(self._rank, push, gradient))

    def receive(
        self, sender: int, message: Push | Norm | Publish | Fetch | Fetched, payload: Payload
    ) -> None:
        began = time.perf_counter()
        if isinstance(message, Fetch | Fetched):
            self._fetcher.receive(sender, message, payload)
        else:
            with self._side.use():
                values = self._decode(message, payload)
                with self._lock:
                    self._carry_out(self._server.receive(sender, message, values))
        self._serving += time.perf_counter() - began

    def pull(self, clock: float, take: Callable[[int, Tensor], None]) -> Iterator[int]:
        def complete() -> bool:
            sent = self._sender.is_idle() and self._peers.backlog() <= self._window
            return sent and self._slowest() >= clock

        done = False
        while not done:
            self._wait(lambda: self._fresh or complete())
            with self._lock:
                fresh, done, self.clock = list(self._fresh), complete(), self._slowest()
            for shard in fresh:
                with self._lock:  # since the next publish may change these weights in place
                    self._pulled[shard], weights = self._fresh.pop(shard)
                    self._side.before_model()
                    take(shard, weights)
                    self._side.after_model()
                yield shard

    def unsent(self, shard: int) -> Tensor | None:
        return self._streams.unsent(shard)

    def _wait(self, ready: Callable[[], object]) -> None:
        began, served = time.perf_counter(), self._serving
        self._monitor.wait(ready, self._generation)
        waited = time.perf_counter() - max(began, self._computed_at)
        self._idle += max(0.0, waited - (self._serving - served))

    def _decode(self, message: Push | Norm | Publish, payload: Payload) -> Values | None:
        if isinstance(message, Norm) or not len(payload):
            return None
        if self._plan.holds_rows(message.shard):
            return unpack_rows(payload, self._plan.layout.tables)
        plain = message.whole or not self._streams.coded
        dtype = self._dtypes[message.shard] if plain else torch.uint8
        return self._side.pinned(torch.frombuffer(payload, dtype=dtype))

    def _slowest(self) -> int:
        return min(self._clocks.values(), default=sys.maxsize)

    def _carry_out(self, sends: list[Send[Values]]) -> None:
        for to, message, values, computed in sends:
            if isinstance(message, Publish):
                assert not isinstance(values, list)
                self._publish(to, message, values, computed)
                continue
            if computed and isinstance(values, Tensor) and isinstance(message, Push):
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
        elif self._plan.holds_rows(news.shard):
            self._pulled[news.shard] = news.version
        if news.skipped:
            self.skipped = news.version
        self._clocks[news.shard] = news.clock

    def _send(
        self, to: Sequence[int], message: Push | Norm | Publish, values: Values | None
    ) -> None:
        if to:
            copied = None
            if isinstance(values, Tensor):
                values, copied = self._side.to_host(values)
            if copied is not None and isinstance(message, Push):
                self._computed_at = math.inf
            self._sender.send(partial(self._write, to, message, values), copied)

    def _write(
        self, to: Sequence[int], message: Push | Norm | Publish, values: Values | None
    ) -> None:
        if isinstance(message, Push) and self._side.concurrent:
            self._computed_at = time.perf_counter()
        payload: Payload = b""
        if values is not None:
            payload = raw(values) if isinstance(values, Tensor) else pack_rows(values)
        # Later shards hold earlier layers, which the next forward pass needs first.
        urgency = 0 if isinstance(message, Norm) else message.shard
        for rank in to:
            self._bytes_sent += self._peers.send(rank, message, payload, urgency=urgency)
