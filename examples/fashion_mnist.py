"""Writes Fashion-MNIST (Zalando Research, MIT licence) as Parquet: `fashion_mnist.py DIRECTORY`."""

import gzip
import hashlib
import io
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
PUBLISHER = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the unpacked files, since Debian compresses them anew.
SHA256 = {
    "t10k-images-idx3-ubyte.gz": (
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"
    ),
    "train-images-idx3-ubyte.gz": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": (
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"
    ),
}


def fetch(name: str, installed: Path = DEBIAN, publisher: str = PUBLISHER) -> bytes:
    if (installed / name).exists():
        return gzip.decompress((installed / name).read_bytes())
    try:
        with urllib.request.urlopen(f"{publisher}/{name}", timeout=60) as response:
            data = gzip.decompress(response.read())
    except OSError as error:
        sys.exit(f"cannot download {name} ({error}): try `apt-get install dataset-fashion-mnist`")
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        sys.exit(f"{publisher}/{name} fails its checksum")
    return data


def arrays(split: str) -> tuple[np.ndarray, np.ndarray]:
    """Pixels from 0 to 1, of shape (n, 784), and classes. `split` is "train" or "test"."""
    prefix = {"train": "train", "test": "t10k"}[split]
    pixels = np.frombuffer(fetch(f"{prefix}-images-idx3-ubyte.gz"), np.uint8, offset=16)
    labels = np.frombuffer(fetch(f"{prefix}-labels-idx1-ubyte.gz"), np.uint8, offset=8)
    return pixels.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)


def encoded(split: str, rows: int):
    """The first rows, as a pandas DataFrame of `png` files and their `label`."""
    import pandas as pd
    from PIL import Image

    def png(pixels: np.ndarray) -> bytes:
        file = io.BytesIO()
        Image.fromarray((pixels.reshape(28, 28) * 255).round().astype(np.uint8)).save(file, "png")
        return file.getvalue()

    images, labels = arrays(split)
    return pd.DataFrame({"png": list(map(png, images[:rows])), "label": labels[:rows]})


def write_parquet(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        if not (target := directory / f"{split}.parquet").exists():
            pixels, labels = arrays(split)
            features = pa.FixedSizeListArray.from_arrays(pixels.ravel(), 784)
            draft = target.with_suffix(".draft")
            # Small row groups, so that Spark can read the file in parallel.
            table = pa.table({"features": features, "label": labels})
            pq.write_table(table, draft, row_group_size=2500)
            draft.rename(target)


if __name__ == "__main__":
    write_parquet(Path(sys.argv[1]))
