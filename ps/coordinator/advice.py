"""Which setting would help, when workers mostly wait."""

from ps.mesh import Mesh, stride
from ps.state.progress import Record

_SMALL_BYTES = 100_000  # below this for each worker, an exchange costs its round trips


def advise(mesh: Mesh, workers: int, record: Record, busiest: float) -> str | None:
    """`busiest` is the time for which the slowest worker was at work."""
    share = record["waiting_seconds"] / max(record["seconds"], 1e-9)
    if share <= 0.5 or record["seconds"] < 2:
        return None
    period = min(stride(mesh), record["steps"])
    size = record["bytes_sent"] / workers / record["steps"] * period
    cause = "the network"
    if busiest > 0.75 * record["seconds"]:
        cause, remedy = "the slowest of them", "look for a slow or overloaded executor"
    elif size > _SMALL_BYTES and mesh.codec not in ("int4", "threshold"):
        remedy = "codec='int4' sends an eighth of the bytes of fp32"
    elif mesh.topology == "star":
        cause, remedy = "the driver", "topology='sharded' spreads its load over all links"
    elif mesh.mode != "local_sgd":
        remedy = "a new run with mode='local_sgd' or a larger batch_size exchanges less often"
    elif period < record["steps"] and mesh.codec != "threshold":
        remedy = f"a new run with local_steps above {period} exchanges less often"
    else:
        remedy = "fewer workers or a larger batch_size give each more to do"
    return f"workers spent {share:.0%} of epoch {record['epoch']} waiting for {cause}: {remedy}"
