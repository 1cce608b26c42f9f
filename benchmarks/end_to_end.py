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


def timed(rows, train) -> list[float]:
    """Two fits in one session."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        weights = train(rows)
        seconds.append(time.perf_counter() - began)
    model = MLP(SIZES)
    model.load_state_dict(weights)
    pixels, labels = map(torch.from_numpy, fashion_mnist.arrays("test"))
    if (model(pixels).argmax(1) == labels).float().mean() < 0.82:
        raise RuntimeError(f"{train} did not learn")
    return seconds


def main() -> None:
    rounds = arguments(__doc__, rounds=3).parse_args().rounds
    peer = partial(distributor.train, epochs=EPOCHS)
    fits = {
        "psmesh": with_psmesh,
        "TorchDistributor, default loader": partial(peer, loaders=1),
        "TorchDistributor, loading in line": peer,
    }
    later: dict[str, list[float]] = {name: [] for name in fits}

    def first(name: str) -> float:
        seconds, second = in_fresh_session(timed, fits[name])
        later[name].append(second)
        return seconds

    compare("The first fit of a session", "s", {n: partial(first, n) for n in fits}, rounds)
    compare("Its second fit", "s", {name: later[name].pop for name in fits}, rounds)


if __name__ == "__main__":
    main()
