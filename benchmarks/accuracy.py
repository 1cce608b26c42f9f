"""What modes and codecs cost in accuracy, and save in bytes, on Fashion-MNIST.

4 workers, batches of 256, 5 epochs, and Adam falling linearly from 2e-3 to 0. Nothing is timed.
"""

import argparse
from statistics import mean

import torch

from benchmarks.nets import NETS, SMALL_MLP
from examples import fashion_mnist
from ps.model.copies import build_model
from tests.support.mesh import Rows, train

SCHEMES = {
    "sync": {},
    "int8": {"codec": "int8"},
    "int4": {"codec": "int4"},
    "stale": {"mode": "stale"},
    "async": {"mode": "async"},
    "local_sgd": {"mode": "local_sgd"},
    "local_sgd+int4": {"mode": "local_sgd", "codec": "int4"},
    "threshold": {"mode": "local_sgd", "codec": "threshold"},
}


class Fashion(Rows):
    """Each node reads the files for itself."""

    def __call__(self, rank: int, workers: int):
        features, label = fashion_mnist.arrays("train")
        yield from Rows({"features": features, "label": label}, self.validation)(rank, workers)


def trial(net, mesh: dict, seed: int, validate: bool) -> tuple[float, list[dict]]:
    """The accuracy of the returned model, and the history."""
    pixels, labels = map(torch.from_numpy, fashion_mnist.arrays("test"))
    held = {"features": pixels[:1000].numpy(), "label": labels[:1000].numpy()}
    fitted = train(
        build_model(net, seed),
        Fashion({}, held if validate else None),
        workers=4,
        mesh=mesh,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 2e-3),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.LinearLR(
            optimizer, 1, 0, steps
        ),
        batch_size=256,
        epochs=5,
        seed=seed,
    )
    with torch.no_grad():
        guesses = torch.cat([fitted.model(part).argmax(1) for part in pixels.split(500)])
    return 100 * float((guesses == labels).double().mean()), fitted.history


def main() -> None:
    nets = NETS | {"MLP": SMALL_MLP}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=nets, default=list(nets))
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="`threshold` then sends more")
    options = parser.parse_args()
    for net in options.nets:
        # In fp32, each parameter goes from 3 workers to its owner, and back.
        plain = 2 * 3 * sum(parameter.nbytes for parameter in nets[net]().parameters())
        for scheme in options.schemes:
            trials = [
                trial(nets[net], SCHEMES[scheme], seed, options.validate)
                for seed in range(options.seeds)
            ]
            scores, records = [s for s, _ in trials], [r for _, history in trials for r in history]
            sent = sum(record["bytes_sent"] for record in records)
            fewer = plain * sum(record["steps"] for record in records) / sent
            ages = [
                f"{name} mean {mean(r[f'{name}_mean'] for r in records):.1f}, "
                f"most {max(r[f'{name}_max'] for r in records)}"
                for name in ("staleness", "gradient_age")
                if f"{name}_mean" in records[0]
            ]
            print(
                f"{net:<12}{scheme:<16}{mean(scores):.2f}% ({min(scores):.2f} to {max(scores):.2f})"
                f"  {fewer:6.1f}x fewer bytes  {'; '.join(ages)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
