"""Runs the forward passes of a step: a share of a batch in, its gradient out."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ps.data.shares import Share
from ps.errors import SettingsError, TrainingError
from ps.messages import LossSum, Reading
from ps.step.context import current
from ps.step.forward import Forward
from ps.step.losses import Objective
from ps.step.replica import Replica

GROWTH_STEPS = 2000


class Gradient(NamedTuple):
    """A share's mean gradient. The last backward pass is left for the strategy to run."""

    loss: Tensor | None  # its backward pass completes the gradient; None if that is complete
    weight: float  # of the share's rows; 0 if there is no gradient
    overflow: bool = False  # in fp16


@dataclass
class LossScale:
    """Keeps small fp16 gradients from rounding to zero, as torch's GradScaler does."""

    value: float = 2.0**16
    since: int = 0  # the step after which it last changed


class _Loss(NamedTuple):
    mean: Tensor
    weight: float
    epoch: int
    step: int


class Passes:
    def __init__(
        self,
        replica: Replica,
        forward: Forward,
        objective: Objective,
        loss_sum: LossSum,
        scale: LossScale | None,
    ) -> None:
        self._replica = replica
        self._forward = forward
        self._objective = objective
        self.loss_sum = loss_sum  # since the last record; complete after `read_losses`
        self.scale = scale
        self.readings: defaultdict[int, Reading] = defaultdict(Reading)  # by step of the epoch
        self._unread: list[_Loss] = []
        self._graph_checked = False

    def run(self, share: Share) -> Gradient:
        replica, objective = self._replica, self._objective
        # A summed loss is its mean times the rows of the whole batch.
        rows = share.batch_rows if objective.summed else 1
        replica.clear_gradients()
        loss: Tensor | None = None
        total = 0.0
        for batch in share.batches:
            if loss is not None:
                loss.backward()
            outcome = replica.weights.run(partial(self._forward, batch))
            mean, weight = objective(objective.match(outcome))
            if not weight:
                loss = None
                continue
            self._check_graph(mean)
            # A copy, since the next pass of a CUDA graph would overwrite the loss itself.
            self._unread.append(_Loss(mean.detach().clone(), weight, share.epoch, share.step))
            if mean.is_cpu:  # on a GPU that would be a wait, and is left to the leg's end
                self.read_losses()
            if total:  # keep the gradients so far a share of the mean over all rows so far
                replica.scale_gradients(total / (total + weight))
            total += weight
            factor = rows * weight / total * (self.scale.value if self.scale else 1)
            loss = mean if factor == 1 else mean * factor
        replica.weights.finish()
        so_far = self.loss_sum
        self.loss_sum = LossSum(so_far.rows + share.rows, so_far.loss, so_far.weight + total)
        if share.rows and (group := current().group):
            loss, total = group.end_pass(loss, total)
        return self._unscale(self.scale, loss, total) if self.scale else Gradient(loss, total)

    def read_losses(self) -> None:
        """Adds the losses since the last call to `loss_sum`, with one wait for the device."""
        unread, self._unread = self._unread, []
        values = torch.stack([each.mean for each in unread]).tolist() if unread else []
        summed = self.loss_sum.loss
        for value, (_, weight, epoch, step) in zip(values, unread, strict=True):
            if not math.isfinite(value):
                self._replica.weights.suspect_unseen_read()
                raise TrainingError(
                    f"the loss became {value} in epoch {epoch}, step {step + 1}: lower the "
                    "learning rate, set clip_norm, or look for extreme values in the data"
                )
            summed += value * weight
            reading = self.readings[step]
            reading.loss, reading.weight = reading.loss + value * weight, reading.weight + weight
        self.loss_sum = LossSum(self.loss_sum.rows, summed, self.loss_sum.weight)

    def update_scale(self, step: int, overflow: bool) -> None:
        """Halves the loss scale after an overflow, and doubles it after many steps with none.

        To hear of a step twice changes nothing.
        """
        if not (scale := self.scale):
            return
        if step > scale.since and (overflow or step - scale.since >= GROWTH_STEPS):
            scale.value, scale.since = scale.value * (0.5 if overflow else 2), step
        if scale.value < 2.0**-16:
            raise TrainingError(
                f"by step {step}, gradients are not finite at any loss scale: use precision='bf16' "
                "or 'fp32', or look for a gradient that is NaN"
            )

    def _unscale(self, scale: LossScale, loss: Tensor | None, weight: float) -> Gradient:
        """Completes the gradient before any push, as a codec would remember a NaN."""
        self._replica.backward(loss, None)
        self._replica.scale_gradients(1 / scale.value)
        if self._replica.has_finite_gradients():
            return Gradient(None, weight)
        self.read_losses()  # no scale would help a loss that is not finite
        return Gradient(None, 0.0, overflow=True)

    def _check_graph(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise SettingsError(
                "the loss has no gradient: it is detached from the model's output, or that output "
                "depends on no parameter that is trained"
            )
        if not self._graph_checked:
            _check_leaves(loss, self._replica.model)
            self._graph_checked = True


def _check_leaves(loss: Tensor, model: nn.Module) -> None:
    """Refuses a loss that closes over the user's own model, whose weights would never move."""
    ours = set(model.parameters())
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting.extend(following for following, _ in node.next_functions)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in ours:
            raise SettingsError(
                f"the loss depends on a parameter of shape {tuple(leaf.shape)} that is not in the "
                "copy of the model that is trained. Compute a penalty on the weights in `forward` "
                "and return it, or use weight_decay; freeze any other model that the loss uses"
            )
