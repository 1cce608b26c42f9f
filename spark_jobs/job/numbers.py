"""Numbers as spreadsheets show them: grouped, with either decimal mark, a currency or brackets."""

import re
from collections.abc import Collection

from pyspark.sql import Column
from pyspark.sql import functions as F

_EXPONENT = r"([eE][-+]?\d+)?"
_FORMS = {  # "D" is the decimal mark, and "G" the other one, which groups thousands
    "unclear": r"[1-9]\d{0,2}G\d{3}",  # or is that the decimal mark?
    "grouped": r"[1-9]\d{0,2}(G\d{3}){2,5}",
    "fraction": rf"((\d+D\d*|D\d+){_EXPONENT}|[1-9]\d{{0,2}}(G\d{{3}})+D\d+)",
}
OTHER_MARK = {".": ",", ",": "."}
# A bare number is of the first kind that it matches. A kind's name ends in its decimal mark.
KINDS = {
    "whole": r"^[-+]?\d{1,18}$",
    **{
        form + mark: "^[-+]?" + pattern.replace("D", f"[{mark}]").replace("G", f"[{other}]") + "$"
        for form, pattern in _FORMS.items()
        for mark, other in OTHER_MARK.items()
    },
    "number": rf"^[-+]?(\d+{_EXPONENT}|(?i:inf|infinity))$",
}
PLAIN = r"^[-+.,\deE]*(?<!-)$"  # `bare` has nothing to take off
_WIDE = "".join(chr(ord(each) + 0xFEE0) for each in "0123456789.,+-%") + "\N{MINUS SIGN}"
_DECORATIONS = (
    (r"^([-+(]?)\p{Sc}\h*|\h*[\p{Sc}%](?=[)-]?$)", "$1"),
    (r"^\((.*)\)$", "-$1"),
    (r"^([\d.,].*)-$", "-$1"),
    (r"(?<=(?<![\d.,])\d{1,3})[\h'\u2019](?=\d{3}(?!\d))", ""),
)


def is_number(text: str) -> bool:
    return any(re.match(pattern, text) for pattern in KINDS.values())


def bare(cell: Column) -> Column:
    """Strips a cell's unit and thousands spaces, and puts a plain minus sign in front."""
    text = F.translate(cell, _WIDE, "0123456789.,+-%-")
    for pattern, replacement in _DECORATIONS:
        text = F.regexp_replace(text, pattern, replacement)
    return text


def unit(cell: Column) -> Column:
    return F.regexp_extract(F.translate(cell, _WIDE[-2], "%"), r"[\p{Sc}%]", 0)


def marks(kinds: Collection[str]) -> set[str]:
    """The decimal marks that these kinds of cell prove."""
    return {kind[-1] for kind in kinds if kind[:-1] in ("grouped", "fraction")}


def is_whole(kinds: Collection[str], mark: str) -> bool:
    return set(kinds) <= {"whole", f"unclear{mark}", f"grouped{mark}"}


def standard(number: Column, mark: str, percent: bool) -> Column:
    """Rewrites a bare number for Spark's cast. A percentage's point moves, with no rounding."""
    text = F.translate(number, mark + OTHER_MARK[mark], ".")
    if not percent:
        return text
    moved = F.concat(text, F.lit("e-2")).cast("double")
    return F.when(text.rlike("[eEiI]"), text.cast("double") / 100).otherwise(moved)
