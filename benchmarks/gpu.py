"""On GPUs, with no Spark: a worker beside a plain loop, and two workers beside DDP.

All compute in bf16, with fused Adam. The peers' batches lie ready on the GPU; ours come from the
spool. Two workers take a GPU each, and DDP then uses NCCL. With one GPU they share it, and DDP uses
gloo, as NCCL refuses that.
"""

import math
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import nn

from benchmarks.compare import arguments, compare
from benchmarks.peers import alone, ddp
from benchmarks.sides import Side
from benchmarks.workload import Measured, Workload

SIDE = 224


def _convolution(given: int, made: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made)
    )


class Bottleneck(nn.Module):
    def __init__(self, given: int, inner: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(_convolution(given, inner, 1), nn.ReLU()),
            *(_convolution(inner, inner, 3, stride), nn.ReLU()),
            _convolution(inner, 4 * inner, 1),
        )
        self.skip = (
            nn.Identity() if given == 4 * inner else _convolution(given, 4 * inner, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.skip(x)).relu()


def resnet50() -> nn.Module:
    layers = [
        nn.Unflatten(1, (3, SIDE, SIDE)),
        _convolution(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    ]
    given = 64
    for inner, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(given, inner, stride=2 if inner > 64 and not block else 1))
            given = 4 * inner
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))


def mlp() -> nn.Module:
    layers = [layer for _ in range(3) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), *layers, nn.Linear(2048, 10))


def cnn() -> nn.Module:
    return resnet50().to(memory_format=torch.channels_last)


def transformer() -> nn.Module:
    """Of 99M parameters, over 128 tokens."""
    layer = partial(nn.TransformerEncoderLayer, 768, 12, 3072, batch_first=True, norm_first=True)
    layers = [nn.Unflatten(1, (128, 16)), nn.Linear(16, 768), *(layer() for _ in range(14))]
    return nn.Sequential(*layers, nn.Linear(768, 2), nn.Flatten(), nn.Linear(256, 10))


# By name: the model, the width of a row, and a worker's rows in a step.
MODELS = {
    "transformer": (transformer, 128 * 16, 128),
    "cnn": (cnn, 3 * SIDE * SIDE, 64),
    "mlp": (mlp, 784, 1024),
}


class OutOfTime(Exception):
    pass


def compare_sides(work: Workload, with_ddp: bool, rounds: int, deadline: float) -> bool:
    """Returns whether no side failed. One that does leaves the other comparisons to run."""

    def rate(side: Side, work: Workload) -> Measured:
        def is_late() -> bool:
            return time.monotonic() > deadline

        if is_late() or not (measured := side.run(work, is_late)):
            raise OutOfTime
        return measured

    pair = replace(work, workers=2, steps=max(2, work.steps // 4))  # its steps take far longer
    groups = {"1 worker": (work, "a plain loop", alone), "2 workers": (pair, "DDP", ddp)}
    succeeded = True
    for workers, (each, name, peer) in groups.items():
        title = f"{work.model.__name__}{', compiled' * work.compiled}, {workers}"
        sides = {"psmesh": partial(rate, Side({}), each), name: partial(rate, Side(peer), each)}
        if peer is ddp and not with_ddp:
            del sides[name]
        try:
            compare(title, "steps/s", sides, rounds)
        except OutOfTime:
            print("  not measured: --seconds ran out")
        except Exception:
            traceback.print_exc()
            succeeded = False
    return succeeded


def main() -> None:
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--compile", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument("--peers", choices=["all", "plain"], default="all", help="plain: no DDP")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then the rest is left out")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    parser.add_argument("--rows", type=int, help="for each worker and step")
    parser.add_argument("--steps", type=int, default=40, help="to warm up, and as many to time")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if options.device == "cuda":
        print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_properties(0).name}")
    succeeded = True
    for compiled, name in product(options.compile, options.models):
        model, width, rows = MODELS[name]
        work = Workload(model, options.steps, 2, 1, options.rows or rows, width=width)
        work = replace(work, device=options.device, precision="bf16", compiled=compiled == "yes")
        succeeded &= compare_sides(work, options.peers == "all", options.rounds, deadline)
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
