"""Deciding what a model's output means, by running it and its loss on a few rows."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ps.errors import SettingsError
from ps.passes.columns import Columns, count_rows
from ps.passes.denominators import Trial, find_denominator, match_targets, unseen_mark
from ps.passes.feed import Batch, Feed
from ps.passes.forward import Forward, Outcome
from ps.passes.losses import Objective
from ps.passes.meaning import BINARY, Meaning, batch_tensors, find_logits
from ps.passes.watch import Call, CallWatch, is_part_of

MOST_ROWS = 12
_LARGE = 20_000_000  # parameters, of a model that is tried on fewer rows
_ENDINGS = {"Sigmoid": "probabilities", "Softmax": "distribution", "LogSoftmax": "classes"}


class Purpose(NamedTuple):
    """What the job says of the output, apart from its loss."""

    measured: bool = False  # a metric needs classes
    label: str | None = None  # the column's kind: "classes", "whole" for one integer, or "other"

    def wants_classes(self, scores: Tensor) -> bool:
        several = scores.dim() == 2 and scores.shape[1] > 1
        return self.measured or self.label == "classes" or (self.label == "whole" and several)


class Findings(NamedTuple):
    meaning: Meaning
    notices: tuple[str, ...] = ()
    if_split: str | None = None  # a notice, for a fit that divides the rows of a batch
    classes: int | None = None  # how many the loss expects, if it is given the label unchanged


def probe(
    model: nn.Module, objective: Objective, feed: Feed, rows: Columns, purpose: Purpose
) -> Findings:
    """Runs `model`, in `eval()`, on the CPU. What fails here is left for the workers to report."""
    prober = _Prober(model.eval(), objective, feed, rows, purpose)
    compiles = "torch._dynamo" in sys.modules
    with torch.no_grad(), torch.compiler.set_stance("force_eager") if compiles else nullcontext():
        try:
            prober.run()
        except _Ambiguous as error:
            raise SettingsError(str(error)) from None
        except Exception as error:
            return unprobed(prober.found, objective, prober.labelled, repr(error))
    return prober.found


def unprobed(found: Findings, objective: Objective, labelled: bool, why: str) -> Findings:
    """With the notice that is due if the loss is the user's code, and could not be tried."""
    if objective.is_torch and labelled:
        return found
    return found._replace(
        if_split=f"the loss could not be tried on the driver ({why}), so it is taken for a mean "
        f"over the rows. {_ADVICE}"
    )


class _Ambiguous(Exception):
    pass


