"""Giving types to the columns of a text file, from what all their cells look like."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ps import DataError
from spark_jobs.columns.select import find, quoted

NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
_MISSING = r"(?i)^(|-|\.|\?|#?n/?a|<na>|nan|null|none|\\N)$"
_KINDS = {  # a cell is of the first that it matches, or else is "text"
    "whole": r"^[-+]?\d{1,18}$",
    "number": NUMBER,
    "missing": _MISSING,
    "flag": r"(?i)^(true|false)$",
    "list": r"^\[(\s*-?\d{1,18}\s*(,|(?=\])))*+\s*\]$",
    "array": r"^\[[-+\d.eE,\s]*\]$",
    "dressed": r"^['(\p{Sc}\h\u2212+-]*\d[\d.,'\u2019_\h]*([eE][-+]?\d+)?[\p{Sc}%)\h-]*$",
}
_TYPES = {"number": "double", "whole": "bigint", "flag": "boolean"}
_TYPES |= {"array": "array<double>", "list": "array<bigint>"}


@dataclass(frozen=True)
class Needs:
    """What a model asks of its data. Other columns stay as they are, so "007" stays "007"."""

    columns: Collection[str]
    labels: Collection[str] = ()  # those of `columns` where strings would be taken for classes
    floats: Collection[str] = ()  # those where "3" stands for 3.0
    strings: Collection[str] = ()  # those that are known to hold text
    width: int | None = None  # of the features


def with_types(
    frame: DataFrame, path: str, needs: Needs, stated: Collection[str], decimal: str
) -> DataFrame:
    """`stated` are the columns whose types the user gave."""
    fixed = {name.lower() for name in (*stated, *needs.strings)}
    found = {name: find(frame, name) for name in needs.columns}
    fields = {name: field for name, field in found.items() if name.lower() not in fixed}
    cells = {
        name: _cell(quoted(field.name), decimal)
        for name, field in fields.items()
        if field.dataType == T.StringType()
    }
    census = _census(frame, cells)
    changed = {}
    for name, field in fields.items():
        column, kind = quoted(field.name), field.dataType.simpleString()
        if name in cells:
            kind = _choose(census[name], name, path, name in needs.labels, decimal)
            column = column if kind == "string" else _parse(cells[name], kind, census[name])
        if name in needs.floats and re.fullmatch("(array<)*(big)?int>*", kind):
            column = column.cast(re.sub("(big)?int", "double", kind))
        changed[field.name] = column.alias(field.name)
    return frame.select([changed.get(name, quoted(name)) for name in frame.columns])


def _cell(column: Column, decimal: str) -> Column:
    """Under a decimal comma, the two marks change places: so "1.234" is refused as "1,234" is."""
    return F.trim(column if decimal == "." else F.translate(column, ",.", ".,"))


def _census(frame: DataFrame, cells: dict[str, Column]) -> dict[str, dict[str, Row]]:
    """For each column and kind of cell: their `number`, and a `sample`. It takes one pass."""
    census: dict[str, dict[str, Row]] = defaultdict(dict)
    if not cells:
        return census
    names = list(cells)
    long = frame.select(F.posexplode(F.array(*cells.values())).alias("place", "cell")).dropna()
    kinds = (F.when(F.col("cell").rlike(pattern), kind) for kind, pattern in _KINDS.items())
    groups = long.groupBy("place", F.coalesce(*kinds, F.lit("text")).alias("kind"))
    for row in groups.agg(F.count("*").alias("number"), F.max("cell").alias("sample")).collect():
        census[names[row.place]][row.kind] = row
    return census


def _choose(kinds: dict[str, Row], name: str, path: str, is_label: bool, decimal: str) -> str:
    def shown(kind: str) -> str:
        swap = str.maketrans(",.", ",." if decimal == "." else ".,")
        return repr(kinds[kind].sample[:60].translate(swap))

    present = set(kinds) - {"missing"}
    if len(present) == 1 and present <= set(_TYPES):
        return _TYPES[present.pop()]
    if present <= {"whole", "number"}:
        return "double"
    if present == {"list", "array"}:
        return _TYPES["array"]
    where = f"column {name!r} of {path}"
    as_text = f"If the column is text, set the option schema to '`{name}` string'"
    values = [kind for kind in (*_TYPES, "dressed") if kind in kinds]
    # A feature may be free text, of which some looks like numbers. Classes hardly do.
    texts = kinds["text"].number if "text" in kinds else 0
    if values and (is_label or sum(kinds[kind].number for kind in values) >= texts):
        stray = next(kind for kind in ("dressed", "text", "array", "list", "flag") if kind in kinds)
        fix = "Correct it, or if it marks a missing value, set the option nullValue to it"
        if stray == "dressed":
            fix = "Write numbers without units or grouping"
            if decimal == "." and "," in kinds[stray].sample:
                fix += ", or for decimal commas set the option decimal to ','"
        among = f", beside {shown(values[0])}" * (values[0] != stray)
        raise DataError(
            f"{where} holds {shown(stray)}{among}, so cannot be read as numbers. {fix}. {as_text}"
        )
    if is_label and "missing" in kinds:
        raise DataError(
            f"{where} holds {shown('missing')}, which may be a class or a missing value. If it "
            f"is missing, set the option nullValue to it. {as_text}"
        )
    return "string"


def _parse(cell: Column, kind: str, kinds: Collection[str]) -> Column:
    if "missing" in kinds:
        cell = F.when(~cell.rlike(_MISSING), cell)
    if kind.startswith("array"):
        return F.from_json(cell, kind, {"mode": "failfast"})
    return cell.cast(kind)
