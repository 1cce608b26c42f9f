"""What a model's output means. It is decided once, by `probe.py`, and saved with the model."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from ps.data.feed import Batch
from ps.errors import SettingsError

IGNORED = -100  # torch's default `ignore_index`
BINARY = ("logits", "probabilities")  # each output answers a yes-or-no question of its own


class Count(Struct, frozen=True):
    """A number that a loss divides by: the rows, or the targets that count in one tensor."""

    source: str | None = None  # a name that `batch_tensors` gives; None counts the rows
    ignored: int | None = IGNORED  # None: those beyond the output's last position, as in QA
    shift: int = 0  # so many leading positions are no targets, as in a causal language model
    class_weights: tuple[float, ...] | None = None

    def of(self, host: Batch, output: Any) -> float:
        """Counts on `host`, the batch on the CPU. Of `output`, only a shape is read."""
        if self.source is None:
            return host.rows
        targets = batch_tensors(host).get(self.source)
        if targets is None:
            raise SettingsError(
                f"the loss is a mean over {self.source}, which this batch does not have: give "
                "every batch the same keys"
            )
        targets = (targets[..., self.shift :] if self.shift else targets).long()
        if self.ignored is None:
            kept = targets < positions(output)
        else:  # no class is below 0, so whichever mark is used there counts for nothing
            kept = targets != self.ignored if self.ignored >= 0 else targets >= 0
        if self.class_weights is None:
            return float(kept.sum())
        return float(_as_tensor(self.class_weights)[targets[kept]].sum())


class Meaning(Struct, frozen=True):
    """How the loss, the metrics and `predict` read a model's output.

    `outputs` is one of these, or None if nothing is known:
    "classes": a logit, or a log-probability, for each class; "distribution": a probability for
    each class; "logits" or "probabilities": see `BINARY`; "values": plain numbers.
    """

    outputs: str | None = None
    classifies: bool | None = None  # whether `predict` gives classes; None if nobody has looked
    part: int | None = None  # of a tuple, the one to score, if that is not its first tensor
    class_axis: int = 1  # as in torch, or -1
    shift: int = 0  # position i predicts the label at i + shift
    ignored: int = IGNORED
    wide: bool = False  # a row's prediction was seen to hold several values
    summed: bool = False  # the loss is a sum over the rows
    # What the loss is a mean over. It is exact for a batch in which all are in these proportions.
    counts: tuple[tuple[Count, float], ...] = ()

    def scores(self, output: Any, user: str) -> Tensor:
        """The tensor that stands for the prediction, with any classes along dimension 1."""
        found = logits(output if self.part is None else output[self.part], user)
        return found.movedim(-1, 1) if self.class_axis == -1 and found.dim() > 2 else found


def logits(output: Any, user: str) -> Tensor:
    """The output itself, a mapping's `logits`, or a tuple's first tensor that is no scalar."""
    if (found := find_logits(output)) is None:
        keys = f" of {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
        raise SettingsError(
            f"the model returned a {type(output).__name__}{keys}, but {user} needs a tensor, a "
            "tuple with one, or a mapping with 'logits'"
        )
    return found


def find_logits(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list):
        return next(arrays(output), None)
    found = output.get("logits") if isinstance(output, Mapping) else output
    return found if isinstance(found, Tensor) else None


def arrays(output: Any) -> Iterator[Tensor]:
    """The tensors of a tuple or a mapping, less scalars such as a loss."""
    values = output.values() if isinstance(output, Mapping) else output
    listed = [values] if isinstance(values, Tensor) else values
    return (value for value in listed if isinstance(value, Tensor) and value.dim())


def positions(output: Any) -> int:
    """How many tokens a model scored, if it gives a score for each. Else 0."""
    return next((each.shape[1] for each in arrays(output) if each.dim() == 2), 0)


def batch_tensors(batch: Batch) -> dict[str, Tensor]:
    """The label's and the inputs' tensors, under names such as "label" and "inputs.labels"."""
    found: dict[str, Any] = {}
    for role, value in (("label", batch.label), ("inputs", batch.inputs)):
        if isinstance(value, Mapping):
            found |= {f"{role}.{key}": each for key, each in value.items()}
        else:
            found[role] = value
    return {name: each for name, each in found.items() if isinstance(each, Tensor)}


def probabilities(scores: Tensor, outputs: str | None) -> Tensor:
    """Classes along dimension 1. A binary output gives two, or (n, 2, labels) if it has several."""
    scores = scores.double()
    if scores.dim() > 1 and scores.shape[1] > 1 and outputs not in BINARY:
        return scores if outputs == "distribution" else scores.softmax(1)
    scores = scores.reshape(len(scores), -1).squeeze(1)
    if outputs == "probabilities":
        return torch.stack([1 - scores, scores], 1)
    return torch.stack([(-scores).sigmoid(), scores.sigmoid()], 1)


@functools.lru_cache(maxsize=8)
def _as_tensor(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, device="cpu")
