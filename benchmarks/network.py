"""Step rate and bytes on test hosts with shaped links, beside the peers. Needs root."""

import json
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.compare import compare, run_parts
from benchmarks.nets import LARGE_MLP, NETS
from benchmarks.ours import run_psmesh
from benchmarks.sides import SIDES, Side
from benchmarks.workload import Measured, Workload
from ps.coordinator.world import Pace

RATES = Path("build/network.json")  # for `benchmarks.target`


def sized(work: Workload, side: Side, alone: float, seconds: float) -> Workload:
    """With epochs of about so many `seconds`. `alone` is the step rate with no exchange."""
    bits = 32 * sum(parameter.numel() for parameter in work.model().parameters())
    wire = side.share * bits * 2 * (1 - 1 / work.workers) / (work.megabits * 1e6)
    return replace(work, steps=side.period * max(1, round(seconds / (side.period / alone + wire))))


def measure(work: Workload, names: list[str], rounds: int, seconds: float) -> dict[str, float]:
    """Ratios are to the last of `names`."""
    alone = SIDES["no exchange"].run(work).rate
    sent = {}

    def run(name: str) -> Measured:
        measured = SIDES[name].run(sized(work, SIDES[name], alone, seconds))
        sent[name] = measured.bytes
        return measured

    title = f"{work.workers} workers, {work.megabits} Mbit/s"
    rates = compare(title, "steps/s", {name: partial(run, name) for name in names}, rounds)
    print("  kB a step:", ", ".join(f"{name} {count / 1e3:,.1f}" for name, count in sent.items()))
    return rates


def headline(rounds: int) -> None:
    """The large MLP at 1 Gbit/s, with longer runs."""
    names = [
        name for name in SIDES if "local" not in name and name not in ("DDP", "psmesh threshold")
    ]
    measure(Workload(LARGE_MLP, 10, megabits=1000), [*names, "DDP"], rounds, seconds=2)


def snapshots(rounds: int) -> None:
    """`local_sgd` with `int4` beside the ceiling, over a run that holds two saves or more."""

    def ours(work: Workload) -> Measured:
        watch = run_psmesh(work, Pace(share=0.25), **SIDES["psmesh local_sgd int4"].how)
        saves = [record["snapshot_bytes"] for record in watch.records[:-1]]
        print(f"    {sum(map(bool, saves))} epochs held saves, of {sum(saves) / 1e6:.0f} MB in all")
        return work.measure(watch.readings)

    for megabits, epochs in ((1000, 8), (100, 24)):
        work = Workload(LARGE_MLP, 100, epochs, megabits=megabits)
        ceiling = partial(SIDES["no exchange"].run, replace(work, epochs=4))
        sides = {"psmesh local_sgd int4": partial(ours, work), "no exchange": ceiling}
        compare(f"With snapshots, {megabits} Mbit/s", "steps/s", sides, rounds)


def matrix(rounds: int) -> None:
    """Every model, worker count and link."""
    found = []
    for net, workers, megabits in product(NETS, (2, 4), (1000, 100)):
        print(f"\n{net}", end="")
        work = Workload(NETS[net], 10, epochs=2, workers=workers, megabits=megabits)
        rates = measure(work, list(SIDES), rounds, seconds=1.2)
        found.append({"net": net, "workers": workers, "megabits": megabits, "rates": rates})
    RATES.parent.mkdir(exist_ok=True)
    RATES.write_text(json.dumps(found))


if __name__ == "__main__":
    run_parts(__doc__, headline, snapshots, matrix)
