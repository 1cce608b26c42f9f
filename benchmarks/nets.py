"""The models of the benchmarks. All take Fashion-MNIST's rows."""

from functools import partial

import torch
from torch import nn

from ps_models import CNN, MLP


class Transformer(nn.Module):
    """Two layers over the 16 patches of an image."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.place = nn.Parameter(0.02 * torch.randn(16, width))
        self.embed = nn.Linear(49, width)
        layer = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(*(layer(width, 4, 2 * width) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        patches = x.view(-1, 4, 7, 4, 7).transpose(2, 3).reshape(-1, 16, 49)
        return self.head(self.layers(self.embed(patches) + self.place).mean(1))


SMALL_MLP = partial(MLP, (784, 256, 128, 10))
LARGE_MLP = partial(MLP, (784, 2048, 2048, 10))
NETS = {"MLP": LARGE_MLP, "CNN": CNN, "transformer": Transformer}
