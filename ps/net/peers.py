"""A node's links to other nodes. They all close when their generation ends."""

import threading
from collections.abc import Callable, Mapping

from ps.messages import Address, Message, Payload, Peer
from ps.net.link import Link
from ps.net.network import Network


class Listener:
    """A node's listener. It stays open through a recovery, so that one port a node is enough."""

    def __init__(self, network: Network, ports: range | None) -> None:
        self._network = network
        self._ports = ports
        self._addresses: dict[str, Address] = {}
        self.peers: Peers | None = None

    def address(self, host: str) -> Address:
        if host not in self._addresses:
            self._addresses[host] = self._network.listen(host, self, self._ports)
        return self._addresses[host]

    def received(self, link: Link, message: Message, payload: Payload) -> None:
        assert self.peers
        link.handler = self.peers
        self.peers.received(link, message, payload)

    def closed(self, link: Link, reason: str) -> None:
        """It never said who it was."""


class Peers:
    """A link is dialled by whoever first has something to send, and carries data one way.

    Snapshots take links of their own, so that a step never queues behind one.
    """

    def __init__(
        self,
        network: Network,
        me: Peer,
        deliver: Callable[[int, Message, Payload], None],
        broken: Callable[[int, str], None],
    ) -> None:
        self._network = network
        self._me = me
        self._deliver = deliver
        self._broken = broken
        self._lock = threading.Lock()
        self._ranks: dict[Link, int] = {}
        self._outgoing: dict[tuple[int, bool], Link] = {}
        self._open = True
        self.addresses: Mapping[int, Address] = {}

    def send(
        self, rank: int, message: Message, payload: Payload, *, bulk: bool = False, urgency: int = 0
    ) -> int:
        link = self._outgoing.get((rank, bulk))
        if link is None:
            with self._lock:
                if not self._open:
                    return 0
                link = self._outgoing.get((rank, bulk)) or self._dial(rank)
                self._outgoing[rank, bulk] = link
        return link.send(message, payload, urgency)

    def backlog(self, rank: int | None = None) -> int:
        """The bytes of steps that are queued for one node, or the most for any."""
        if rank is not None:
            return link.backlog if (link := self._outgoing.get((rank, False))) else 0
        links = list(self._outgoing.items())
        return max((link.backlog for (_, bulk), link in links if not bulk), default=0)

    def close(self) -> None:
        with self._lock:
            self._open = False
            # A closed link may linger, and must not keep the generation's tensors alive.
            self._deliver, self._broken = lambda *_: None, lambda *_: None
            for link in self._ranks:
                link.close()

    def received(self, link: Link, message: Message, payload: Payload) -> None:
        if link in self._ranks:
            self._deliver(self._ranks[link], message, payload)
            return
        with self._lock:
            if (
                self._open
                and isinstance(message, Peer)
                and message.generation == self._me.generation
            ):
                self._ranks[link] = message.rank
            else:
                link.close("not of this generation")

    def closed(self, link: Link, reason: str) -> None:
        with self._lock:
            rank = self._ranks.pop(link, None)
        if self._open and rank is not None:
            self._broken(rank, reason)

    def _dial(self, rank: int) -> Link:
        link = self._network.dial(self.addresses[rank], self)
        self._ranks[link] = rank
        link.send(self._me)
        return link
