"""Finding the user's columns by name, and the names under which they travel to the executors."""

from collections import defaultdict
from collections.abc import Sequence

from ps import DataError, checks

VALIDATION = "psmesh_validation"


def find_names(known: Sequence[str], names: Sequence[str]) -> list[int]:
    """The places of columns, in any letter case. Unlike in Spark, a dot is just a character."""
    by_lower = defaultdict(list)
    for place, name in enumerate(known):
        by_lower[name.lower()].append(place)
    places = []
    for name in names:
        alike = by_lower[name.lower()]
        if not (found := [place for place in alike if known[place] == name] or alike):
            raise checks.unknown("column", name, known)
        if len(found) > 1:
            raise DataError(f"{len(found)} columns are called {name!r}: rename or drop all but one")
        places += found
    return places


def alias(key: str, index: int) -> str:
    """A plain name for a selected column, since the user's may hold dots and spaces.

    Numbers that a list of columns lays side by side travel as one array, named after the first.
    """
    role, _, name = key.partition(".")
    return f"psmesh_{role}_{name.encode().hex()}_{index}"
