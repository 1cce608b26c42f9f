"""The models of the benchmarks. All but the language model take Fashion-MNIST's rows."""

from functools import partial
from itertools import pairwise, starmap

import torch
from torch import nn

from ps_models import CNN, MLP


def blocks(width: int, depth: int, hidden: int, heads: int) -> list[nn.Module]:
    layer = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=True)
    return [layer(width, heads, hidden) for _ in range(depth)]


class Transformer(nn.Module):
    """It reads the 16 patches of an image."""

    def __init__(self, width: int = 64, depth: int = 2, hidden: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.place = nn.Parameter(0.02 * torch.randn(16, width))
        self.embed = nn.Linear(49, width)
        self.layers = nn.Sequential(*blocks(width, depth, hidden, heads))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        patches = x.view(-1, 4, 7, 4, 7).transpose(2, 3).reshape(-1, 16, 49)
        return self.head(self.layers(self.embed(patches) + self.place).mean(1))


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.long = nn.Sequential(first, nn.ReLU(), second)
        self.short = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.long(x) + self.short(x)).relu()


def resnet18() -> nn.Module:
    stem = nn.Unflatten(1, (1, 28, 28)), convolution(1, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    stages = starmap(Residual, pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


class LanguageModel(nn.Module):
    """Predicts each next byte of `CONTEXT` bytes of text. Classes are its second dimension."""

    CONTEXT = 32

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.place = nn.Parameter(0.02 * torch.randn(self.CONTEXT, width))
        self.embed = nn.Embedding(128, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.layers = nn.ModuleList(blocks(width, 2, 2 * width, 4))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(self.CONTEXT, text.device)
        hidden = self.embed(text) + self.place
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


SMALL_MLP = partial(MLP, (784, 256, 128, 10))
LARGE_MLP = partial(MLP, (784, 2048, 2048, 10))
LARGE_TRANSFORMER = partial(Transformer, 512, 7, 2048, 8)  # 22M parameters
NETS = {"MLP": LARGE_MLP, "CNN": CNN, "transformer": Transformer}
