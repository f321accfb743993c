"""`benchmark`: stock against fused, on a model that is in use."""

import contextlib
import functools
import numbers
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.ops import kernels
from keras_fastnorm.patching import undo_log
from keras_fastnorm.tools import trial
from keras_fastnorm.tools.timing import pairing, shares, sides

WORKS = ("train", "predict")


@dataclass(frozen=True, repr=False)
class Timing:
    """Medians of the rounds. It prints as a table."""

    stock_ms: float
    fused_ms: float
    _ratio: pairing.Ratio
    _title: str
    _shares: shares.Shares

    @property
    def speedup(self) -> float:
        return self._ratio.median

    def __repr__(self) -> str:
        lines = [self._title, "", f"{'':12}{'stock':>12}{'fused':>12}"]
        lines.append(f"ms per batch{self.stock_ms:12.1f}{self.fused_ms:12.1f}")
        return "\n".join([*lines, "", self._ratio.sentence(), "", *shares.table(self._shares)])


def benchmark(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    work: str = "train",
    rounds: int = 7,
) -> Timing:
    """Times stock Keras against this package, on your model and your batch.

    The two take turns, both in the model's own precision, whether or not it has been converted.
    Afterwards the model is as it was, also after an error: weights, statistics, optimizers,
    metrics and seeds. A model that was not built is built.

    Args:
        model: Any model; to train, a compiled one.
        x: What `fit` takes: arrays, or a data set, of which it times the first batch.
        y: The targets for arrays, if training needs any.
        sample_weight: The weights for arrays, if you train with any.
        batch_size: How many of the samples to time. By default it is all those in the arrays.
        work: "train" for a step of `fit`, or "predict" for one of `predict`.
        rounds: Pairs of timings.

    Returns:
        A record of `speedup`, `stock_ms` and `fused_ms`. Printed, it also shows where the fused
        step's time goes.

    Example:
        >>> print(benchmark(model, images[:32], labels[:32]))
    """
    _check(model, work, rounds, batch_size)
    trains = work == "train"
    batch = trial.as_arrays(x, *((y, sample_weight) if trains else (None, None)))
    x, y, _ = batch = keras.tree.map_structure(lambda a: a if a is None else a[:batch_size], batch)
    step: Callable[[], object] = functools.partial(model.predict_on_batch, x)
    if trains:
        trial.check_targets(model, y)
        step = functools.partial(model.train_on_batch, *batch, return_dict=True)
    elif not model.built:
        step()

    with (
        pairing.progress(model.name, 2 * (rounds + 2) + 1) as tick,
        _stepping_as_in_fit(model),
        trial.undone(model, batch if trains else None),
        sides.of(model) as both,
    ):
        for side in both.values():
            side.run(step)  # the first step traces, so it isn't timed
            tick()
        timers = {n: functools.partial(side.run, pairing.timer(step)) for n, side in both.items()}
        times = pairing.alternate(timers, rounds, tick)
        parts = both["fused"].run(functools.partial(shares.measure, model, step))

    stock, fused = (1000 * statistics.median(times[name]) for name in ("stock", "fused"))
    title = f"{model.name}, {work}, batch {len(keras.tree.flatten(x)[0])}"
    return Timing(stock, fused, pairing.ratio(times["stock"], times["fused"]), title, parts)


def _stepping_as_in_fit(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    if keras_api.is_stock(model.train_step):
        return contextlib.nullcontext()
    return undo_log.replaced(model, "train_step", trainer_api.train_step_as_in_fit(model))


def _check(model: Any, work: Any, rounds: Any, batch_size: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras 3 model. Received: {model!r}")
    if work not in WORKS:
        raise ValueError(f"Expected `work` to be 'train' or 'predict'. Received: work={work!r}")
    for name, n in (("rounds", rounds), ("batch_size", 1 if batch_size is None else batch_size)):
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"Expected `{name}` to be a positive integer. Received: {name}={n!r}")
    if work == "train" and not model.compiled:
        raise ValueError("Expected a compiled model. Call `compile`, or pass work='predict'.")
    if BACKEND.devices.spans_processes(model):
        raise ValueError("Expected a model on one machine: workers would wait for each other.")
    kernels.forced()
