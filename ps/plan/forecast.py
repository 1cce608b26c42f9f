"""What a plan will cost each node, in bytes on the wire and in memory."""

from collections import Counter
from dataclasses import dataclass

from ps.mesh import Mesh, resolved, stride
from ps.messages import Publish, Push
from ps.net.frames import frame
from ps.plan.model import Plan
from ps.plan.placement import choose_keepers

_PUSH = len(frame(Push(shard=1, step=1000, weight=1.0, version=1000))[0])
_PUBLISH = len(frame(Publish(shard=1, version=1000, clock=1000))[0])


@dataclass(frozen=True)
class Cost:
    """In bytes. Traffic is the mean for a step. Memory leaves out activations, rows and torch."""

    owned: int
    children: int  # the most that push to it in any one tree
    sent: int
    received: int
    memory: int


def forecast(plan: Plan, mesh: Mesh, model_bytes: int, optimizer_bytes: int) -> list[Cost]:
    """By rank. `optimizer_bytes` is the state of the user's optimizer for the whole model."""
    owned: Counter[int] = Counter()
    frames: Counter[int] = Counter()
    for shard in plan.shards:
        owned[shard.owner] += plan.bytes(shard)
        frames[shard.owner] += 1
    total = plan.layout.bytes
    local = resolved(mesh, "local_steps") is not None
    state = bool(resolved(mesh, "outer_momentum")) if local else optimizer_bytes / total
    carried = optimizer_bytes if local else 0  # by each worker

    parts = [owned[r] * (1 + state) + carried * (r < plan.workers) for r in range(plan.nodes)]
    kept = list(parts)
    for rank, keepers in enumerate(choose_keepers([("", "")] * plan.nodes, mesh.replicas)):
        for keeper in keepers:
            kept[keeper] += parts[rank]

    costs = []
    for rank in range(plan.nodes):
        works = rank < plan.workers
        below = {
            root: len(plan.children(root, rank)) for root in {*plan.trees, rank} if owned[root]
        }
        # A frame up each edge of each tree, and one down.
        up, up_frames = (total - owned[rank], len(plan.shards) - frames[rank]) if works else (0, 0)
        down = sum(count * owned[root] for root, count in below.items())
        down_frames = sum(count * frames[root] for root, count in below.items())
        sent = up + down + up_frames * _PUSH + down_frames * _PUBLISH
        received = up + down + up_frames * _PUBLISH + down_frames * _PUSH
        memory = (
            model_bytes
            + works * (total + carried)  # gradients
            + (up + down)  # what has arrived and waits its turn
            + owned[rank] * (2 + state)  # master weights, the mean gradient, optimizer state
            + 2 * kept[rank]  # the last snapshot, and the next
        )
        steps = stride(mesh)
        most = max(below.values(), default=0)
        costs.append(Cost(owned[rank], most, sent // steps, received // steps, int(memory)))
    return costs
