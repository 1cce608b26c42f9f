"""Deciding what a model's output means, by running it and its loss on a few rows."""

import copy
from contextlib import nullcontext, suppress
from itertools import pairwise

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from ps.data.columns import Columns, count_rows
from ps.data.feed import Batch, Feed
from ps.errors import SettingsError
from ps.step.calls import CallWatch
from ps.step.context import Context, Phase, using
from ps.step.denominators import Denominator, Trial, find_denominator, unseen_mark
from ps.step.evidence import Findings, Purpose, interpret, is_same
from ps.step.forward import Forward, Outcome, float_type
from ps.step.losses import Objective
from ps.step.meaning import batch_tensors, logits
from ps.tensors.seeding import seeded
from ps.torch_internals import is_compiler_loaded

MOST_ROWS = 12
_LARGE = 20_000_000  # parameters, of a model that is tried on fewer rows


def probe(
    model: nn.Module, objective: Objective, feed: Feed, rows: Columns, purpose: Purpose
) -> Findings:
    """Runs on the CPU, and spoils `model`. What fails here is left for the workers to report."""
    prober = _Prober(model, objective, feed, rows, purpose)
    compiles = is_compiler_loaded()
    eagerly = torch.compiler.set_stance("force_eager") if compiles else nullcontext()
    with torch.no_grad(), eagerly, using(Context(Phase.TRIAL)) as context:
        try:
            prober.run()
            found = prober.found
        except Exception as error:
            found = unprobed(prober.found, objective, prober.labelled, repr(error))
    if found.refusal:
        raise SettingsError(found.refusal)
    if not context.has_gathered:
        return found
    # The loss may then be that of the whole batch already, which nothing may scale.
    doubt = _GATHERED_SUM if found.meaning.summed else None
    return found._replace(meaning=replace(found.meaning, summed=False), if_split=doubt)


def unprobed(found: Findings, objective: Objective, labelled: bool, why: str) -> Findings:
    """With the notice that is due if the loss is the user's code, and could not be tried."""
    if objective.is_torch and labelled:
        return found
    return found._replace(
        if_split=f"the loss could not be tried on the driver ({why}), so it is taken for a mean "
        f"over the rows. {_ADVICE}"
    )


