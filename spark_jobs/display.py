"""What the user sees of a fit: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ps.state.progress import Record

_LINE_SECONDS = 30.0


class Display:
    """Shows a fit's progress, and passes each record to the user's callbacks."""

    def __init__(
        self, epochs: int, callbacks: Sequence[Callable[[Record], object]], steps: bool = False
    ) -> None:
        """`steps` says that records close inside an epoch too."""
        self._steps = steps
        self._epochs = epochs
        self._callbacks = callbacks
        self._began = self._spoke = time.monotonic()
        self._devices: Counter[str] = Counter()
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
            self._bar = Progress(
                "{task.description}",
                *columns,
                console=Console(stderr=True, markup=False, emoji=False, highlight=False),
                transient=True,
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("loading rows", total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def loading(self, rows: int, size: int) -> None:
        rate = size / 1e6 / (time.monotonic() - self._began)
        text = f"loading: {rows:,} rows, {rate:,.0f} MB/s" if rows else "loading rows"
        if self._bar:
            self._bar.update(self._task, description=text)
        elif time.monotonic() - self._spoke > _LINE_SECONDS:
            self._say(text)

    def assembled(self, devices: Sequence[str]) -> None:
        kinds = Counter(device.partition(":")[0] for device in devices)
        if kinds != self._devices:
            self._devices = kinds
            places = [f"{n} worker{'s' * (n > 1)} on {kind}" for kind, n in kinds.items()]
            self._say(f"training with {' and '.join(places)}")

    def progress(self, step: int, total: int) -> None:
        if self._bar:
            self._bar.update(self._task, description="step", completed=step, total=total)
        elif time.monotonic() - self._spoke > _LINE_SECONDS:
            self._say(f"step {step:,} of {total:,}")

    def record(self, record: Record) -> None:
        counts = [f"{record[key]:,} {key}" for key in ("rows", "skipped") if record[key]]
        step = f", step {record['step']:,}" if self._steps else ""
        self._say(
            f"epoch {record['epoch']}/{self._epochs}{step}  {format_scores(record)}  "
            f"({', '.join(counts)}, {record['seconds']:.1f} s)"
        )
        for callback in self._callbacks:
            callback(record)

    def _say(self, line: str) -> None:
        self._spoke = time.monotonic()
        print(line, file=sys.stderr, flush=True)


def format_scores(record: Mapping[str, Any]) -> str:
    scores = {k: v for k, v in record.items() if k == "loss" or k.startswith("val_")}
    return "  ".join(f"{k} {v:.4f}" for k, v in scores.items() if isinstance(v, int | float))
