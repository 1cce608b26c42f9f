"""A node's life: join the fit, load the rows, and obey until the coordinator hangs up."""

import contextlib
import errno
from collections import deque
from collections.abc import Iterable

import torch

from ps import messages as m
from ps.data.spool import Chunk, spool_partition
from ps.errors import ClusterError, describe
from ps.mesh import ports
from ps.messages import Payload
from ps.model.shipping import unpickle_code
from ps.net.link import Link
from ps.net.network import Network
from ps.net.peers import Listener
from ps.node.device import choose_device
from ps.node.generation import Generation, Outfit
from ps.node.memory import explain_shortage, keep_freed_memory
from ps.node.monitor import Superseded
from ps.node.ticket import Seat, Ticket
from ps.node.versions import versions
from ps.node.watchdog import Watchdog, end_process
from ps.spec import TrainSpec
from ps.strategies.kits import kit_for

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def run_node(
    ticket: Ticket, seat: Seat, rows: Iterable[Chunk] | None, *, owns_process: bool = True
) -> None:
    """Returns when the fit no longer wants this node, leaving no thread, socket or file.

    A node that `owns_process` kills it if it hangs for `step_timeout`.
    """
    _Node(ticket, seat, owns_process).run(rows)


class _Node:
    def __init__(self, ticket: Ticket, seat: Seat, owns_process: bool) -> None:
        self._owns_process = owns_process
        self._ticket = ticket
        self._seat = seat
        self._network = Network(
            ticket.credentials, ticket.heartbeat_timeout, self._fail, self._beat
        )
        self._monitor = Watchdog(self._network)
        self._orders: deque[tuple[int, m.Message, Payload]] = deque()
        self._control: Link | None = None
        self._outfit: Outfit | None = None
        self._generation: Generation | None = None

    def run(self, rows: Iterable[Chunk] | None) -> None:
        ticket, seat = self._ticket, self._seat
        self._role = "server" if rows is None else "worker"
        with self._network as network, contextlib.suppress(Superseded):
            self._control = control = network.dial(ticket.coordinator, self)
            control.send(m.Hello(seat.rank, seat.incarnation, seat.host, seat.executor, versions()))
            try:
                self._obey(self._prepare(network, control, rows))
            except Exception as error:
                self._fail(error)
                self._monitor.wait(lambda: False)  # until the coordinator has read that
        if self._generation:
            self._generation.close()
        if self._outfit and self._outfit.worker:
            self._outfit.worker.close()
        self._outfit = self._generation = None
        if not control.trusted:
            host, port = ticket.coordinator
            raise ClusterError(
                f"{seat.host} cannot reach the driver at {host} port {port}: {control.ended}"
            )

    def _prepare(self, network: Network, control: Link, rows: Iterable[Chunk] | None) -> Outfit:
        seat = self._seat
        self._monitor.wait(lambda: self._orders)
        _, welcome, pickled = self._orders.popleft()
        assert isinstance(welcome, m.Welcome)
        spec: TrainSpec = unpickle_code(pickled, welcome.path)
        # A server alone makes do with whatever it is given.
        wanted = "auto" if rows is None and spec.device == "cuda" else spec.device
        device = choose_device(wanted, seat.gpu, seat.rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        partition, worker = spool_partition(rows or (), seat.scratch), None
        if rows is not None:
            keep_freed_memory()
            worker = kit_for(spec).worker(spec, partition, seat.rank, device, seat.scratch)
        if spec.mesh.step_timeout and worker:
            spec.model.register_forward_pre_hook(lambda *_: self._monitor.note_progress())
        control.send(m.Loaded(partition.census, str(device)))
        self._outfit = Outfit(
            rank=seat.rank,
            spec=spec,
            device=device,
            worker=worker,
            network=network,
            door=Listener(network, ports(spec.mesh)),
            monitor=self._monitor,
            coordinator=self._ticket.coordinator,
            report=control.send,
        )
        return self._outfit

    def _obey(self, outfit: Outfit) -> None:
        while True:
            self._monitor.wait(lambda: self._orders)
            generation, order, payload = self._orders.popleft()
            if generation != self._monitor.newest:
                continue
            if isinstance(order, m.Assign):
                if self._generation:
                    self._generation.close()
                self._generation = Generation(outfit, order)
                continue
            assert self._generation
            timed = isinstance(order, m.Train | m.Validate)
            with (
                contextlib.suppress(Superseded),
                explain_shortage(outfit.spec),
                self._monitor.limit(outfit.spec.mesh.step_timeout if timed else None),
            ):
                self._generation.obey(order, payload)

    def received(self, link: Link, message: m.Message, payload: Payload) -> None:
        if isinstance(message, m.Assign):
            self._monitor.newest = message.generation
        if not isinstance(message, m.Read):
            self._orders.append((self._monitor.newest, message, payload))
        elif self._generation and self._generation.number == self._monitor.newest:
            self._generation.custody.read(message)

    def closed(self, link: Link, reason: str) -> None:
        self._monitor.over = True

    def _beat(self) -> None:
        generation, outfit = self._generation, self._outfit
        if generation and outfit and outfit.worker:
            outfit.report(m.Beat(generation.number, outfit.worker.step), b"")
        if outfit and (hang := self._monitor.find_hang()):
            outfit.report(m.Unfit(hang), b"")
            if self._owns_process:
                end_process()

    def _fail(self, error: Exception) -> None:
        assert self._control
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            place = error.filename or self._seat.scratch or "its temporary directory"
            self._control.send(m.Unfit(f"its disk is full or faulty: {error.strerror}, in {place}"))
            return
        where = f"{self._role} {self._seat.rank} on {self._seat.host}"
        self._control.send(m.Failed(*describe(error, where)))
