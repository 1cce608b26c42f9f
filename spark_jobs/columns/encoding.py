"""`encode=True`: turns columns of any plain type, with gaps, into floats.

Spark and pandas only bring a column into one of two forms, doubles or strings. All the rest happens
here, so a row is encoded alike wherever it is scored. A date is the seconds since 1970 on its wall
clock.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

MOST_CATEGORIES = 256
# Texts that stand for a gap, as they do for pandas.
GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
_DAY = 86_400
_PERIODS = (365.2425 * _DAY, 365.2425 * _DAY / 12, 7 * _DAY, _DAY)


class Number(Struct, frozen=True, tag=True):
    """Standardised. A gap gets the mean and, if training had any, a flag."""

    mean: float = 0.0
    scale: float = 1.0
    flagged: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def encode(self, array: pa.Array) -> NDArray[Any]:
        values = array.to_numpy(zero_copy_only=False)  # in which a null is NaN
        gaps = ~np.isfinite(values)
        parts = self._parts(np.where(gaps, self.mean, values))
        return np.stack([*(np.where(gaps, 0, part) for part in parts), gaps][: self.width], 1)

    def _parts(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        return [(values - self.mean) / self.scale]


class Date(Number, frozen=True):
    """As a number, and its place in the year, the month, the week and perhaps the day."""

    zone: str = "UTC"  # whose wall clock a timestamp is read on
    timed: bool = False

    @property
    def width(self) -> int:
        return super().width + 2 * (3 + self.timed)

    def _parts(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        turns = [values / period for period in _PERIODS[: 3 + self.timed]]
        month = (days := (values // _DAY).astype("datetime64[D]")).astype("datetime64[M]")
        turns[1] = (days - month) / ((month + 1).astype("datetime64[D]") - month)
        waves = (wave(2 * math.pi * each) for each in turns for wave in (np.sin, np.cos))
        return [*super()._parts(values), *waves]


class Category(Struct, frozen=True, tag=True):
    """A place for each common value, one for all others and, if training had any, one for gaps."""

    values: tuple[str, ...] = ()
    flagged: bool = False

    @property
    def width(self) -> int:
        return len(self.values) + 1 + self.flagged

    def encode(self, array: pa.Array) -> NDArray[Any]:
        known, others = pa.array([*self.values, *GAPS], array.type), len(self.values)
        texts = pc.utf8_trim(array, " ").fill_null("")
        if (found := pc.index_in(texts, known)).null_count:
            found = pc.coalesce(found, pc.index_in(_loosely(texts), _loosely(known[:others])))
        found = found.fill_null(-1).to_numpy()
        places = np.where(found < 0, others, np.where(found < others, found, self.width - 1))
        encoded = np.zeros((len(array), self.width), np.float32)
        encoded[np.arange(len(array)), places] = 1
        return encoded


def _loosely(texts: pa.Array) -> pa.Array:
    """A reader may have given a column another type, which is spelt otherwise: 1, 1.0 or True."""
    for pattern, plain in ((r"^(-?\d+)\.0$", r"\1"), ("(?i)^true$", "1"), ("(?i)^false$", "0")):
        texts = pc.replace_substring_regex(texts, pattern, plain)
    return texts


Encoder = Number | Date | Category


def learn_category(counts: Iterable[tuple[str, int]], rows: int, gaps: int) -> Category:
    """`counts` has at least the commonest values."""
    least = min(10, max(2, rows // 100))
    ranked = sorted(counts, key=lambda each: (-each[1], each[0]))
    common = [value for value, count in ranked[:MOST_CATEGORIES] if count >= least]
    return Category(tuple(sorted(common)), flagged=gaps > 0)


def rounded(mean: float | None, spread: float | None) -> tuple[float, float]:
    """Sums differ in their last bits with the order of the rows, and a resumed run's must not."""
    if mean is None:
        return 0.0, 1.0
    if not spread or spread < 1e-12 * abs(mean):
        return float(f"{mean:.12g}"), 1.0
    digits = 4 - math.floor(math.log10(spread))
    return round(mean, digits), round(spread, digits)
