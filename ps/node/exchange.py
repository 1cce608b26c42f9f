"""Carries out the server's decisions, and holds published weights until the worker takes them."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from ps.messages import Norm, Publish, Push
from ps.net.frames import Payload
from ps.node.monitor import Monitor
from ps.node.peers import Peers
from ps.plan.model import Plan
from ps.server.machine import Send, Server
from ps.server.optimizers import dtype_of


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
        self._steps = [-1] * len(plan.shards)
        self._fresh: dict[int, Tensor] = {}
        self._bytes_sent = 0

    def take_bytes_sent(self) -> int:
        with self._lock:
            sent, self._bytes_sent = self._bytes_sent, 0
        return sent

    def share(self) -> None:
        with self._lock:
            self._carry_out(self._server.share())

    def push(self, push: Push, gradient: Tensor | None) -> None:
        with self._lock:
            self._carry_out(self._server.receive(self._rank, push, gradient))

    def receive(self, sender: int, message: Push | Norm | Publish, payload: Payload) -> None:
        values = None
        if len(payload) and not isinstance(message, Norm):
            values = torch.frombuffer(payload, dtype=self._dtypes[message.shard])
        with self._lock:
            self._carry_out(self._server.receive(sender, message, values))

    def pull(self, step: int) -> Iterator[tuple[int, Tensor]]:
        complete = False
        while not complete:
            self._monitor.wait(lambda: self._fresh or min(self._steps) >= step, self._generation)
            with self._lock:
                fresh, self._fresh = self._fresh, {}
                complete = min(self._steps) >= step
            yield from fresh.items()

    def _carry_out(self, sends: list[Send[Tensor]]) -> None:
        for to, message, values in sends:
            others = [rank for rank in to if rank != self._rank]
            payload = _raw(values) if others and values is not None else b""
            for rank in others:
                self._bytes_sent += self._peers.send(rank, message, payload)
            if len(others) < len(to):
                assert isinstance(message, Publish) and values is not None
                self._fresh[message.shard] = values
                self._steps[message.shard] = message.step


def _raw(values: Tensor) -> memoryview:
    return values.cpu().view(torch.uint8).numpy().data
