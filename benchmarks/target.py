"""Time to a target accuracy on Fashion-MNIST, with a plot. Run `benchmarks.network` first.

A replica is scored, which under `threshold` and between the exchanges of local SGD is ahead of the
shared weights. Every side here waits for all its workers, so a link changes when a step ends but
not what it computes. Steps to the target are therefore counted on loopback, and divided by the step
rate that was measured on each link.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from torch import nn

from benchmarks.nets import NETS
from benchmarks.network import RATES
from benchmarks.sides import SIDES
from benchmarks.workload import Workload
from examples import fashion_mnist
from tests.support.faults import claim

TARGETS = {"MLP": 84, "CNN": 85, "transformer": 80}  # percent
ROWS, EVERY, MOST_STEPS = 51_200, 25, 800
CURVES, PLOT = Path("build/curves.json"), Path("docs/time-to-accuracy.png")


class Examined(nn.Module):
    """One of the workers scores its replica on 4,000 test rows every so often."""

    def __init__(self, net: str, folder: str) -> None:
        super().__init__()
        self.model, self.folder, self.steps = NETS[net](), Path(folder), 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.steps:
            self.test = claim(self.folder / "examiner") and fashion_mnist.arrays("test")
        elif self.test and self.steps % EVERY == 0:
            pixels, labels = (torch.from_numpy(column[:4000]) for column in self.test)
            with torch.no_grad():
                guesses = torch.cat(
                    [self.model.eval()(part).argmax(1) for part in pixels.split(500)]
                )
            self.model.train()
            with (self.folder / "scores").open("a") as scores:
                scores.write(f"{100 * float((guesses == labels).double().mean())}\n")
        self.steps += 1
        return self.model(x)


def curve(net: str, workers: int, name: str) -> list[float]:
    """The accuracy after each `EVERY` steps, up to the first that reaches the target."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "scores").touch()

        def scores() -> list[float]:
            return list(map(float, file.read_text().split()))

        steps = ROWS // 128 // workers
        work = Workload(
            partial(Examined, net, folder), steps, MOST_STEPS // steps, workers, real=True
        )
        SIDES[name].run(work, enough=lambda: max(scores(), default=0) >= TARGETS[net])
        reached = [i for i, score in enumerate(scores()) if score >= TARGETS[net]]
        return scores()[: reached[0] + 1] if reached else scores()


def report(curves: dict[str, list[float]], cells: list[dict]) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    axes = figure.subplots(2, len(NETS))
    for cell in cells:
        net, workers, megabits = cell["net"], cell["workers"], cell["megabits"]
        print(f"\n{net} to {TARGETS[net]}%, {workers} workers, {megabits} Mbit/s")
        plot = axes[int(megabits == 100), list(NETS).index(net)]
        for name, rate in list(cell["rates"].items())[:-1]:
            scores = curves[f"{net} {workers} {name}"]
            times = [EVERY * (i + 1) / rate for i in range(len(scores))]
            more = "" if scores[-1] >= TARGETS[net] else "over "
            print(f"  {name:<24} {more}{EVERY * len(scores)} steps, {more}{times[-1]:.1f} s")
            if workers == 2:
                style = "-" if name.startswith("psmesh") else "--"
                plot.plot(times, scores, style, label=name, marker="o", markevery=[-1])
        plot.axhline(TARGETS[net], color="grey", linewidth=0.5)
        plot.set(title=f"{net}, 2 workers, {megabits} Mbit/s", xscale="log")
        plot.set(
            xlabel="seconds", ylabel="test accuracy, %", ylim=(TARGETS[net] - 15, TARGETS[net] + 3)
        )
    for plot in axes.flat:
        plot.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        plot.xaxis.set_major_formatter("{x:g}")
        plot.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(PLOT, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, choices=(2, 4), default=(2, 4))
    options = parser.parse_args()
    curves = json.loads(CURVES.read_text()) if CURVES.exists() else {}
    for net, workers, name in product(NETS, options.workers, list(SIDES)[:-1]):
        if (key := f"{net} {workers} {name}") not in curves:  # kept, as they take long
            curves[key] = curve(net, workers, name)
            CURVES.parent.mkdir(exist_ok=True)
            CURVES.write_text(json.dumps(curves))
    cells = json.loads(RATES.read_text())
    report(curves, [cell for cell in cells if cell["workers"] in options.workers])


if __name__ == "__main__":
    main()
