"""Every kind of loss, brought to one form: a mean, and the weight of the rows behind it."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ps import checks
from ps.errors import DataError, SettingsError
from ps.step.calls import BroadcastWatch
from ps.step.forward import Outcome
from ps.step.meaning import IGNORED, Count, Meaning, arrays, logits
from ps.torch_internals import Loss

NAMED: dict[str, Callable[..., nn.Module]] = {
    "cross_entropy": nn.CrossEntropyLoss,
    "bce": nn.BCEWithLogitsLoss,
    "mse": nn.MSELoss,
    "l1": nn.L1Loss,
}
OWN = "model"  # the loss is what the model returns
# torch's functions, which mean just what their modules do.
_MODULES: list[tuple[object, Callable[..., nn.Module]]] = [
    (F.cross_entropy, nn.CrossEntropyLoss), (F.nll_loss, nn.NLLLoss), (F.mse_loss, nn.MSELoss),
    (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss), (F.l1_loss, nn.L1Loss),
    (F.binary_cross_entropy, nn.BCELoss), (F.smooth_l1_loss, nn.SmoothL1Loss),
    (F.huber_loss, nn.HuberLoss),
]  # fmt: skip
_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY = (nn.BCEWithLogitsLoss, nn.BCELoss)
_ELEMENT_WISE = (
    *_BINARY, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss,
    nn.SoftMarginLoss, nn.KLDivLoss, nn.HingeEmbeddingLoss, nn.MultiLabelSoftMarginLoss,
)  # fmt: skip
# What a loss takes the model's outputs to be. Of any other loss, nothing is known.
_OUTPUTS: list[tuple[str, tuple[type, ...]]] = [
    ("classes", _CLASSES),
    ("logits", (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)),
    ("probabilities", (nn.BCELoss,)),
    ("values", _ELEMENT_WISE),
]


class Objective:
    """A loss, and what is known of the outputs that it is given.

    `label` names the label's column in messages. `weighted` says that rows have weights.
    """

    def __init__(self, loss: Any, label: str = "label", weighted: bool = False) -> None:
        self.name = checks.one_of("loss", loss, [*NAMED, OWN]) if isinstance(loss, str) else None
        if self.name == OWN:
            loss = _own_loss
        elif known := NAMED.get(self.name or "") or next(
            (m for f, m in _MODULES if f is loss), None
        ):
            loss = known(reduction="none" if weighted else "mean")
        if not callable(loss) or isinstance(loss, type):
            raise SettingsError(
                f"loss must be one of {', '.join(NAMED)}, a loss module such as nn.MSELoss(), or "
                f"a function of the output and the label, not {loss!r}"
            )
        if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
            raise SettingsError("the loss has parameters to train: move them into the model")
        reduction = getattr(loss, "reduction", "none")
        if weighted and reduction != "none":
            raise SettingsError(_NEEDS_ROWS)
        self.function = loss
        self.label = label
        self.summed = reduction == "sum"
        self.takes_classes = isinstance(loss, _CLASSES)
        self.is_binary = isinstance(loss, _BINARY)
        self.is_element_wise = isinstance(loss, _ELEMENT_WISE)
        self.outputs = next((kind for kind, types in _OUTPUTS if isinstance(loss, types)), None)
        self._compares = isinstance(loss, Loss)  # one tensor with another
        self._broadcasts: bool | None = None
        self.is_torch = type(loss).__module__ == nn.modules.loss.__name__ or any(
            getattr(type(loss), "forward", None) is kind.forward for kind in _CLASSES
        )
        ignored = getattr(loss, "ignore_index", IGNORED)
        self.meaning = Meaning(self.outputs, ignored=IGNORED if ignored is None else ignored)
        self._targets = None  # what torch's class losses divide by
        if self.is_torch and isinstance(loss, _CLASSES):
            weights = None if loss.weight is None else tuple(loss.weight.tolist())
            self._targets = Count("label", loss.ignore_index, 0, weights)
        self.is_split = True  # a batch's rows may be divided among workers or micro-batches
        self.doubts: set[str] = set()  # notices that training has given cause for
        self.told: set[str] = set()  # on the driver: those that the user has had

    def meant(self, meaning: Meaning) -> "Objective":
        """A copy that reads outputs so."""
        twin = copy.copy(self)
        twin.meaning, twin.doubts, twin.told = meaning, set(), set()
        twin.summed = self.summed or meaning.summed
        return twin

    def describe(self) -> str:
        function = self.function
        if isinstance(function, nn.Module):
            return self.name or type(function).__name__
        return "the model's own" if self.name == OWN else "a function"

    def settings(self) -> str:
        """Those of a loss module, such as class weights."""
        if not isinstance(loss := self.function, nn.Module):
            return "{}"
        found = {k: v for k, v in vars(loss).items() if type(v) in (int, float) and v}
        weights = {name: b.tolist() for name, b in loss.named_buffers()}
        summed = getattr(loss, "reduction", None) == "sum"
        return repr(found | weights | ({"reduction": "sum"} if summed else {}))

    def to(self, device: torch.device) -> None:
        if isinstance(self.function, nn.Module):
            self.function.to(device)

    def __call__(self, outcome: Outcome) -> tuple[Tensor, float]:
        """`outcome` comes from `match`. If the weight returned is 0, the mean is meaningless."""
        _, label, weight, rows, host = outcome
        value = self.unreduced(outcome)
        if weight is not None and (isinstance(value, tuple) or value.dim() == 0):
            raise SettingsError(_NEEDS_ROWS)
        if isinstance(value, tuple):
            total, count = value
            return total / count, float(count)
        if value.dim() == 0 or (value.numel() == 1 and self.meaning.counts):
            value = value.reshape(())
            return (value / rows, rows) if self.summed else (value, self._denominator(outcome))
        if len(value) != rows:
            raise SettingsError(
                f"the loss gave shape {tuple(value.shape)} for {rows} rows: it must give the "
                "batch's mean, one value a row, or (sum, count)"
            )
        if weight is None:
            return value.mean(), rows
        value = value.reshape(rows, -1)
        ignores = self.takes_classes and _is_whole(label)

        def spread(weight: Any, label: Any) -> Tensor:
            each: Tensor = weight[:, None].expand(value.shape)
            return (
                each * (label.reshape(rows, -1) != self.function.ignore_index) if ignores else each
            )

        weight = spread(weight, label)
        return (value * weight).sum() / weight.sum(), float(spread(host.weight, host.label).sum())

    def unreduced(self, outcome: Outcome) -> Any:
        """The loss as the function gives it. `outcome` comes from `match`."""
        computed = outcome.label is None and self._compares
        return (_own_loss if computed else self.function)(outcome.output, outcome.label)

    def match(self, outcome: Outcome) -> Outcome:
        """With the output that the loss takes, and the label in the shape and type it expects."""
        output, label, weight, rows, host = outcome
        computed = label is None and isinstance(output, Mapping) and "loss" in output
        if self._compares and not computed:
            if not isinstance(label, Tensor):
                found = "there is no label" if label is None else "the label is not one tensor"
                raise SettingsError(
                    f"{self.describe()} compares the output with a label, but {found}: give one, "
                    "or a loss function of your own, or have the model return its loss"
                )
            if isinstance(output, tuple | list) and len(list(arrays(output))) > 1:
                raise SettingsError(
                    f"the model returned several tensors, but {self.describe()} takes one: "
                    "choose it in a loss function of your own"
                )
            output, label = self._laid_out(output, label)
        as_it_is = self.name == OWN or (self.meaning.class_axis == -1 and not self.is_torch)
        if isinstance(output, Tensor) and isinstance(label, Tensor) and not as_it_is:
            label = self._fit(output, label, host.label)
        return Outcome(output, label, weight, rows, host)

    def _laid_out(self, output: Any, label: Tensor) -> tuple[Tensor, Tensor]:
        """torch's own losses want the classes along dimension 1, also those of a soft label."""
        given = logits(output, self.describe())
        if not self.is_torch or self.meaning.class_axis == 1:
            return given, label
        return given.movedim(-1, 1), label.movedim(-1, 1) if label.shape == given.shape else label

    def _fit(self, output: Tensor, label: Tensor, on_host: Tensor) -> Tensor:
        if self.takes_classes:
            return self._as_classes(output, label, on_host)
        if self.is_element_wise:
            return self._as_values(output, label, on_host)
        if label.is_floating_point() and output.is_floating_point():
            label = label.to(output.dtype)
        differs = label.shape != output.shape and _alike(label.shape, output.shape)
        return label.view_as(output) if differs and self._would_broadcast(output, label) else label

    def _as_classes(self, output: Tensor, label: Tensor, on_host: Tensor) -> Tensor:
        if output.dim() < 2 or output.shape[1] < 2:
            raise SettingsError(
                f"{self.describe()} needs one output for each class, but the model's output has "
                f"shape {tuple(output.shape)}; for a single logit use loss='bce'"
            )
        if label.shape == output.shape:
            return label.to(output.dtype)  # probabilities
        shape = output.shape[:1] + output.shape[2:]
        if label.shape != shape:
            label = self._reshape(label, shape, output)
        classes = on_host.long()
        count = output.shape[1]
        low, high = torch.aminmax(classes)
        if label.is_floating_point() or low.item() < 0 or high.item() >= count:
            outside = ((classes < 0) | (classes >= count)) & (classes != self.function.ignore_index)
            wanted = f"a class: the model has {count} outputs, so classes are 0 to {count - 1}"
            self._refuse(on_host, outside | (classes != on_host), wanted)
        return label.long()

    def _as_values(self, output: Tensor, label: Tensor, on_host: Tensor) -> Tensor:
        if label.shape != output.shape:
            label = self._reshape(label, output.shape, output)
        if self.is_binary:
            self._refuse(on_host, (on_host < 0) | (on_host > 1), "between 0 and 1, as bce needs")
        return label.to(output.dtype)

    def _reshape(self, label: Tensor, shape: torch.Size, output: Tensor) -> Tensor:
        if not _alike(label.shape, shape):
            raise DataError(
                f"the model's output has shape {tuple(output.shape)}, so {self.describe()} needs "
                f"labels of shape {tuple(shape)}, but {self.label!r} gives {tuple(label.shape)}"
            )
        return label.view(shape)

    def _refuse(self, label: Tensor, wrong: Tensor, wanted: str) -> None:
        if wrong.any():
            value = label[wrong][0].item()
            raise DataError(f"column {self.label!r} holds {value:g}, which is not {wanted}")

    def _denominator(self, outcome: Outcome) -> float:
        """What the loss divided by to get its mean."""
        if self.is_torch and outcome.label is not None:
            targets = self._targets if _is_whole(outcome.label) else None
            return targets.of(outcome.host, None) if targets else outcome.rows
        counts = self.meaning.counts
        if not counts:
            return outcome.rows
        first, *others = (count.of(outcome.host, outcome.output) for count, _ in counts)
        for other, (_, usual) in zip(others, counts[1:], strict=True):
            if self.is_split and not math.isclose(
                other / usual, first / counts[0][1], rel_tol=1e-6
            ):
                self.doubts.add(_unequal_terms(counts))
        return first

    def _would_broadcast(self, output: Tensor, label: Tensor) -> bool:
        """Does the user's function broadcast shapes (n, 1) and (n) against each other?

        If it does not, it matches them up by itself, and reshaping the label would undo that.
        """
        if self._broadcasts is None:
            pair = [t.detach()[:1].repeat_interleave(3, 0) for t in (output, label)]
            watch = BroadcastWatch({t.shape for t in pair})
            devices = [output.device] if output.is_cuda else []
            with torch.random.fork_rng(devices), watch, suppress(Exception):
                self.function(*pair)
            self._broadcasts = watch.met
        return self._broadcasts


