"""The length of a run, its loss, its learning rate and its optimizer."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from resnet50.options import LossScale

# In epochs of the full recipe. A run of another length keeps the proportions.
FULL_EPOCHS = 90
_WARMUP_EPOCHS = 5
_CUT_EPOCHS = (30, 60, 80)

# Peak learning rates at a batch of 256.
_SGD_RATE = 0.1
_ADAPTIVE_RATE = 1e-3

_RULES = {
    "sgd": (keras.optimizers.SGD, {"momentum": 0.9}),
    "adam": (keras.optimizers.Adam, {}),
    "adamw": (keras.optimizers.AdamW, {"weight_decay": 0.05}),
    "rmsprop": (keras.optimizers.RMSprop, {}),
}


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


def cross_entropy(label_smoothing: float) -> Callable[[Any, Any], Any]:
    """A function from labels and probabilities to each image's loss."""
    if not label_smoothing:
        return keras.losses.sparse_categorical_crossentropy

    def smoothed_cross_entropy(labels: Any, probabilities: Any) -> Any:
        targets = ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), probabilities.shape[1])
        return keras.losses.categorical_crossentropy(
            targets, probabilities, label_smoothing=label_smoothing
        )

    return smoothed_cross_entropy


def build_optimizer(
    batch_size: int, total_steps: int, loss_scale: LossScale, name: str = "sgd"
) -> keras.optimizers.Optimizer:
    """A stock optimizer on the schedule, with the loss scaling asked for."""
    # Adaptive rules divide by the gradient's noise, which falls with the root of the batch.
    growth = batch_size / 256
    peak = _SGD_RATE * growth if name == "sgd" else _ADAPTIVE_RATE * growth**0.5
    rule, settings = _RULES[name]
    optimizer = rule(
        WarmupThenCuts(peak, total_steps),
        loss_scale_factor=None if loss_scale == "dynamic" else loss_scale,
        **settings,
    )
    if optimizer.weight_decay:
        optimizer.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
    return keras.optimizers.LossScaleOptimizer(optimizer) if loss_scale == "dynamic" else optimizer
