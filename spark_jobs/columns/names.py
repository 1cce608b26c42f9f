"""The names under which columns travel to the executors."""

VALIDATION = "psmesh_validation"


def alias(key: str, index: int) -> str:
    """A plain name for a selected column, since the user's may hold dots and spaces.

    Numbers that a list of columns lays side by side travel as one array, named after the first.
    """
    role, _, name = key.partition(".")
    return f"psmesh_{role}_{name.encode().hex()}_{index}"
