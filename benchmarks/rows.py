"""Rows in order, and a very large tensor, each in a fresh session on local[2]."""

import tempfile
from functools import partial

import torch
from pyspark.sql import functions as F

from benchmarks.compare import run_parts
from benchmarks.fresh import DATA, in_fresh_session
from benchmarks.nets import SMALL_MLP
from ps import Mesh
from spark_jobs import Trainer, load


def _fit(rows, validation=None, **settings):
    job = {"model": SMALL_MLP, "loss": "cross_entropy", "mesh": Mesh(workers=2)}
    return Trainer(**job | settings).fit(rows, validation)


def _ordered(rows) -> str:
    test = rows.sparkSession.read.parquet(str(DATA / "test.parquet"))
    orders = {"sorted by label": rows.orderBy("label"), "shuffled": rows.orderBy(F.rand(0))}
    fits = {name: _fit(each, test, metrics=["accuracy"]) for name, each in orders.items()}
    same = all(map(torch.equal, *(fit.model.parameters() for fit in fits.values())))
    lines = [
        f"  {name}: accuracy {fit.history[-1]['val_accuracy']:.4f}" for name, fit in fits.items()
    ]
    return "\n".join([*lines, f"  the weights are {'the same' if same else 'not the same'}"])


def order(rounds: int) -> None:
    print("\nThe order of the rows", in_fresh_session(_ordered), sep="\n")


def _huge(rows) -> str:
    model = partial(torch.nn.Linear, 784, 690_000, bias=False)
    job = {"optimizer": lambda m: torch.optim.SGD(m.parameters(), lr=0.1), "batch_size": 8}
    with tempfile.TemporaryDirectory() as folder:
        result = _fit(rows.limit(16), model=model, mesh=Mesh(workers=1), run_dir=folder, **job)
        whole = torch.equal(load(f"{folder}/model").model.weight, result.model.weight)
    size, moved = result.model.weight.nbytes / 2**30, result.model.weight.max().item() > 784**-0.5
    return f"  {size:.2f} GiB: trained {moved}, saved and loaded whole {whole}"


def tensor(rounds: int) -> None:
    print("\nOne tensor over 2 GiB", in_fresh_session(_huge), sep="\n")


if __name__ == "__main__":
    run_parts(__doc__, order, tensor)
