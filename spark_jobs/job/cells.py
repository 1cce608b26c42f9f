"""Giving types to the columns of a text file, from what all their cells look like."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError
from spark_jobs.columns.select import find, quoted
from spark_jobs.job import dates, numbers

log = logging.getLogger("psmesh")

_MISSING = r"(?i)^(|-|\.|\?|#?n/?a|<na>|nan|null|none|\\N)$"
_KINDS = {  # a cell that is no number is of the first that it matches, or else is "text"
    "missing": _MISSING,
    "flag": r"(?i)^(true|false)$",
    "list": r"^\[(\s*-?\d{1,18}\s*(,|(?=\])))*+\s*\]$",
    "array": r"^\[[-+\d.eE,\s]*\]$",
    **dates.KINDS,
    "garbled": r"^['(\p{Sc}\h\u2212+-]*\d[\d.,'\u2019_\h]*([eE][-+]?\d+)?[\p{Sc}%)\h-]*$",
}
_TYPES = {"flag": "boolean", "array": "array<double>", "list": "array<bigint>"}
_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Needs:
    """The columns that a model reads. Others keep their types, so "007" stays "007"."""

    columns: Collection[str]
    labels: Collection[str] = ()  # those of `columns` where strings would be taken for classes
    floats: Collection[str] = ()  # those where "3" stands for 3.0
    strings: Collection[str] = ()  # those that are known to hold text
    encoded: Collection[str] = ()  # those that may hold dates
    width: int | None = None  # of the features


@dataclass
class _ColumnProfile:
    """What one column holds."""

    where: str
    as_text: str  # how to keep it as it is
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by kind
    samples: dict[str, str] = field(default_factory=dict)  # by kind
    units: dict[str, str] = field(default_factory=dict)  # a sample of each; "" is for none
    decorated: bool = False  # some number has more than digits, marks and a sign

    def shown(self, kind: str) -> str:
        return repr(self.samples[kind][:60])

    def refusal(self, what: str) -> DataError:
        return DataError(f"{self.where} holds {what}. {self.as_text}")


def with_types(
    frame: DataFrame, path: str, needs: Needs, stated: Collection[str], decimal: str | None
) -> DataFrame:
    """Infers the needed columns' types, but for the `stated`. `decimal` is the user's mark."""
    fixed = {name.lower() for name in (*stated, *needs.strings)}
    found = {name: find(frame, name) for name in needs.columns}
    fields = {name: each for name, each in found.items() if name.lower() not in fixed}
    texts = {name: each.name for name, each in fields.items() if each.dataType == T.StringType()}
    profiles = _profile(frame, texts, path)
    numeric = [cells for cells in profiles.values() if _is_numeric(cells)]
    marks = {decimal} if decimal else numbers.marks([k for c in numeric for k in c.counts])
    changed = {}
    for name, each in fields.items():
        column, kind = quoted(each.name), each.dataType.simpleString()
        if (cells := profiles.get(name)) and _is_numeric(cells):
            column, kind = _numbers(_present(column, cells), cells, decimal, marks)
        elif cells and name in needs.encoded and (kinds := _date_kinds(cells)):
            column = dates.parse(_present(column, cells), kinds)
        elif cells and (kind := _choose(cells, name in needs.labels)) != "string":
            column = _parse(_present(column, cells), kind)
        elif cells and name in needs.labels:
            _compare_classes(frame.select(column), cells.where)
        if name in needs.floats and re.fullmatch("(array<)*(big)?int>*", kind):
            column = column.cast(re.sub("(big)?int", "double", kind))
        changed[each.name] = column.alias(each.name)
    return frame.select([changed.get(name, quoted(name)) for name in frame.columns])


def _profile(frame: DataFrame, columns: dict[str, str], path: str) -> dict[str, _ColumnProfile]:
    """Counts each column's cells by kind, in one pass."""
    profiles = {
        name: _ColumnProfile(
            f"column {name!r} of {path}",
            f"If the column is text, set the option schema to '`{name}` string'",
        )
        for name in columns
    }
    if not profiles:
        return profiles
    cell, bare = F.col("cell"), F.col("bare")
    every = F.array(*(F.trim(quoted(name)) for name in columns.values()))
    long = frame.select(F.posexplode(every).alias("place", "cell")).dropna()
    long = long.withColumn(
        "bare", F.when(cell.rlike(numbers.PLAIN), cell).otherwise(numbers.bare(cell))
    )
    kind = F.coalesce(
        *(F.when(bare.rlike(pattern), kind) for kind, pattern in numbers.KINDS.items()),
        *(F.when(cell.rlike(pattern), kind) for kind, pattern in _KINDS.items()),
        F.lit("text"),
    )
    unit = F.when(bare != cell, numbers.unit(cell))
    groups = long.groupBy("place", kind.alias("kind"), unit.alias("unit"))
    by_place = list(profiles.values())
    for row in groups.agg(F.count("*").alias("number"), F.max(cell).alias("sample")).collect():
        cells = by_place[row.place]
        cells.counts[row.kind] += row.number
        cells.samples[row.kind] = max(row.sample, cells.samples.get(row.kind, ""))
        if row.kind in numbers.KINDS:
            cells.units[row.unit or ""] = row.sample
            cells.decorated |= row.unit is not None
    return profiles


def _is_numeric(cells: _ColumnProfile) -> bool:
    return set(cells.counts) <= {"missing", *numbers.KINDS}


