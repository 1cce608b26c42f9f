"""A node's part in snapshots: keeping its own and its wards', and handing them over."""

from collections.abc import Callable

from ps import messages as m
from ps.messages import Payload
from ps.net.peers import Peers
from ps.state.packing import pack
from ps.state.parts import Part
from ps.tables.store import RowStore

Shelf = dict[tuple[int, int], Payload]  # packed parts, by snapshot and owner


class SnapshotStore:
    """For one generation. The shelf and the store, which holds the rows of tables, outlive it."""

    def __init__(
        self,
        rank: int,
        shelf: Shelf,
        store: RowStore,
        peers: Peers,
        held: Callable[[m.SnapshotPart], object],
        wait: Callable[[Callable[[], object]], None],
    ) -> None:
        self._rank = rank
        self._shelf = shelf
        self._store = store
        self._peers = peers
        self._held = held
        self._wait = wait
        self._parts: set[int] = set()  # the owners of those that have arrived
        self._copies: set[int] = set()  # likewise, of whole copies of rows
        self._latest: int | None = None

    def rewind(self, snapshot: int, order: m.Restore) -> Payload:
        """Returns this node's own part."""
        kept = self._owners(snapshot) - ({self._rank} if order.inherits else set())
        self._store.rewind(snapshot, kept)
        for owner in order.give_to:
            self._copy(owner, to=owner)  # first, since whoever has the part is said to hold all
            self._send(owner, m.SnapshotPart(snapshot, owner), self._shelf[snapshot, owner])
        self._wait(lambda: not order.inherits or self._rank in self._parts)
        return self._shelf[snapshot, self._rank]

    def mirror(self, order: m.Mirror) -> None:
        self._store.keep(order.wards)
        for keeper in order.to:
            self._copy(self._rank, to=keeper)
        self._wait(lambda: self._copies.issuperset(order.awaited))

    def snapshot(self, order: m.Snapshot, part: Part, step: int) -> int:
        """Returns the bytes that it sends."""
        for snapshot, owner in list(self._shelf):
            if snapshot not in (order.keep, order.snapshot):
                del self._shelf[snapshot, owner]
        self._store.settle(order.keep, self._owners(order.keep))
        changes, self._latest = self._store.mark(order.snapshot, step), order.snapshot
        label, packed, sent = m.SnapshotPart(order.snapshot, self._rank), pack(part), 0
        self._keep(label, packed)
        for keeper in order.keepers:
            if changes and keeper != m.COORDINATOR:
                sent += self._send(keeper, m.Changes(order.snapshot), changes)
            sent += self._send(keeper, label, packed)
        return sent + (self._store.bytes if m.COORDINATOR in order.keepers else 0)

    def read(self, order: m.Read) -> None:
        if order.snapshot == self._latest:
            self._send(
                m.COORDINATOR, m.Excerpt(order.snapshot, self._rank), self._store.read(order)
            )

    def receive(
        self, sender: int, message: m.SnapshotPart | m.Copy | m.Changes, payload: Payload
    ) -> None:
        match message:
            case m.SnapshotPart():
                self._keep(message, payload)
                self._parts.add(message.owner)
            case m.Copy():
                self._store.take_copy(message, payload)
                if message.last:
                    self._copies.add(message.owner)
            case m.Changes():
                self._store.take_changes(message.snapshot, sender, payload)

    def _owners(self, snapshot: int | None) -> set[int]:
        return {owner for number, owner in list(self._shelf) if number == snapshot}

    def _keep(self, part: m.SnapshotPart, packed: Payload) -> None:
        self._shelf[part.snapshot, part.owner] = packed
        self._held(part)

    def _copy(self, owner: int, to: int) -> None:
        for message, payload in self._store.copy(owner):
            self._send(to, message, payload)

    def _send(self, to: int, message: m.Message, payload: Payload) -> int:
        return self._peers.send(to, message, payload, bulk=True)
