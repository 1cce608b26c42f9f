"""Every way of training that the benchmarks on shaped links compare."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import peers
from benchmarks.ours import run_psmesh
from benchmarks.workload import Measured, Workload


class Side(NamedTuple):
    how: peers.Peer | dict  # a peer, or our mesh's settings
    share: float = 1  # roughly, of fp32's bytes in each exchange; it only sizes the run
    period: int = 1  # the steps from one exchange to the next

    def run(self, work: Workload, enough: Callable[[], bool] = bool) -> Measured | None:
        if callable(self.how):
            return peers.run_peer(work, self.how, enough)
        readings = run_psmesh(work, enough=enough, **self.how).readings
        return work.measure(readings) if len(readings) == work.epochs else None


SIDES = {
    "psmesh": Side({}),
    "psmesh int4": Side({"codec": "int4"}, 1 / 8),
    "psmesh local_sgd int4": Side({"mode": "local_sgd", "codec": "int4"}, 1 / 8, 50),
    "psmesh threshold": Side({"mode": "local_sgd", "codec": "threshold"}, 1 / 200),
    "DDP": Side(peers.ddp_small_buckets),
    "DDP fp16": Side(peers.ddp_fp16, 1 / 2),
    "DDP PowerSGD": Side(peers.power_sgd, 1 / 200),
    "post-local SGD": Side(peers.post_local_sgd, 1, 50),
    "no exchange": Side(peers.alone, 0),
}
