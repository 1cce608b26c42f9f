"""What each mode is made of. A node builds its parts from here."""

from typing import NamedTuple

from ps.server.machine import Server
from ps.server.shards import Shards
from ps.server.stale import StaleServer
from ps.spec import TrainSpec
from ps.strategies.local import LocalWorker, OuterShards
from ps.strategies.solving import SolvingShards, SummingWorker
from ps.strategies.stale import LookaheadShards, StaleWorker
from ps.tables.rows import Values
from ps.worker.worker import Worker


class Kit(NamedTuple):
    worker: type[Worker]
    shards: type[Shards]
    server: type[Server[Values]]
    servers_clip: bool  # else each worker clips its own gradient


_KITS = {
    "sync": Kit(Worker, Shards, Server, servers_clip=True),
    "stale": Kit(StaleWorker, LookaheadShards, StaleServer, servers_clip=False),
    "async": Kit(StaleWorker, LookaheadShards, StaleServer, servers_clip=False),
    "local_sgd": Kit(LocalWorker, OuterShards, Server, servers_clip=False),
}
_SOLVING = Kit(SummingWorker, SolvingShards, Server, servers_clip=False)


def kit_for(spec: TrainSpec) -> Kit:
    return _SOLVING if spec.solver else _KITS[spec.mesh.mode]
