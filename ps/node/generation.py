"""What a node does for each of the coordinator's orders, from one `Assign` to the next."""

import gc
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ps import messages as m
from ps.codecs.feedback import open_feedback
from ps.errors import ProtocolError
from ps.exchange.exchange import Exchange
from ps.mesh import lead
from ps.messages import Payload
from ps.net.addresses import address_on
from ps.net.network import Network
from ps.net.peers import Listener, Peers
from ps.node.monitor import Monitor
from ps.node.snapshots import Shelf, SnapshotStore
from ps.server.rows import WithRows
from ps.spec import TrainSpec
from ps.state.packing import pack, unpack
from ps.state.parts import Part
from ps.strategies.kits import kit_for
from ps.tables.store import RowStore
from ps.tensors.side_stream import SideStream, open_side_stream
from ps.worker.worker import Worker


@dataclass
class Outfit:
    """What a node keeps through a recovery."""

    rank: int
    spec: TrainSpec
    device: torch.device
    worker: Worker | None
    network: Network
    door: Listener
    monitor: Monitor
    coordinator: m.Address
    report: Callable[[m.Message, Payload], object]
    shelf: Shelf = field(default_factory=dict)
    store: RowStore | None = None
    side: SideStream = field(init=False)  # one for good, as torch caches freed memory by stream

    def __post_init__(self) -> None:
        self.side = open_side_stream(self.device)


class Generation:
    def __init__(self, node: Outfit, assign: m.Assign) -> None:
        self._node = node
        self._assign = assign
        self.number = assign.generation
        self.step = 0
        self._restored = False
        me = m.Peer(self.number, node.rank)
        self._peers = node.door.peers = Peers(node.network, me, self._from_peer, self._link_down)
        if node.store is None or node.store.plan != assign.plan:
            node.store = RowStore(assign.plan, node.rank)
        self._store = node.store
        self._side = node.side if assign.plan.nodes > 1 else SideStream()  # with nothing to overlap
        wait = partial(node.monitor.wait, generation=self.number)
        self.custody = SnapshotStore(
            node.rank, node.shelf, node.store, self._peers, self._held, wait
        )
        node.network.never_rests = assign.plan.overlaps or lead(node.spec.mesh) is not None
        network = node.spec.mesh.network
        address = node.door.address(address_on(network) if network else assign.host)
        node.report(m.Assigned(self.number, address), b"")

    def close(self) -> None:
        self._peers.close()
        if self._restored:
            self._exchange.close()
            self._side.after_model()  # what it has published is about to be freed
            if self._node.worker:
                self._node.worker.leave()

    def obey(self, order: m.Message, payload: Payload) -> None:
        worker = self._node.worker
        answer: m.Done = m.Done(self.number)
        result = b""
        match order:
            case m.Restore():
                self._restore(order, payload)
            case m.Fill():
                self._store.fill(order, payload)
            case m.Mirror():
                self.custody.mirror(order)
            case m.PublishAll():
                self._exchange.share()
                self._catch_up(order.step)
                self._exchange.take_readings()  # setting up is no part of any epoch
            case m.Train():
                began = time.perf_counter()
                buffers = worker.train(order) if worker else None
                self._catch_up(order.base + order.stop)
                answer = self._account(time.perf_counter() - began)
                result = pack(buffers) if buffers else b""
            case m.Validate():
                buffers = unpack(payload) if len(payload) else {}
                result = worker.validate(buffers) if worker else b""
                self._exchange.take_readings()
            case m.Observe():
                self._observe(order.score)
            case m.Snapshot():
                self._side.before_model()
                sent = self.custody.snapshot(order, self._part(), self.step)
                answer = m.Copied(self.number, sent)
            case _:
                raise ProtocolError(f"{order} is not an order")
        self._node.report(answer, result)

    def _catch_up(self, step: int) -> None:
        if worker := self._node.worker:
            worker.pull(step)
            worker.step = step
        else:
            deque(self._exchange.pull(step, lambda *_: None), maxlen=0)
        self.step = step

    def _account(self, seconds: float) -> m.Trained:
        sent, gauges, codec, idle = self._exchange.take_readings()
        notices = tuple(self._shards.optimizers.notices())
        if not (worker := self._node.worker):
            return m.Trained(self.number, m.LossSum(), sent, gauges, notices=notices)
        notices += tuple(worker.notices())
        own_gauges, data = worker.take_readings()
        busy = {"data": data, "compute": max(0.0, seconds - idle - data - codec), "codec": codec}
        return m.Trained(self.number, worker.tally, sent, gauges | own_gauges, busy, notices)

    def _observe(self, score: float) -> None:
        self._shards.optimizers.observe(score)
        if self._node.worker:
            self._node.worker.observe(score)

    def _restore(self, order: m.Restore, packed: Payload) -> None:
        node, plan = self._node, self._assign.plan
        self._peers.addresses = {
            m.COORDINATOR: node.coordinator,
            **dict(enumerate(order.addresses)),
        }
        if order.snapshot is not None:
            packed = self.custody.rewind(order.snapshot, order)
        part: Part = unpack(packed)
        spec, kit = node.spec, kit_for(node.spec)
        if self.number > 1:
            gc.collect()  # or the generation before, which has cycles, would keep its tensors
        self._side.after_model()
        with self._side.use():  # memory belongs to the stream that allocates it
            streams = open_feedback(spec.mesh, plan.workers, node.device, part["streams"])
            self._streams, self._shards = (
                streams,
                kit.shards(spec, plan, node.rank, node.device, order.total_steps, part, streams),
            )
        clip_norm = spec.clip_norm if kit.servers_clip else None
        self._arithmetic = WithRows(self._shards, self._store, part.get("tables", []))
        if order.snapshot is None:
            self._begin_tables(stored=bool(part.get("tables")))
        self._store.open(order.snapshot)
        server = kit.server(plan, node.rank, order.step, clip_norm, self._arithmetic)
        self._exchange = Exchange(
            self._store,
            node.rank,
            self.number,
            server,
            streams,
            self._peers,
            node.monitor,
            self._side,
        )
        self._restored = True
        if node.worker:
            rows = self._assign.rows
            node.worker.join(plan, rows, self._exchange, part["worker"], order.total_steps)
        for score in order.scores:
            self._observe(score)

    def _begin_tables(self, stored: bool) -> None:
        names = [table.name for table in self._assign.plan.layout.tables]
        weights: list[Any] = [self._node.spec.model.get_parameter(name) for name in names]
        self._store.begin(
            [None if stored else weight.origin for weight in weights],
            [self._shards.optimizers.tables[name].first_state for name in names],
        )

    def _part(self) -> Part:
        worker = self._node.worker
        return Part(
            slices=self._shards.slices(self.step),
            groups=self._shards.optimizers.groups(),
            worker=worker.state() if worker else {},
            streams=self._streams.state(),
            tables=self._arithmetic.counts if self._store.own else [],
        )

    def _held(self, part: m.SnapshotPart) -> None:
        self._node.report(m.Held(self.number, part.snapshot, part.owner), b"")

    def _from_peer(self, sender: int, message: m.Message, payload: Payload) -> None:
        match message:
            case m.Push() | m.Publish() | m.Norm() | m.Fetch() | m.Fetched():
                self._exchange.receive(sender, message, payload)
            case m.SnapshotPart() | m.Copy() | m.Changes():
                self.custody.receive(sender, message, payload)
            case _:
                raise ProtocolError(f"{message} is not a message between nodes")

    def _link_down(self, peer: int, reason: str) -> None:
        self._node.report(m.LinkDown(self.number, peer, reason), b"")
