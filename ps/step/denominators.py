"""Finding what a loss of the user's divides by, so that workers' shares add up to one batch's.

torch's class losses name their targets, which are looked for in the batch. Every candidate is then
tested: the losses of some rows' parts, weighted by it, must give the loss of those rows together.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ps.data.feed import Batch
from ps.step.calls import Call, CallWatch, is_part_of
from ps.step.meaning import IGNORED, Count, batch_tensors, positions

ROWS = Count()
_TARGET_WORDS = ("label", "target", "_positions")  # a language model's labels may equal its ids
_PADDING = (IGNORED, -1, 0)  # what usually marks a position as unused, in labels and in masks
_TOLERANCE = 2e-5
_ROUNDING = 5e-7  # a misfit that float32 alone explains
_NOISE = 0.1  # a sum that draws random numbers is still this near the sum of its parts


class Trial(NamedTuple):
    """The model and the loss, run once on some rows."""

    batch: Batch
    output: Any
    loss: Any  # as the function gave it
    watch: CallWatch

    @property
    def is_one_number(self) -> bool:
        return isinstance(self.loss, Tensor) and not self.loss.dim()

    @property
    def mean(self) -> Tensor:
        mean: Tensor = torch.div(*self.loss) if isinstance(self.loss, tuple) else self.loss.mean()
        return mean


class Denominator(NamedTuple):
    counts: tuple[tuple[Count, float], ...] = ()  # as in `Meaning`
    summed: bool = False
    known: bool = True  # else it is the best guess

    def __str__(self) -> str:
        over = self.counts[0][0].source if self.counts else "the rows, or the count that it gives"
        return "a sum" if self.summed else f"a mean over {over}"


def find_denominator(whole: Trial, parts: Sequence[Trial], is_random: bool) -> Denominator:
    """`whole` ran on the rows of all `parts`. If the runs were random, nothing can be tested."""
    if not whole.is_one_number:  # it has said what it is a mean over
        sizes = [float(p.loss[1] if isinstance(p.loss, tuple) else p.batch.rows) for p in parts]
        return Denominator(known=is_random or _misfit(whole, parts, sizes) <= _TOLERANCE)
    terms = _class_means(whole)
    matched = [match_targets(term, whole) for term in terms]
    named = list(dict.fromkeys(count for count in matched if count))

    def misfit(count: Count) -> float:
        weights = [count.of(part.batch, part.output) for part in parts]
        return math.inf if is_random else _misfit(whole, parts, weights)

    def over(counts: Sequence[Count], known: bool = True) -> Denominator:
        pairs = tuple((count, count.of(whole.batch, whole.output) or 1.0) for count in counts)
        return Denominator(pairs, known=known)

    if named and misfit(named[0]) <= _TOLERANCE:
        only_terms = all(matched) and _is_made_of_terms([whole, *parts])
        return over(named if only_terms else [*named, ROWS])
    # An untrained model gives all rows much the same loss, so the rows may nearly fit by chance.
    by_rows = misfit(ROWS)
    least = min(_TOLERANCE, by_rows / 4)
    found = [count for count in _candidates(whole) if misfit(count) <= least]
    if found and by_rows > _ROUNDING:
        return over(sorted(found, key=misfit))
    if by_rows <= _TOLERANCE:  # but other rows may hold an ignored label, or another class
        plain = [term for term in terms if _weights(term) is None and _ignored(term) == IGNORED]
        return Denominator(known=len(plain) == len(terms))
    gap, size = abs(float(whole.loss - sum(part.loss for part in parts))), abs(float(whole.loss))
    if gap <= _TOLERANCE * size and not is_random:
        return Denominator(summed=True)
    if gap < _NOISE * size and not terms:
        return Denominator(summed=True, known=False)
    return over(named[:1], known=False)


def _misfit(whole: Trial, parts: Sequence[Trial], weights: Sequence[float]) -> float:
    """How far the weighted mean of the parts' losses is from the whole's, relative to them."""
    counted = [(float(p.mean), weight) for p, weight in zip(parts, weights, strict=True) if weight]
    if not counted:
        return math.inf if math.isfinite(whole.mean) else 0.0
    mean = sum(loss * weight for loss, weight in counted) / sum(weights)
    error = abs(mean - float(whole.mean)) / (max(abs(loss) for loss, _ in counted) or 1)
    return math.inf if math.isnan(error) else error


def match_targets(term: Call, trial: Trial) -> Count | None:
    """The tensor of the batch from which a class loss got its targets, if there is one."""
    target, ignored = term.second, _ignored(term)
    kept, found = target[target != ignored], []
    beyond = ignored == positions(trial.output) and term.input.shape[1:] == (ignored,)
    for source, shift, values in _shifted_tensors(trial.batch):
        if beyond and values.clamp(0, ignored).flatten().equal(target.flatten().long()):
            return Count(source, None, shift, _weights(term))
        absent = values[~torch.isin(values, kept)].unique().tolist() or [ignored]
        if len(absent) == 1 and values[values != absent[0]].equal(kept.long()):
            count = Count(source, absent[0], shift, _weights(term))
            found.append((_lines_up(target, values, ignored), count))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def unseen_mark(trial: Trial) -> tuple[str, int] | None:
    """A value that the code looked for among its targets, as it would for padding, in vain."""
    for source, targets in batch_tensors(trial.batch).items():
        for compared, value in trial.watch.marks if _names_targets(source) else ():
            if is_part_of(compared, targets) and not (targets == value).any():
                return source, value
    return None


def _names_targets(source: str) -> bool:
    return any(word in source for word in _TARGET_WORDS)


def _lines_up(target: Tensor, values: Tensor, ignored: int) -> bool:
    """Where the first label is ignored anyway, only the places show whether there is a shift."""
    if not len(values) or target.numel() % len(values):
        return False
    values = values.reshape(len(values), -1)
    target = target.reshape(len(values), -1)[:, : values.shape[1]]
    return target.shape == values.shape and bool(((target == values) | (target == ignored)).all())


def _shifted_tensors(batch: Batch) -> Iterator[tuple[str, int, Tensor]]:
    """The batch's tensors of whole numbers, as they are and shifted; likely targets come first."""
    tensors = batch_tensors(batch)
    for source in sorted(tensors, key=_names_targets, reverse=True):
        values = tensors[source]
        if values.is_nested or values.layout != torch.strided or values.is_complex():
            continue
        if values.dim() and (values == values.long()).all():
            for shift in (0, 1) if values.dim() > 1 and values.shape[-1] > 1 else (0,):
                yield source, shift, values[..., shift:].long()


