"""Curves over the steps of a run, laid out for the page to draw."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ps.state.progress import RECORD_KEYS, Record
from spark_jobs.report.records import number, numbers

Point = tuple[float, float]
Series = dict[str, list[Point]]

LEFT, RIGHT, TOP, BOTTOM = 56, 384, 10, 180  # of the plot, in a picture of 400 by 216
_MOST_CURVES = 8  # the page has as many colours
_MOST_POINTS = 400
_OF_STEPS = {"loss": "Loss of a step", "lr": "Learning rate", "grad_norm": "Gradient norm"}


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]  # in the picture
    values: list[Point]  # each one's step and value


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    left_out: int
    steps: list[tuple[float, str]]  # ticks: their place and label
    levels: list[tuple[float, str]]
    recoveries: list[float]


class Axis:
    """Round numbers that enclose `low` and `high`, laid from `start` to `stop`."""

    def __init__(
        self, low: float, high: float, start: float, stop: float, finest: float = 0.0
    ) -> None:
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
        rough = max(high / 5 - low / 5, finest)
        power = 10.0 ** math.floor(math.log10(rough))
        self._gap = next(n * power for n in (1, 2, 5, 10) if n * power >= rough * 0.999)
        self._first, self._last = math.floor(low / self._gap), math.ceil(high / self._gap)
        self._start, self._stop = start, stop

    def place(self, value: float) -> float:
        share = (value / self._gap - self._first) / (self._last - self._first)
        return round(self._start + share * (self._stop - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        values = (n * self._gap for n in range(self._first, self._last + 1))
        return [(self.place(value), _tick_label(value)) for value in values]


class Charts:
    """A run's charts. Each record is plotted at the total of the steps up to it."""

    def __init__(self, records: Sequence[Record], points: Sequence[Record] = ()) -> None:
        """`points` are those within the records. A long run shows some of them."""
        self._points = [
            (point["step"], point) for point in points[:: -(-len(points) // _MOST_POINTS) or 1]
        ]
        steps = itertools.accumulate(number(record.get("steps")) or 0 for record in records)
        self._records = list(zip(steps, records, strict=True))
        self._x = Axis(
            0, max(step for step, _ in self._records + self._points), LEFT, RIGHT, finest=1
        )

    def scores(self) -> Iterator[Chart]:
        yield from self._chart("Loss", self._series("loss", "val_loss"))
        for key, title in _OF_STEPS.items():
            yield from self._chart(title, self._series(key, of=self._points))
        keys = dict.fromkeys(key for _, record in self._records for key in record)
        for key in (key for key in keys if key not in RECORD_KEYS and f"val_{key}" not in keys):
            pair = [key.removeprefix("val_")] * (
                key.removeprefix("val_") in keys.keys() - RECORD_KEYS
            )
            yield from self._chart(key, self._series(*dict.fromkeys([*pair, key])))

    def speeds(self) -> Iterator[Chart]:
        yield from self._chart("Rows a second", self._ratios("seconds", rows="rows"), 0)
        if (
            len(
                {
                    record.get("workers")
                    for _, record in self._records
                    if number(record.get("workers"))
                }
            )
            > 1
        ):
            yield from self._chart("Workers", self._series("workers"), 0)
        sent = self._ratios("steps", exchange="bytes_sent", snapshots="snapshot_bytes")
        yield from self._chart("Bytes sent a step", sent, 0)
        for title, key in (("Staleness", "staleness"), ("Gradient age", "gradient_age")):
            yield from self._chart(title, self._series(f"{key}_mean", f"{key}_max"), 0)

    def _series(self, *keys: str, of: Sequence[tuple[float, Record]] | None = None) -> Series:
        series: Series = defaultdict(list)
        for key, (step, record) in itertools.product(keys, self._records if of is None else of):
            for name, value in numbers(key, record.get(key)):
                series[name].append((step, value))
        return series

    def _ratios(self, per: str, **keys: str) -> Series:
        series: Series = defaultdict(list)
        for (name, key), (step, record) in itertools.product(keys.items(), self._records):
            above, below = number(record.get(key)), number(record.get(per))
            if above is not None and below:
                series[name].append((step, above / below))
        return series

    def _chart(self, title: str, series: Series, *floor: float) -> Iterator[Chart]:
        """Yields the chart of `series`, or nothing if it has no numbers."""
        shown = dict(itertools.islice(series.items(), _MOST_CURVES))
        if not shown:
            return
        levels = [*floor, *(value for values in shown.values() for _, value in values)]
        x, y = self._x, Axis(min(levels), max(levels), BOTTOM, TOP)
        curves = [
            Curve(name, [(x.place(step), y.place(value)) for step, value in values], values)
            for name, values in shown.items()
        ]
        recoveries = [x.place(step) for step, record in self._records if record.get("recoveries")]
        yield Chart(title, curves, len(series) - len(shown), x.ticks(), y.ticks(), recoveries)


def _tick_label(value: float) -> str:
    """A short label, with enough digits to tell close ticks apart."""
    for factor, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if factor <= abs(value) < factor * 1000:
            return f"{value / factor:.6g}{prefix}"
    return f"{value:.6g}"
