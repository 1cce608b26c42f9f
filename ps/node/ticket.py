"""How a node finds its fit."""

from dataclasses import dataclass

from ps.messages import Address
from ps.net.trust import Credentials


@dataclass(frozen=True)
class Ticket:
    """It holds the secret, so it must stay out of logs and files."""

    coordinator: Address
    credentials: Credentials
    heartbeat_timeout: float


@dataclass(frozen=True)
class Seat:
    """Where one node runs."""

    rank: int
    incarnation: int
    host: str
    executor: str
    gpu: str | None = None  # the address that the cluster manager gave it
    scratch: str | None = None  # a directory on local disk
