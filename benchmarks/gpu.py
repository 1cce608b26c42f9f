"""On one GPU, with no Spark: a worker beside a plain loop, and two workers beside DDP on gloo.

The peers' batches lie ready on the GPU; ours come from the spool. All compute in fp32.
"""

from functools import partial

import torch
from torch import nn

from benchmarks.compare import arguments, compare
from benchmarks.ours import psmesh
from benchmarks.peers import alone, ddp, run_peer
from benchmarks.workload import Workload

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


def transformer() -> nn.Module:
    """Of BERT-base's size, over 128 tokens."""
    layer = partial(nn.TransformerEncoderLayer, 768, 12, 3072, batch_first=True, norm_first=True)
    layers = [nn.Unflatten(1, (128, 16)), nn.Linear(16, 768), *(layer() for _ in range(12))]
    return nn.Sequential(*layers, nn.Linear(768, 2), nn.Flatten(), nn.Linear(256, 10))


def main() -> None:
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    parser.add_argument("--rows", type=int, default=32, help="for each worker and step")
    parser.add_argument("--steps", type=int, default=15, help="in each of 3 epochs")
    options = parser.parse_args()
    for model, width in ((resnet50, 3 * SIDE * SIDE), (transformer, 128 * 16)):
        for workers, name, peer in ((1, "a plain loop", alone), (2, "DDP", ddp)):
            work = Workload(
                model, options.steps, 3, workers, options.rows, width=width, device=options.device
            )
            sides = {"psmesh": partial(psmesh, work), name: partial(run_peer, work, peer)}
            compare(f"{model.__name__}, workers={workers}", "steps/s", sides, options.rounds)


if __name__ == "__main__":
    main()
