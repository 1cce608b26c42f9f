"""A node's links to other nodes. They all close when their generation ends."""

import threading
from collections.abc import Callable, Mapping

from ps.messages import Address, Message, Peer
from ps.net.frames import Payload
from ps.net.link import Link
from ps.net.network import Network


class Peers:
    """A link is dialled by whoever first has something to send, and carries data one way.

    Snapshots take links of their own, so that a step never queues behind one.
    """

    def __init__(
        self,
        network: Network,
        me: Peer,
        host: str,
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
        self._listener = network.listen(host, self)
        self.address: Address = self._listener.getsockname()[:2]
        self.addresses: Mapping[int, Address] = {}

    def send(self, rank: int, message: Message, payload: Payload, *, bulk: bool = False) -> int:
        link = self._outgoing.get((rank, bulk))
        if link is None:
            with self._lock:
                if not self._open:
                    return 0
                link = self._outgoing.get((rank, bulk)) or self._dial(rank)
                self._outgoing[rank, bulk] = link
        return link.send(message, payload)

    def close(self) -> None:
        with self._lock:
            self._open = False
            for link in self._ranks:
                link.close()
        self._network.stop_listening(self._listener)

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
