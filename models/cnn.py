"""A small convolutional classifier."""

from collections.abc import Sequence

from torch import Tensor, nn


class CNN(nn.Module):
    """A block of convolution, BatchNorm, ReLU and pooling per entry of `channels`, then a head.

    `shape` is one image's (channels, height, width). Rows may arrive flat.
    """

    def __init__(
        self,
        shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        channels: Sequence[int] = (16, 32),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        depth, height, width = self.shape
        self.layers = nn.Sequential()
        for wider in channels:
            self.layers.append(nn.Conv2d(depth, wider, 3, padding=1, bias=False))
            self.layers.extend([nn.BatchNorm2d(wider), nn.ReLU(), nn.MaxPool2d(2)])
            depth, height, width = wider, height // 2, width // 2
        head = nn.Linear(depth * height * width, classes)
        self.layers.extend([nn.Flatten(), nn.Dropout(dropout), head])

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images.reshape(len(images), *self.shape))
        return logits
