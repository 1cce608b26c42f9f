"""Which setting would help, when workers mostly wait."""

from ps.mesh import Mesh, stride
from ps.state.progress import Record

_SMALL_BYTES = 100_000  # below this for each worker, an exchange costs its round trips


def advise(mesh: Mesh, workers: int, record: Record, busiest: float) -> str | None:
    """`busiest` is the time for which the slowest worker was at work."""
    share = record["waiting_seconds"] / max(record["seconds"], 1e-9)
    if share <= 0.5 or record["seconds"] < 2:
        return None
    size = record["bytes_sent"] / workers / record["steps"] * stride(mesh)
    if busiest > 0.75 * record["seconds"]:
        cause, remedy = "the slowest of them", "look for a slow or overloaded executor"
    elif mesh.topology == "star":
        cause, remedy = "the driver", "topology='sharded' spreads its load over all links"
    elif size > _SMALL_BYTES and mesh.codec not in ("int4", "threshold"):
        cause, remedy = "the network", "codec='int4' sends an eighth of the bytes of fp32"
    elif mesh.mode != "local_sgd":
        cause, remedy = (
            "the network",
            "mode='local_sgd' or a larger batch_size exchanges less often",
        )
    else:
        cause, remedy = "the network", f"local_steps above {stride(mesh)} exchanges less often"
    return f"workers spent {share:.0%} of epoch {record['epoch']} waiting for {cause}: {remedy}"