def _candidates(trial: Trial) -> list[Count]:
    terms = [term for term in trial.watch.losses if term.takes_class_numbers]
    found = [match_targets(term, trial) for term in terms]
    marks = [*(value for _, value in trial.watch.marks), *_PADDING]
    for source, shift, values in _shifted_tensors(trial.batch):
        found += [Count(source, mark, shift) for mark in marks if (values == mark).any()]
    return list(dict.fromkeys(count for count in found if count))


def _class_means(trial: Trial) -> list[Call]:
    return [term for term in trial.watch.losses if term.takes_class_numbers and term.is_mean]


def _is_made_of_terms(trials: Sequence[Trial]) -> bool:
    """Is the loss a multiple of its class losses' sum, or that sum plus a constant?"""
    losses = torch.tensor([float(trial.loss) for trial in trials])
    sums = torch.tensor([float(sum(t.result or 0 for t in _class_means(one))) for one in trials])
    finite = losses.isfinite() & sums.isfinite()
    losses, sums = losses[finite], sums[finite]
    guesses = sums * losses[:1] / sums[:1], sums + losses[:1] - sums[:1]
    return any(torch.allclose(guess, losses, rtol=_TOLERANCE) for guess in guesses)


def _ignored(term: Call) -> int:
    return int(term.options.get("ignore_index", IGNORED))


def _weights(term: Call) -> tuple[float, ...] | None:
    weights = term.options.get("weight")
    return None if weights is None else tuple(weights.tolist())
