"""Trains a CNN on PNG files in a binary column: `spark-submit images.py [ROWS] [EPOCHS]`.

The data is Fashion-MNIST (Zalando Research, MIT licence).
"""

import io
import sys

import numpy as np
import torch
from fashion_mnist import arrays, encoded
from PIL import Image
from pyspark.sql import SparkSession
from sklearn.linear_model import RidgeClassifier

from ps_models import CNN
from spark_jobs import Trainer

rows, epochs = map(int, sys.argv[1:] or (60_000, 5))
spark = SparkSession.builder.config("spark.log.level", "ERROR").getOrCreate()
train, test = (spark.createDataFrame(encoded(split, rows)) for split in ("train", "test"))


def collate(columns, training):
    pixels = np.stack([Image.open(io.BytesIO(png)) for png in columns["png"]])
    images = torch.from_numpy(pixels) / 255
    if training:  # mirror half of them, and shift the batch by up to a pixel
        images = torch.where(torch.rand(len(images), 1, 1) < 0.5, images.flip(2), images)
        images = images.roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2))
    return images


result = Trainer(
    model=CNN,
    loss="cross_entropy",
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-3),
    scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
    features="png",
    collate=collate,
    metrics=["accuracy"],
    batch_size=128,
    epochs=epochs,
).fit(train)

print(f"model: accuracy {result.evaluate(test)['accuracy']:.3f}")
baseline = RidgeClassifier().fit(*(each[:rows] for each in arrays("train")))
accuracy = baseline.score(*(each[:rows] for each in arrays("test")))
print(f"baseline, a linear classifier of the pixels: accuracy {accuracy:.3f}")
