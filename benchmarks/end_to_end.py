"""From a DataFrame to a trained Fashion-MNIST model, beside TorchDistributor, on local[2]."""

import time
from functools import partial

import torch

from benchmarks import distributor
from benchmarks.compare import arguments, compare
from benchmarks.distributor import BATCH_SIZE, LEARNING_RATE, SIZES, WORKERS
from benchmarks.fresh import in_fresh_session
from examples import fashion_mnist
from ps import Mesh
from ps_models import MLP
from spark_jobs import Trainer

EPOCHS = 3


def with_psmesh(rows) -> dict:
    trainer = Trainer(
        model=MLP(SIZES),
        loss="cross_entropy",
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE),
        batch_size=BATCH_SIZE,
        epochs=EPOCHS,
        mesh=Mesh(workers=WORKERS),
    )
    return trainer.fit(rows).model.state_dict()


def with_distributor(rows) -> dict:
    return distributor.train(rows, 60_000, EPOCHS)


def timed(rows, train, earlier_fits: int) -> float:
    for _ in range(earlier_fits + 1):
        began = time.perf_counter()
        weights = train(rows)
        seconds = time.perf_counter() - began
    model = MLP(SIZES)
    model.load_state_dict(weights)
    pixels, labels = map(torch.from_numpy, fashion_mnist.arrays("test"))
    if (model(pixels).argmax(1) == labels).float().mean() < 0.82:
        raise RuntimeError(f"{train.__name__} did not learn")
    return seconds


def main() -> None:
    rounds = arguments(__doc__, rounds=3).parse_args().rounds
    for earlier_fits, title in enumerate(["The first fit of a session", "A second fit"]):
        sides = {
            "psmesh": partial(in_fresh_session, timed, with_psmesh, earlier_fits),
            "TorchDistributor": partial(in_fresh_session, timed, with_distributor, earlier_fits),
        }
        compare(title, "s", sides, rounds)


if __name__ == "__main__":
    main()
