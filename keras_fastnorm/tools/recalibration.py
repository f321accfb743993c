"""`recalibrate`: moving statistics that are those of a whole data set."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.ops import moments
from keras_fastnorm.ops.tensors import read
from keras_fastnorm.patching import undo_log
from keras_fastnorm.patching.convert import M, check_model


def recalibrate(model: M, x: Any, *, batch_size: int | None = None, steps: int | None = None) -> M:
    """Sets each unfrozen batch norm's moving statistics to those of all that it sees of `x`.

    Use it after averaging weights, after training on small or accumulated batches, or for a new
    domain. It takes one pass in training mode, and changes nothing else; after an error, nothing.

    Args:
        model: A built model, converted or not.
        x: What `predict` takes.
        batch_size: For arrays; by default 32. Later norms see what earlier ones make of a batch.
        steps: How many batches to take; by default all.

    Returns:
        The same model.

    Example:
        >>> recalibrate(model, train_images, batch_size=128)
    """
    check_model(model)
    for name, value in (("batch_size", batch_size), ("steps", steps)):
        if value is not None and (not isinstance(value, int | np.integer) or value < 1):
            raise ValueError(f"Expected `{name}` to be a positive integer. Received: {value!r}")
    if not model.built:
        raise ValueError("Expected a built model. Give it an Input, or call it once, first.")
    norms = (
        x for x in keras_api.all_layers(model) if isinstance(x, keras.layers.BatchNormalization)
    )
    tallies = {norm: _Tally() for norm in norms if norm.trainable}
    samples = 0
    with contextlib.ExitStack() as stack:
        for norm, tally in tallies.items():
            stack.enter_context(undo_log.replaced(norm, "call", _watching(norm, tally)))
        batches = stack.enter_context(trainer_api.batches_of(x, batch_size, steps))
        stack.enter_context(BACKEND.devices.same_random_state())
        stack.enter_context(BACKEND.no_gradients())
        stack.enter_context(keras.StatelessScope())  # which drops all that the pass assigns
        for batch, _, _ in batches:
            if count := np.shape(keras.tree.flatten(batch)[0])[0]:
                model(batch, training=True)
                samples += count
    if not samples:
        raise ValueError("Expected `x` to hold at least one sample. Received none.")
    seen = {norm: tally for norm, tally in tallies.items() if tally.count}
    for norm, tally in seen.items():
        if not tally.fits(norm.moving_mean.dtype):
            raise ValueError(
                f"Expected finite inputs to {norm.name}. Received an infinity or a NaN."
            )
    for norm, tally in seen.items():
        norm.moving_mean.assign(tally.mean)
        norm.moving_variance.assign(tally.variance)
        if getattr(norm, "renorm", False):  # renorm derives the variance from the stddev
            norm.moving_stddev.assign(np.sqrt(tally.variance + norm.epsilon))
    return model


class _Tally:
    """Merges batches' moments in float64, each about its own mean, so that nothing cancels."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.variance: Any = 0.0

    def add(self, x: Any, axis: int, mask: Any) -> None:
        rank = len(x.shape)
        rough = moments.moments(x, rank, axis, mask)
        count = int(rough.count if mask is None else ops.count_nonzero(mask))
        if not count:
            return
        # A second pass about the rough mean, since float32 is too coarse for a large mean.
        batch = moments.moments(x - moments.along(rough.mean, rank, axis), rank, axis, mask)
        origin, drift, variance = (
            np.float64(ops.convert_to_numpy(v)) for v in (rough.mean, *batch[:2])
        )
        self.count += count
        share, apart = count / self.count, origin + drift - self.mean
        self.mean = self.mean + share * apart
        self.variance = (1 - share) * (self.variance + share * apart**2) + share * variance

    def fits(self, dtype: str) -> bool:
        return bool(ops.all(ops.isfinite(ops.cast(np.stack([self.mean, self.variance]), dtype))))


def _watching(norm: Any, tally: _Tally) -> Any:
    call = norm.call

    @functools.wraps(call)
    def watch(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # A norm that is called for inference uses its moving statistics, so it counts as frozen.
        if kwargs.get("training", args[0] if args else keras_api.called_for_training()):
            x, mask = read(inputs, moments.statistics_dtype(inputs)), kwargs.get("mask")
            mask = kwargs.get("inputs_mask") if mask is None else mask
            tally.add(x, norm.axis % len(x.shape), mask)
        return call(inputs, *args, **kwargs)

    return watch
