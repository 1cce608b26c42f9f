"""Recognising dates in the cells of a text file, however they are spelt."""

from collections.abc import Collection

from pyspark.sql import Column
from pyspark.sql import functions as F

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_NAME = rf"((?:{'|'.join(_MONTHS)})[a-z]*)\.?"
_DAY, _LOW, _HIGH = r"(\d\d?)", r"(0?\d|1[0-2])", r"(1[3-9]|[23]\d)"
_TIME = r"(?:[T ]+(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?([ap]m)? ?(Z|[-+]\d\d:?\d\d)?)?$"
# By kind: a pattern whose groups are the three parts of the date, and then the time's.
KINDS = {
    name: f"(?i)^{date}{_TIME}"
    for name, date in {
        "date ymd": rf"(\d{{4}})[-/.]{_DAY}[-/.]{_DAY}",
        "date d month y": rf"{_DAY}\.?[- ]{_NAME}[-, ]+(\d{{4}})",
        "date month d y": rf"{_NAME} {_DAY},? (\d{{4}})",
        "date dmy": rf"{_HIGH}[-/.]{_DAY}[-/.](\d{{4}})",
        "date mdy": rf"{_LOW}[-/]{_HIGH}[-/](\d{{4}})",
        "date d.m.y": rf"{_DAY}\.{_DAY}\.(\d{{4}})",
        "date unclear": rf"{_DAY}[-/]{_DAY}[-/](\d{{4}})",
    }.items()
}
_ORDERS = {  # the groups of the year, the month and the day
    "date ymd": (1, 2, 3),
    "date month d y": (3, 1, 2),
    "date mdy": (3, 1, 2),
}


def is_unclear(kinds: Collection[str]) -> bool:
    """Do the cells leave open whether the day or the month comes first?"""
    proofs = {"date dmy", "date mdy"}.intersection(kinds)
    return len(proofs) > 1 or ("date unclear" in kinds and not proofs)


def parse(cell: Column, kinds: Collection[str]) -> Column:
    """As timestamps. One with no offset is in the session's time zone."""
    parsed = []
    for kind in filter(kinds.__contains__, KINDS):
        like = "date mdy" if kind == "date unclear" and "date mdy" in kinds else kind
        year, month, day, time, half, offset = (
            F.regexp_extract(cell, KINDS[kind], group)
            for group in (*_ORDERS.get(like, (3, 2, 1)), 4, 5, 6)
        )
        if "month" in kind:
            name = F.lower(F.substring(month, 1, 3))
            month = F.call_function("array_position", F.lit(_MONTHS), name)  # as PySpark 3.5 needs
        time = F.when(time == "", "0:00").otherwise(time)
        time = F.when(half != "", F.regexp_replace(time, "^12", "0")).otherwise(time)
        time = F.regexp_replace(time, r"^(\d+:\d+)$", "$1:00")
        text = F.concat(F.concat_ws("-", year, month, day), F.lit(" "), time, F.upper(offset))
        later = F.make_dt_interval(hours=F.when(F.lower(half) == "pm", 12).otherwise(0))
        parsed.append(F.when(cell.rlike(KINDS[kind]), text.cast("timestamp") + later))
    return F.coalesce(*parsed)
