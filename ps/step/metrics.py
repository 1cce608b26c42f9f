"""Loss and metrics over rows that lie on many workers: each gathers, and the driver merges."""

import copy
import functools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ps import checks
from ps.data.feed import map_tensors
from ps.errors import SettingsError
from ps.messages import Logged, Payload
from ps.state.packing import pack, unpack
from ps.state.progress import add_logged, means
from ps.step.context import Logs
from ps.step.formulas import FOR_CLASSES, NAMED, expected
from ps.step.forward import Outcome
from ps.step.lightning import reset_metrics
from ps.step.losses import Objective
from ps.step.meaning import BINARY, batch_tensors

log = logging.getLogger("psmesh")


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
            by_class = checks.one_of("metric", metric, NAMED) in (*FOR_CLASSES, "perplexity")
            if by_class and objective.outputs == "values":
                raise SettingsError(
                    f"{metric} needs classes, but {objective.describe()} trains the outputs as "
                    "plain values: use a loss for classes, or a torchmetrics object"
                )
        elif not callable(metric) or isinstance(metric, type):
            raise SettingsError(
                f"a metric must be a name, a torchmetrics object or a function, not {metric!r}"
            )
        elif is_function(metric) and not checks.takes(metric, 2):
            raise SettingsError(f"the metric {name} must be a function f(output, label)")
        elif is_function(metric) and not isinstance(metrics, Mapping):
            raise SettingsError(f"name a function among the metrics: {{'name': {metric!r}}}")
        if name in named or name == "loss":
            raise SettingsError(f"the name {name!r} is taken: pass metrics as a dict of names")
        named[name] = metric
    return named


def needs_classes(metrics: Mapping[str, Any]) -> bool:
    return any(isinstance(metric, str) and metric in FOR_CLASSES for metric in metrics.values())


def higher_is_better(metric: Any) -> bool | None:
    if isinstance(metric, str):
        return metric in FOR_CLASSES
    return getattr(metric, "higher_is_better", None)


def is_function(metric: Any) -> bool:
    return callable(metric) and not hasattr(metric, "metric_state")


def needs_label(metric: Any) -> bool:
    """Perplexity can take its targets from the inputs, as the model's own loss does."""
    return not is_function(metric) and not (isinstance(metric, str) and metric == "perplexity")


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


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


class _Function:
    """It returns what a loss may: a mean, a sum, a value for each row, or (sum, count)."""

    def __init__(self, name: str, function: Any) -> None:
        self._name = name
        self._function = function
        self._total = self._count = 0.0
        self._sums: bool | None = None  # its one number is a sum. Unknown while that is 0

    def add(self, outcome: Outcome) -> None:
        value, count = self._function(outcome.output, outcome.label), float(outcome.rows)
        try:
            if isinstance(value, tuple):
                total, count = map(float, value)
            else:
                values = torch.as_tensor(value).double()
                is_sum = not values.dim() and self._is_sum(outcome, float(values))
                total = float(values.mean()) * (1 if is_sum else count)
        except (TypeError, ValueError, RuntimeError):
            raise SettingsError(
                f"the metric {self._name} gave a {type(value).__name__}: it must give the batch's "
                "mean, one value a row, or (sum, count)"
            ) from None
        self._total, self._count = self._total + total, self._count + count

    def _is_sum(self, outcome: Outcome, value: float) -> bool:
        """A sum doubles when each row is there twice."""

        def twice(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor]) if tensor.shape[:1] == (outcome.rows,) else tensor

        if self._sums is None and value:
            self._sums = False
            with suppress(Exception):
                doubled = self._function(*map_tensors(twice, [outcome.output, outcome.label]))
                self._sums = math.isclose(float(doubled), 2 * value, rel_tol=1e-3)
        return bool(self._sums)

    def state(self) -> tuple[float, float]:
        return self._total, self._count

    def merge(self, states: list[tuple[float, float]]) -> float:
        total, count = map(sum, zip(*states, strict=True))
        return total / count if count else math.nan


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
        self._metric.to(label.device).update(expected(output, self._objective), label)

    def state(self) -> dict[str, Any]:
        return _state_of(self._metric)

    def merge(self, states: list[dict[str, Any]]) -> Any:
        """Reduce each state as the metric would across a process group."""
        for key, reduce in self._metric._reductions.items():
            values = [state[key] for state in states]
            listed = isinstance(values[0], list)
            gathered = [v for value in values for v in value] if listed else torch.stack(values)
            setattr(self._metric, key, reduce(gathered) if reduce else gathered)
        self._metric._update_count = len(states)
        return _plain(self._metric.compute())


