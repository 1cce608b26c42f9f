"""Which columns feed the model. Stored with a saved model, so scoring reads them the same way."""

from msgspec import Struct


class Input(Struct, frozen=True):
    """One tensor, from one column or from several."""

    columns: tuple[str, ...]
    joined: bool  # the columns are flattened and laid side by side
    dtype: str  # "float32", "float64" or "int64"
    source: str  # Spark's name for the first column's type
    classes: tuple[str, ...] | None = None  # what the numbers stand for, if it held strings
    shape: tuple[int, ...] | None = None  # of one row; known after training

    def __str__(self) -> str:
        return ", ".join(self.columns)


Inputs = dict[str, Input]  # by role: "features", "label" and "weight"

VALIDATION = "psmesh_validation"


def alias(role: str, index: int) -> str:
    """Selected columns get plain names, whatever dots and spaces the user's had."""
    return f"psmesh_{role}_{index}"