class _Prober:
    def __init__(
        self, model: nn.Module, objective: Objective, feed: Feed, rows: Columns, purpose: Purpose
    ) -> None:
        self._forward = Forward(model, torch.device("cpu"))
        self._objective = objective
        self._feed = feed
        self._rows = rows
        self._purpose = purpose
        large = sum(parameter.numel() for parameter in model.parameters()) > _LARGE
        self._count = min(count_rows(rows), 4 if large else MOST_ROWS)
        self.found = Findings(objective.meaning)
        self.labelled = "label" in rows

    def run(self) -> None:
        watch, batch = CallWatch(), self._batch(0, self._count)
        self.labelled = batch.label is not None
        with watch:
            outcome = self._forward(batch)
        in_model = list(watch.activations)
        self._decide(Trial(batch, outcome.output, None, watch), in_model, tentative=True)
        try:
            whole = self._trial(outcome, watch)
        finally:  # a loss that refuses the labels has still shown what it takes the output for
            self._decide(Trial(batch, outcome.output, None, watch), in_model, tentative=False)
        if not self._objective.is_torch or not self.labelled:
            self._weigh(whole)

    def _batch(self, start: int, stop: int) -> Batch:
        places = np.arange(start, stop)  # which copies, as a model may write to its input
        return self._feed({key: column[places] for key, column in self._rows.items()}, False)

    def _trial(self, outcome: Outcome, watch: CallWatch) -> Trial:
        objective = self._objective.meant(self.found.meaning)
        matched = objective.match(outcome)
        with watch:
            return Trial(outcome.host, outcome.output, objective.unreduced(matched), watch)

    def _rerun(self, start: int, stop: int, mark: tuple[str, int] | None) -> Trial:
        """`mark` is a value to put in the first row of one of the batch's tensors."""
        batch = self._batch(start, stop)
        if mark and not start:
            targets = batch_tensors(batch)[mark[0]]
            targets[(0, *[-1] * (targets.dim() - 1))] = mark[1]
        with CallWatch() as watch:
            outcome = self._forward(batch)
        return self._trial(outcome, watch)

    def _weigh(self, whole: Trial) -> None:
        """Runs the rows again in parts, of unequal size so that a wrong weight cannot pass."""
        count, mark = self._count, unseen_mark(whole)
        if count == 1:
            raise ValueError("only one of the first rows is valid")
        try:
            whole = self._rerun(0, count, mark) if mark else whole
        except Exception:  # so it is no value that targets may hold
            mark = None
        bounds = (0, 2, count // 2, count) if count >= 8 else (0, count // 2, count)
        parts = [self._rerun(start, stop, mark) for start, stop in pairwise(bounds)]
        found, meaning = find_denominator(whole, parts), self.found.meaning
        meaning = replace(meaning, counts=found.counts, summed=found.summed)
        for first, _ in found.counts[:1]:  # the metrics leave out what the loss does
            if first.source == "label" and first.ignored is not None:
                meaning = replace(meaning, ignored=first.ignored, shift=first.shift)
        doubt = (
            "psmesh cannot tell how the loss of a batch follows from the losses of its parts. It "
            "may compare rows, draw random numbers, depend on padding or divide by something "
            f"unknown, and is taken for {found}. {_ADVICE}"
        )
        self.found = self.found._replace(meaning=meaning, if_split=None if found.known else doubt)

    def _decide(self, trial: Trial, in_model: list[Call], tentative: bool) -> None:
        """`tentative` is before the loss has run, for which it needs the class axis."""
        objective, label = self._objective, trial.batch.label
        calls = [*trial.watch.losses, *trial.watch.activations]
        part = _scored_part(trial.output, trial.watch.losses)
        scores = find_logits(trial.output if part is None else trial.output[part])
        if scores is None or not scores.dim() or scores.is_nested:
            self.found = Findings(replace(objective.meaning, classifies=False))
            return
        ending, ending_axis = _ending(scores, in_model)
        uses = [call for call in calls if is_part_of(call.input, scores)]
        use = next((call for call in uses if call.takes != "values"), next(iter(uses), None))
        declared = objective.outputs if label is not None or use is None else None
        taken = declared or (use.takes if use else None)
        outputs, notices = _outputs(taken, ending)
        term = use if use and use.takes_class_numbers else None
        classifies = objective.outputs not in (None, "values") or (
            objective.outputs is None
            and (self._purpose.wants_classes(scores) or self._has_class_targets(term, scores))
        )
        several = scores[0].numel() > 1
        if outputs in BINARY and several and isinstance(label, Tensor) and label[0].numel() == 1:
            outputs = "classes" if outputs == "logits" else "distribution"  # one against the rest
        if classifies and outputs in (None, "values"):
            if not several:
                notices.append(_TAKEN_FOR_LOGIT)
            outputs = "classes"
        axis = 1
        if classifies and outputs not in BINARY and scores.dim() > 2:
            shows = taken == "classes" and not (objective.is_torch and label is not None)
            axes = _class_axes(scores, label, use if shows else None, ending_axis)
            axis = axes[0] if len(axes) == 1 or tentative else self._settle(scores, notices)
        count = match_targets(term, trial) if term else None
        counted = count if count and count.source == "label" else None
        ignored = term.options.get("ignore_index") if term else None
        ignored = counted.ignored if counted else ignored
        meaning = Meaning(
            outputs=outputs,
            classifies=classifies,
            part=part,
            class_axis=axis,
            shift=count.shift if count else 0,
            ignored=objective.meaning.ignored if ignored is None else ignored,
            wide=scores[0].numel() > (scores.shape[axis] if _by_class(outputs, scores) else 1),
        )
        direct = objective.is_torch or (use is not None and _is_same(use.second, label))
        classes = None
        if direct and taken == "classes" and scores.dim() == 2:
            classes = scores.shape[1]
        elif direct and taken in BINARY and not several:
            classes = 2
        unchanged = _is_same(self._rows.get("label", np.empty(0))[: self._count], label)
        self.found = Findings(meaning, tuple(notices), None, classes if unchanged else None)

    def _has_class_targets(self, term: Call | None, scores: Tensor) -> bool:
        """A column of doubles under the user's own function asks for the raw outputs."""
        return term is not None and (self._purpose.label != "other" or scores.dim() > 2)

    def _settle(self, scores: Tensor, notices: list[str]) -> int:
        problem = (
            f"the model's output has shape (rows, {', '.join(map(str, scores.shape[1:]))}), and "
            "its classes could lie along dimension 1 or along the last"
        )
        if not self._objective.is_torch:
            raise _Ambiguous(
                f"{problem}: have the loss call cross_entropy, softmax or log_softmax on it"
            )
        notices.append(
            f"{problem}. As in torch, they are taken to lie along dimension 1: if they are last, "
            "have the model transpose its output"
        )
        return 1


def _outputs(taken: str | None, ending: str | None) -> tuple[str | None, list[str]]:
    """What the outputs are, given what the loss takes them for and how the model ends."""
    if ending is None or taken == "probabilities":
        return taken, []
    twice_is_once = (taken, ending) == ("classes", "LogSoftmax")
    if taken in (None, "values") or twice_is_once:
        return _ENDINGS[ending], []
    notice = (
        f"the model ends in a {ending}, but its loss takes logits and applies another, so it will "
        f"learn poorly, as in plain PyTorch: remove the {ending}"
    )
    if taken == "classes":
        return "distribution" if ending == "Softmax" else taken, [notice]
    return taken if ending == "LogSoftmax" else "probabilities", [notice]


def _ending(scores: Tensor, activations: list[Call]) -> tuple[str | None, int | None]:
    """The activation that made the output, and the axis along which it is normalised."""
    first = scores[:2].double()
    tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps) if scores.is_floating_point() else 0
    for call in reversed(activations):
        if call.name.startswith("sigmoid") and is_part_of(scores, call.result):
            return "Sigmoid", None
    for axis in (1, -1) if scores.dim() > 1 else ():
        for name, chances in (("Softmax", first), ("LogSoftmax", first.exp())):
            whole = ((chances.sum(axis) - 1).abs() < tolerance).all()
            if first.shape[axis] > 1 and chances.min() >= 0 and whole:
                return name, axis
    return None, None


