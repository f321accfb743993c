"""The length of a run, its learning rate and its optimizer."""

from typing import Any

import keras
from keras import ops

from resnet50.options import LossScale

# In epochs of the full recipe. A run of another length keeps the proportions.
FULL_EPOCHS = 90
_WARMUP_EPOCHS = 5
_CUT_EPOCHS = (30, 60, 80)


def count_steps(
    images: int, batch_size: int, epochs: int | None, steps: int | None, default_epochs: int
) -> int:
    """The shorter of `epochs` and `steps`, or `default_epochs` if neither is given."""
    if epochs is None and steps is not None:
        return steps
    whole = -(-images * (epochs or default_epochs) // batch_size)
    return min(whole, steps or whole)


class WarmupThenCuts(keras.optimizers.schedules.LearningRateSchedule):
    """Rises linearly to `peak`, then falls tenfold three times within `total_steps`."""

    def __init__(self, peak: float, total_steps: int) -> None:
        self.peak = peak
        self.total_steps = total_steps

    def __call__(self, step: Any) -> Any:
        step = ops.cast(step, "float32")
        warmup_steps = self.total_steps * _WARMUP_EPOCHS / FULL_EPOCHS
        rate = self.peak * ops.minimum((step + 1) / warmup_steps, 1.0)
        for epoch in _CUT_EPOCHS:
            passed = step >= self.total_steps * epoch / FULL_EPOCHS
            rate *= 0.1 ** ops.cast(passed, "float32")
        return rate

    def get_config(self) -> dict[str, float]:
        return {"peak": self.peak, "total_steps": self.total_steps}


def build_optimizer(
    batch_size: int, total_steps: int, loss_scale: LossScale
) -> keras.optimizers.Optimizer:
    """Stock SGD with momentum, on the schedule, with the loss scaling asked for."""
    sgd = keras.optimizers.SGD(
        WarmupThenCuts(0.1 * batch_size / 256, total_steps),
        momentum=0.9,
        loss_scale_factor=None if loss_scale == "dynamic" else loss_scale,
    )
    return keras.optimizers.LossScaleOptimizer(sgd) if loss_scale == "dynamic" else sgd
