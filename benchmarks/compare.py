"""Runs the sides of a comparison in turn, and prints medians, spread and ratios."""

import argparse
import os
import platform
from collections.abc import Callable, Mapping
from statistics import median
from typing import SupportsFloat

import torch


def arguments(doc: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--rounds", type=int, default=rounds, help="runs of each side")
    return parser


def run_parts(doc: str, *parts: Callable[[int], None]) -> None:
    """Each part takes the number of rounds. `--only` chooses among them."""
    named = {part.__name__: part for part in parts}
    parser = arguments(doc, rounds=3)
    parser.add_argument("--only", nargs="+", choices=named, default=list(named))
    options = parser.parse_args()
    for name in options.only:
        named[name](options.rounds)


def compare(
    title: str, unit: str, sides: Mapping[str, Callable[[], SupportsFloat]], rounds: int
) -> dict[str, float]:
    """A ratio is to the last side: the median over rounds, each compared within itself.

    Every other round runs backwards, so that a machine whose speed drifts favours nobody.
    """
    print(f"\n{title}")
    print(f"  {os.cpu_count()} cores, {platform.machine()}, torch {torch.__version__}", flush=True)
    runs: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            runs[name].append(float(sides[name]()))
    medians = {name: median(values) for name, values in runs.items()}
    *_, reference = runs.values()
    for name, values in runs.items():
        ratio = median(ours / theirs for ours, theirs in zip(values, reference, strict=True))
        print(
            f"  {name:<36} {medians[name]:9.4g} {unit}  ({min(values):.4g} to {max(values):.4g}, "
            f"{rounds} runs)  {ratio:.2f}x",
            flush=True,
        )
    return medians