def _class_axes(scores: Tensor, label: Any, use: Call | None, normalised: int | None) -> list[int]:
    """Of 1 and -1, those that the evidence leaves. Each test counts only if it leaves one."""
    tests: list[Callable[[int], bool]] = []
    if isinstance(label, Tensor) and label.shape != scores.shape:
        tests.append(lambda axis: label.numel() * scores.shape[axis] == scores.numel())
    if normalised is not None:
        tests.append(lambda axis: axis == normalised)
    if use is not None and use.input.dim() > 1:
        along = use.second if isinstance(use.second, int) else 1
        case = _first_case(use.input, along)
        tests.append(lambda axis: scores.shape[axis] == len(case))
        tests.append(lambda axis: _is_same(_first_case(scores, axis), case))
    for test in tests:
        if len(axes := list(filter(test, (1, -1)))) == 1:
            return axes
    return [1, -1]


def _first_case(scores: Tensor, axis: int) -> Tensor:
    moved = scores.movedim(axis, -1)
    return moved[(0,) * (moved.dim() - 1)]


def _scored_part(output: Any, losses: list[Call]) -> int | None:
    """The place in a tuple of the first tensor that a loss for classes is given."""
    terms = [call for call in losses if call.takes != "values"]
    for place, each in enumerate(output) if isinstance(output, tuple | list) else ():
        scored = isinstance(each, Tensor) and any(is_part_of(t.input, each) for t in terms)
        if scored:
            return None if each is find_logits(output) else place
    return None


def _by_class(outputs: str | None, scores: Tensor) -> bool:
    return outputs in ("classes", "distribution") and scores.dim() > 1


def _is_same(a: Any, b: Any) -> bool:
    """The same numbers in the same order, whatever their shape and type."""
    if not all(isinstance(each, Tensor | np.ndarray) for each in (a, b)):
        return False
    first, second = (torch.asarray(each, copy=True).double().flatten() for each in (a, b))
    return first.equal(second)


_TAKEN_FOR_LOGIT = (
    "the loss does not show whether the model's output is a logit or a probability. The metrics "
    "and predict take it for a logit, so the class is 1 where it is above 0"
)
_ADVICE = (
    "With a batch's rows divided among workers or micro-batches, the result may differ from one "
    "process's: return (sum, count), or use one worker and no micro_batch_size"
)