class _Prober:
    def __init__(
        self, model: nn.Module, objective: Objective, feed: Feed, rows: Columns, purpose: Purpose
    ) -> None:
        halved = float_type(model) in (torch.bfloat16, torch.float16)  # too coarse to compare
        self._model = model.float() if halved else model
        self._forward = Forward(model, torch.device("cpu"))
        self._objective = objective
        self._feed = feed
        self._rows = rows
        self._purpose = purpose
        large = sum(parameter.numel() for parameter in model.parameters()) > _LARGE
        self._count = min(count_rows(rows), 4 if large else MOST_ROWS)
        self.found = Findings(objective.meaning)  # so far
        self.labelled = "label" in rows

    def run(self) -> None:
        self._objective, self._feed = copy.deepcopy((self._objective, self._feed))
        _fill_zeros(self._model)
        self._interpret()
        if not self._objective.is_torch or not self.labelled:
            self._weigh()
        elif self._count >= 4 and self._mixes_rows():  # else weighing has looked for that
            self.found = self.found._replace(if_split=_MIXES_ROWS)

    def _interpret(self) -> None:
        """Before the loss runs, which needs the class axis; and after, with what it has shown."""
        batch = self._batch(0, self._count)
        self.labelled = batch.label is not None
        self._model.eval()
        with CallWatch() as watch:
            outcome = self._forward(batch)
        trial, in_model = Trial(batch, outcome.output, None, watch), list(watch.activations)
        self.found = interpret(trial, in_model, self._objective, self._purpose)
        with suppress(Exception):  # even one that refuses the labels has shown what it takes
            self._trial(outcome, watch)
        self.found = interpret(trial, in_model, self._objective, self._purpose)
        if not is_same(self._rows.get("label", np.empty(0))[: self._count], batch.label):
            self.found = self.found._replace(classes=None)  # collate has numbered them itself

    def _weigh(self) -> None:
        """Finds the loss's denominator in `train()` or, if that is random, in `eval()`."""
        if self._count == 1:
            raise ValueError("only one of the first rows is valid")
        self._train_calmly()
        whole, found, is_random = self._denominator()
        if is_random:
            self._model.eval()
            with suppress(Exception):  # it may have a loss only in training
                other, calm, _ = self._denominator()
                found = calm if other.is_one_number == whole.is_one_number else found
        meaning = replace(self.found.meaning, counts=found.counts, summed=found.summed)
        for first, _ in found.counts[:1]:  # the metrics leave out what the loss does
            if first.source == "label" and first.ignored is not None:
                meaning = replace(meaning, ignored=first.ignored, shift=first.shift)
        doubt = (
            "psmesh cannot tell how the loss of a batch follows from the losses of its parts. It "
            "may compare rows, draw random numbers, depend on padding or divide by something "
            f"unknown, and is taken for {found}. {_ADVICE}"
        )
        self.found = self.found._replace(meaning=meaning, if_split=None if found.known else doubt)

    def _train_calmly(self) -> None:
        """`train()`, less torch's dropout and batch statistics."""
        for layer in self._model.train().modules():
            if type(layer).__module__.startswith(nn.modules.__name__):
                layer.training = False

    def _mixes_rows(self) -> bool:
        """Does the first row's output change with the other rows of its batch?"""
        self._train_calmly()
        half, outputs = self._count // 2, []
        for others in (range(1, half), range(half, 2 * half - 1), range(1, half)):
            batch = self._feed({k: c[np.array([0, *others])] for k, c in self._rows.items()}, False)
            shapes = [each.shape for each in batch_tensors(batch).values()]  # padding may differ
            with seeded(0):
                outputs.append((shapes, logits(self._forward(batch).output, "the loss")[0].clone()))
        (shapes, first), (other_shapes, other), (_, again) = outputs
        noise = 1e-4 * float(first.abs().max())
        comparable = shapes == other_shapes and first.equal(again)
        return comparable and float((first - other).abs().max()) > noise

    def _denominator(self) -> tuple[Trial, Denominator, bool]:
        """Runs the rows together, and in parts so unequal that a wrong weight cannot pass.

        It also says whether the passes drew random numbers, with which any weight may pass.
        """
        count, batch = self._count, self._batch(0, self._count)
        state = torch.get_rng_state()
        whole = self._watched(batch)
        is_random = not state.equal(torch.get_rng_state())
        mark = unseen_mark(whole)
        try:
            whole = self._rerun(0, count, mark) if mark else whole
        except Exception:  # so it is no value that targets may hold
            mark = None
        bounds = (0, 2, count // 2, count) if count >= 8 else (0, count // 2, count)
        parts = [self._rerun(start, stop, mark) for start, stop in pairwise(bounds)]
        return whole, find_denominator(whole, parts, is_random), is_random

    def _rerun(self, start: int, stop: int, mark: tuple[str, int] | None) -> Trial:
        """`mark` is a value to put in the first row of one of the batch's tensors."""
        batch = self._batch(start, stop)
        if mark and not start:
            targets = batch_tensors(batch)[mark[0]]
            targets[(0, *[-1] * (targets.dim() - 1))] = mark[1]
        return self._watched(batch)

    def _watched(self, batch: Batch) -> Trial:
        with CallWatch() as watch:
            outcome = self._forward(batch)
        return self._trial(outcome, watch)

    def _batch(self, start: int, stop: int) -> Batch:
        places = np.arange(start, stop)  # which copies, as a model may write to its input
        return self._feed({key: column[places] for key, column in self._rows.items()}, False)

    def _trial(self, outcome: Outcome, watch: CallWatch) -> Trial:
        objective = self._objective.meant(self.found.meaning)
        matched = objective.match(outcome)
        with watch:
            return Trial(outcome.host, outcome.output, objective.unreduced(matched), watch)


def _fill_zeros(model: nn.Module) -> None:
    """A layer of zeros gives all rows one output and one loss, which would show nothing."""
    for layer in model.modules():
        is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for weights in () if is_table else layer.parameters(recurse=False):
            if weights.is_floating_point() and not weights.any():
                weights.normal_(0, 0.1)


_GATHERED_SUM = (
    "the loss is a sum, and the model calls ps.all_gather, so it is taken for the sum over the "
    "whole batch. If it covers only this worker's rows, return their mean instead"
)
_MIXES_ROWS = (
    "the model's output for one row depends on the other rows of its batch. With those divided "
    "among workers or micro-batches, the result differs from one process's"
)
_ADVICE = (
    "With a batch's rows divided among workers or micro-batches, the result may differ from one "
    "process's: return (sum, count), or use one worker and no micro_batch_size"
)
