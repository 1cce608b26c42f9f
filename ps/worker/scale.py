"""The loss scale of `fp16`, which keeps small gradients from rounding to zero."""

from dataclasses import dataclass

from ps.errors import TrainingError

GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """As torch's GradScaler: it halves after an overflow, and doubles after a calm."""

    value: float = 2.0**16
    since: int = 0  # the step after which it last changed

    def settle(self, step: int, overflowed: bool) -> None:
        """Note how `step` went. To hear of it twice changes nothing."""
        if step > self.since and (overflowed or step - self.since >= GROWTH_STEPS):
            self.value, self.since = self.value * (0.5 if overflowed else 2), step
        if self.value < 2.0**-16:
            raise TrainingError(
                f"by step {step}, gradients are not finite at any loss scale: use precision='bf16' "
                "or 'fp32', or look for a gradient that is NaN"
            )