def _present(column: Column, cells: _ColumnProfile) -> Column:
    cell = F.trim(column)
    return F.when(~cell.rlike(_MISSING), cell) if "missing" in cells.counts else cell


def _numbers(
    cell: Column, cells: _ColumnProfile, decimal: str | None, marks: Collection[str]
) -> tuple[Column, str]:
    """The column as numbers, and their type. `marks` are the decimal marks of the whole file."""
    units, kinds = cells.units, set(cells.counts) - {"missing"}
    if len(units) > 1 and ("%" in units or len(units) > 1 + ("" in units)):
        both = " and ".join(repr(units[unit]) for unit in sorted(units)[-2:])
        raise cells.refusal(f"{both}, which differ in their units: write them alike")
    mark, percent = _decimal_mark(cells, decimal, marks), "%" in units
    kind = "bigint" if kinds and numbers.is_whole(kinds, mark) and not percent else "double"
    if cells.decorated:
        cell = numbers.bare(cell)
    if kinds - {"whole", "number"} or percent:
        cell = numbers.standard(cell, mark, percent)
    return cell.cast(kind), kind


def _decimal_mark(cells: _ColumnProfile, decimal: str | None, marks: Collection[str]) -> str:
    """A column's decimal mark: the user's, else what its cells prove, else the file's."""
    own = numbers.marks(cells.counts)
    proofs = [cells.shown(kind) for kind in sorted(cells.counts) if numbers.marks([kind])]
    if len(own | {decimal} if decimal else own) > 1:
        against = f", but the option decimal is {decimal!r}" if decimal else ""
        raise cells.refusal(
            f"{' and '.join(proofs)}{against}: write all its numbers with one decimal mark"
        )
    if len(known := own or set(marks)) == 1:
        return next(iter(known))
    if "unclear." in cells.counts or (known and "unclear," in cells.counts):
        kind = "unclear." if "unclear." in cells.counts else "unclear,"
        raise cells.refusal(
            f"{cells.shown(kind)}, whose mark may group thousands or begin a fraction: set the "
            "option decimal to '.' or ','"
        )
    if "unclear," in cells.counts:
        log.warning(
            "%s holds %s, which is read as a fraction. If the point groups thousands, set the "
            "option decimal to ','",
            cells.where,
            cells.shown("unclear,"),
        )
    return "."


def _date_kinds(cells: _ColumnProfile) -> set[str]:
    """Empty, unless most of the column's cells are dates. Then all must be."""
    kinds = set(cells.counts).intersection(dates.KINDS)
    strays = sorted(set(cells.counts) - kinds - {"missing"})
    if sum(map(cells.counts.__getitem__, kinds)) <= sum(map(cells.counts.__getitem__, strays)):
        return set()
    if strays:
        raise cells.refusal(
            f"{cells.shown(strays[0])}, beside {cells.shown(min(kinds))}, so cannot be read as "
            "dates. Correct it, or if it marks a missing value, set the option nullValue to it"
        )
    if dates.is_unclear(kinds):
        shown = " and ".join(cells.shown(k) for k in sorted(kinds) if k != "date ymd")
        raise cells.refusal(
            f"{shown}, so it is unclear whether the day or the month comes first: write dates as "
            "2024-12-31, or give the column the type date in the option schema, and set dateFormat"
        )
    return kinds


def _choose(cells: _ColumnProfile, is_label: bool) -> str:
    """The type of a column that holds more than numbers."""
    for kind in [kind for kind in dates.KINDS if kind in cells.counts]:  # here, they are just text
        cells.counts["text"] += cells.counts.pop(kind)
        cells.samples.setdefault("text", cells.samples[kind])
    counts = cells.counts
    present = set(counts) - {"missing"}
    if len(present) == 1 and present <= set(_TYPES):
        return _TYPES[present.pop()]
    if present == {"list", "array"}:
        return _TYPES["array"]
    values = [kind for kind in (*numbers.KINDS, *_TYPES, "garbled") if kind in counts]
    # A feature may be free text, of which some looks like numbers. Classes hardly do.
    if values and (is_label or sum(counts[kind] for kind in values) >= counts.get("text", 0)):
        stray = next(k for k in ("garbled", "text", "array", "list", "flag") if k in counts)
        among = f", beside {cells.shown(values[0])}" * (values[0] != stray)
        raise cells.refusal(
            f"{cells.shown(stray)}{among}, so cannot be read as numbers. Correct it, or if it "
            "marks a missing value, set the option nullValue to it"
        )
    if is_label and "missing" in counts:
        raise cells.refusal(
            f"{cells.shown('missing')}, which may be a class or a missing value. If it is "
            "missing, set the option nullValue to it"
        )
    return "string"


def _parse(cell: Column, kind: str) -> Column:
    if kind.startswith("array"):
        return F.from_json(cell, kind, {"mode": "failfast"})
    return cell.cast(kind)


def _compare_classes(labels: DataFrame, where: str) -> None:
    """Warns of two classes that may be one, spelt in two ways."""
    alike = defaultdict(list)
    for (name,) in labels.dropna().distinct().take(_MOST_CLASSES):
        alike[unicodedata.normalize("NFKC", name).casefold().strip(" .")].append(name)
    if names := next((sorted(each) for each in alike.values() if len(each) > 1), None):
        log.warning(
            "%s holds %a and %a, which count as two classes: if they are one, spell them alike",
            where,
            *names[:2],
        )
