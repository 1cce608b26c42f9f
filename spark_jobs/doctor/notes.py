"""Messages between the doctor and its tasks. Each travels as the payload of `ENVELOPE`."""

import msgspec

from ps import messages as m
from ps.messages import Address, Payload

ENVELOPE = m.Done(generation=0)


class Note(msgspec.Struct, frozen=True, tag=True):
    def packed(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Device(Note, frozen=True):
    """What a worker in this task would train on."""

    name: str
    problem: str | None = None


class Listen(Note, frozen=True):
    host: str


class Listening(Note, frozen=True):
    address: Address


class Visit(Note, frozen=True):
    """Connect to all of these, and time the link to the first."""

    addresses: tuple[Address, ...]


class Visited(Note, frozen=True):
    failures: tuple[str | None, ...]  # by address
    round_trip: float | None = None  # seconds
    speed: float | None = None  # bytes a second


def unpack(payload: Payload) -> Note:
    note: Note = msgspec.msgpack.decode(payload, type=Device | Listen | Listening | Visit | Visited)
    return note
