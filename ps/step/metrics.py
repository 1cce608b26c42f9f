"""Loss and metrics over rows that lie on many workers: each gathers, and the driver merges."""

import copy
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ps import checks
from ps.errors import DataError, SettingsError
from ps.messages import Payload
from ps.state.packing import pack, unpack
from ps.step.forward import Outcome
from ps.step.losses import Objective
from ps.step.meaning import BINARY, IGNORED, probabilities

log = logging.getLogger("psmesh")


def _classified(output: Tensor, label: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """Probabilities (cases, classes) and true classes (cases), less the ignored ones."""
    chances = probabilities(output, objective.meaning.outputs)
    if label.shape == chances.shape:
        label = label.argmax(1)
    chances = chances.movedim(1, -1).flatten(0, -2)
    label = label.flatten().double().round().long()
    if len(label) != len(chances):
        raise SettingsError("accuracy, auc and f1 need one class label for each prediction")
    kept = (label != objective.meaning.ignored) & (label != IGNORED)
    chances, label = chances[kept], label[kept]
    if (wrong := (label < 0) | (label >= chances.shape[1])).any():
        raise DataError(
            f"column {objective.label!r} holds {label[wrong][0]}, which is not a class: the "
            f"metrics number the model's outputs from 0 to {chances.shape[1] - 1}"
        )
    return chances, label


def _counts(output: Tensor, label: Tensor, objective: Objective) -> Tensor:
    """By class: right guesses, guesses, and true cases."""
    chances, label = _classified(output, label, objective)
    guess = chances.argmax(1)
    columns = (label[guess == label], guess, label)
    return torch.stack([c.bincount(minlength=chances.shape[1]) for c in columns]).double()


def _f1(counts: Tensor) -> float:
    right, guessed, true = counts
    f1 = 2 * right / (guessed + true)
    return float(f1[1].nan_to_num() if len(f1) == 2 else f1.nanmean())


def _ranked(output: Tensor, label: Tensor, objective: Objective) -> Tensor:
    chances, label = _classified(output, label, objective)
    return torch.cat([chances, label[:, None]], 1)


def _auc(cases: Tensor) -> float:
    """From the mean rank of the positives. Beyond two classes: each against the rest, averaged."""
    chances, label = cases[:, :-1], cases[:, -1]
    areas = []
    for kind in [1] if chances.shape[1] == 2 else range(chances.shape[1]):
        _, place, ties = chances[:, kind].unique(return_inverse=True, return_counts=True)
        ranks = (ties.cumsum(0) - (ties - 1).double() / 2)[place][label == kind]
        pairs = len(ranks) * (len(label) - len(ranks))
        areas.append((ranks.sum() - len(ranks) * (len(ranks) + 1) / 2) / pairs)
    return float(torch.stack(areas).nanmean())


def _expected(output: Tensor, objective: Objective) -> Tensor:
    """What compares with the label: for a logit, its probability."""
    return output.sigmoid() if objective.meaning.outputs == "logits" else output


def _errors(output: Tensor, label: Tensor, objective: Objective) -> Tensor:
    """The count, and the sums of absolute and of squared errors."""
    if output.numel() != label.numel():
        raise SettingsError("rmse and mae need one label for each of the model's outputs")
    error = (_expected(output, objective).double().flatten() - label.flatten()).abs()
    return torch.stack([error.new_tensor(len(error)), error.sum(), error.square().sum()])


@dataclass(frozen=True)
class _Formula:
    statistic: Callable[[Tensor, Tensor, Objective], Tensor]
    finish: Callable[[Tensor], float]
    adds: bool = True  # statistics are summed; else their rows are kept


NAMED = {
    "accuracy": _Formula(_counts, lambda counts: float(counts[0].sum() / counts[2].sum())),
    "auc": _Formula(_ranked, _auc, adds=False),
    "f1": _Formula(_counts, _f1),
    "rmse": _Formula(_errors, lambda sums: math.sqrt(sums[2] / sums[0])),
    "mae": _Formula(_errors, lambda sums: float(sums[1] / sums[0])),
}
FOR_CLASSES = ("accuracy", "auc", "f1")


def name_metrics(
    metrics: Sequence[Any] | Mapping[str, Any], objective: Objective
) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    elif isinstance(metrics, list | tuple):
        pairs = [(m if isinstance(m, str) else _snake(type(m).__name__), m) for m in metrics]
    else:
        raise SettingsError(f"metrics must be a list, such as ['accuracy'], not {metrics!r}")
    named: dict[str, Any] = {}
    for name, metric in pairs:
        if isinstance(metric, str):
            if (
                checks.one_of("metric", metric, NAMED) in FOR_CLASSES
                and objective.outputs == "values"
            ):
                raise SettingsError(
                    f"{metric} needs classes, but {objective.describe()} trains the outputs as "
                    "plain values: use a loss for classes, or a torchmetrics object"
                )
        elif not hasattr(metric, "metric_state") or isinstance(metric, type):
            raise SettingsError(f"a metric must be a name or a torchmetrics object, not {metric!r}")
        if name in named or name == "loss":
            raise SettingsError(f"the name {name!r} is taken: pass metrics as a dict of names")
        named[name] = metric
    return named


def needs_classes(metrics: Mapping[str, Any]) -> bool:
    return any(isinstance(metric, str) and metric in FOR_CLASSES for metric in metrics.values())


def higher_is_better(metric: Any) -> bool | None:
    return metric in FOR_CLASSES if isinstance(metric, str) else metric.higher_is_better


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class _Gatherer(Protocol):
    def add(self, output: Tensor, label: Tensor) -> None: ...

    def state(self) -> Any: ...

    def merge(self, states: list[Any]) -> Any: ...


class _Named:
    def __init__(self, name: str, objective: Objective) -> None:
        self._formula = NAMED[name]
        self._objective = objective
        self._parts: list[Tensor] = []

    def add(self, output: Tensor, label: Tensor) -> None:
        self._parts.append(self._formula.statistic(output, label, self._objective).cpu())
        if self._formula.adds:
            self._parts = [self.state()]

    def state(self) -> Tensor:
        return torch.stack(self._parts).sum(0) if self._formula.adds else torch.cat(self._parts)

    def merge(self, states: list[Tensor]) -> float:
        self._parts = states
        return self._formula.finish(self.state())


class _TorchMetric:
    def __init__(self, metric: Any, objective: Objective) -> None:
        self._metric = copy.deepcopy(metric)
        self._metric.reset()
        self._objective = objective

    def add(self, output: Tensor, label: Tensor) -> None:
        """Given logits, it would guess from each batch's range whether they are probabilities."""
        meaning = self._objective.meaning
        own = meaning.outputs in BINARY and hasattr(self._metric, "validate_args")  # for classes
        label = label.long() if self._objective.is_binary or own else label
        if meaning.class_axis == -1 and not hasattr(self._metric, "num_classes"):
            output = output.movedim(1, -1)  # as the model gave it, and as Perplexity takes it
        self._metric.to(label.device).update(_expected(output, self._objective), label)

    def state(self) -> dict[str, Any]:
        return dict(self._metric.metric_state)

    def merge(self, states: list[dict[str, Any]]) -> Any:
        """Reduce each state as the metric would across a process group."""
        for key, reduce in self._metric._reductions.items():
            values = [state[key] for state in states]
            listed = isinstance(values[0], list)
            gathered = [v for value in values for v in value] if listed else torch.stack(values)
            setattr(self._metric, key, reduce(gathered) if reduce else gathered)
        self._metric._update_count = len(states)
        return _plain(self._metric.compute())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value


class Scores:
    def __init__(self, objective: Objective, metrics: Mapping[str, Any]) -> None:
        self._objective = objective
        self._rows = 0
        self._loss = self._weight = 0.0
        self._metrics: dict[str, _Gatherer] = {
            name: (_Named if isinstance(metric, str) else _TorchMetric)(metric, objective)
            for name, metric in metrics.items()
        }

    def add(self, outcome: Outcome) -> None:
        matched = self._objective.match(outcome)
        mean, total = self._objective(matched)
        self._rows += outcome.rows
        if total:
            self._loss += float(mean) * total
            self._weight += total
        for name, metric in self._metrics.items():
            metric.add(*self._compared(outcome.output, matched.label, f"the metric {name}"))

    def _compared(self, output: Any, label: Any, user: str) -> tuple[Tensor, Tensor]:
        """The scores and the label, laid out as for torch's losses."""
        if not isinstance(label, Tensor):
            raise SettingsError(f"{user} needs a label that is one tensor")
        meaning = self._objective.meaning
        scores = meaning.scores(output, user)
        if meaning.class_axis == -1 and label.dim() == scores.dim():
            soft = not self._objective.is_torch and label.shape[-1] == scores.shape[1]
            label = label.movedim(-1, 1) if soft else label
        if meaning.shift:
            label = label[..., meaning.shift :]
            scores = scores[..., : label.shape[-1]]
        return scores, label

    def packed(self) -> bytes:
        """Empty if there is nothing to say. It also takes the loss's doubts to the driver."""
        doubts = sorted(self._objective.doubts)
        if not self._rows:
            return pack((doubts, None)) if doubts else b""
        states = {name: metric.state() for name, metric in self._metrics.items()}
        return pack((doubts, (self._loss, self._weight, states)))

    def merge(self, packed: Iterable[Payload]) -> dict[str, Any]:
        unpacked = [unpack(part) for part in packed if len(part)]
        for doubt in {each for doubts, _ in unpacked for each in doubts} - self._objective.told:
            self._objective.told.add(doubt)
            log.warning("%s", doubt)
        parts = [part for _, part in unpacked if part]
        if not parts:
            return {}
        losses, weights, states = zip(*parts, strict=True)
        scores = {"loss": sum(losses) / sum(weights) if sum(weights) else math.nan}
        for name, metric in self._metrics.items():
            scores[name] = metric.merge([state[name] for state in states])
        return scores