def _state_of(metric: Any) -> dict[str, Any]:
    return dict(metric.metric_state)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value


class Scores:
    """`model` has any torchmetrics layers that it logs."""

    def __init__(
        self, objective: Objective, metrics: Mapping[str, Any], model: nn.Module | None = None
    ) -> None:
        self._objective = objective
        self._model = model or nn.Module()
        self._rows = 0
        self._loss: float | None = None  # a `LightningModule` need not give one
        self._weight = 0.0
        self._metrics = {name: _gatherer(name, each, objective) for name, each in metrics.items()}
        self.logs = Logs()

    def add(self, outcome: Outcome) -> None:
        matched = self._objective.match(outcome)
        self._rows += outcome.rows
        if not outcome.host.lightning or outcome.output["loss"] is not None:
            mean, total = self._objective(matched)
            self._loss = (self._loss or 0.0) + (float(mean) * total if total else 0.0)
            self._weight += total
        if outcome.host.lightning and self._metrics:
            outcome = outcome._replace(output=outcome.output["predict"]())
        for name, metric in self._metrics.items():
            if isinstance(metric, _Function):
                metric.add(outcome._replace(label=matched.label))
            else:
                metric.add(*self._compared(outcome, matched.label, f"the metric {name}"))

    def _compared(self, outcome: Outcome, label: Any, user: str) -> tuple[Tensor, Tensor]:
        """The scores and the label, laid out as for torch's losses."""
        meaning, output = self._objective.meaning, outcome.output
        for count, _ in meaning.counts[:1] if label is None else ():  # the model's own targets
            if (label := batch_tensors(outcome.host).get(count.source or "")) is not None:
                label = label.to(meaning.scores(output, user).device)
                meaning = replace(meaning, shift=count.shift)
        if not isinstance(label, Tensor):
            raise SettingsError(f"{user} needs a label that is one tensor")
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
        layers = {
            name: (path, _state_of(self._model.get_submodule(path)))
            for name, path in self.logs.metrics.items()
        }
        packed = pack((doubts, (self._loss, self._weight, states, self.logs.take(), layers)))
        if layers:
            reset_metrics(self._model)
        return packed

    def merge(self, packed: Iterable[Payload]) -> dict[str, Any]:
        unpacked = [unpack(part) for part in packed if len(part)]
        for doubt in {each for doubts, _ in unpacked for each in doubts} - self._objective.told:
            self._objective.told.add(doubt)
            log.warning("%s", doubt)
        parts = [part for _, part in unpacked if part]
        if not parts:
            return {}
        losses, weights, states, logged, layers = zip(*parts, strict=True)
        scores = {}
        if known := [each for each in losses if each is not None]:
            scores["loss"] = sum(known) / sum(weights) if sum(weights) else math.nan
        for name, metric in self._metrics.items():
            scores[name] = metric.merge([state[name] for state in states])
        found = {name.removeprefix("val_"): each for name, each in self._logged(logged, layers)}
        if taken := found.keys() & self._metrics.keys():
            raise SettingsError(f"{min(taken)!r} is a metric's name, and the model logs it too")
        return scores | found

    def _logged(self, sums: Sequence[Logged], layers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        yield from means(functools.reduce(add_logged, sums)).items()
        for name, (path, _) in {k: v for each in layers for k, v in each.items()}.items():
            metric = _TorchMetric(self._model.get_submodule(path), self._objective)
            yield name, metric.merge([each[name][1] for each in layers if name in each])


def _gatherer(name: str, metric: Any, objective: Objective) -> _Named | _TorchMetric | _Function:
    if isinstance(metric, str):
        return _Named(metric, objective)
    return _Function(name, metric) if is_function(metric) else _TorchMetric(metric, objective)