def _own_loss(output: Any, label: object) -> Any:
    if isinstance(output, tuple | list):
        scalars = [each for each in output if isinstance(each, Tensor) and not each.dim()]
        scored = any(each.is_floating_point() for each in arrays(output))
        return scalars[0] if len(scalars) == 1 and scored else output  # else: (sum, count)
    if not isinstance(output, Mapping):
        return output
    if output.get("loss") is None:
        raise SettingsError(
            f"the model is to give its own loss, but returned only {', '.join(map(str, output))}: "
            "give it its labels among its inputs, or name a loss"
        )
    return output["loss"]


def _unequal_terms(counts: tuple[tuple[Count, float], ...]) -> str:
    names = [count.source or "the rows" for count, _ in counts]
    return (
        f"the loss joins means over {' and over '.join(names)}, whose counts differ in some "
        f"batches. The parts of a batch are weighted by {names[0]} alone, so the result differs "
        "somewhat from one pass over the whole batch"
    )


def _is_whole(label: Tensor | None) -> bool:
    return label is not None and not label.is_floating_point()


def _alike(a: torch.Size, b: torch.Size) -> bool:
    """Equal but for dimensions of size 1."""
    return a[:1] == b[:1] and [n for n in a[1:] if n != 1] == [n for n in b[1:] if n != 1]


_NEEDS_ROWS = (
    "weight needs a loss for each row: name the loss, build the module with reduction='none', "
    "or return one value a row"
)
