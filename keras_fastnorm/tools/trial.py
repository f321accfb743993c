"""Trial steps, after which the model is restored as it was."""

import contextlib
import logging
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.patching import held_optimizers


def leaves(samples: Any) -> list[np.ndarray]:
    return [array for array in keras.tree.flatten(samples) if array is not None]


def as_arrays(x: Any, y: Any, sample_weight: Any) -> Any:
    """The inputs, targets and weights as NumPy arrays. From a data set, its first batch."""
    if trainer_api.is_a_data_set(x):
        if y is not None or sample_weight is not None:
            raise ValueError(
                "Expected no `y` and no `sample_weight` beside a data set, whose batches hold them."
            )
        with trainer_api.batches_of(x, None, steps=1) as batches:
            x, y, sample_weight = next(batches, (None, None, None))

    def convert(value: Any) -> np.ndarray | None:
        if value is None:
            return None
        if not hasattr(value, "__array__") or not getattr(value, "shape", ()):
            raise TypeError(
                "Expected what `fit` takes: a data set, or dense arrays with one row per sample, "
                f"alone or in lists or dicts. Received: {type(value).__name__}"
            )
        tensor = keras.ops.is_tensor(value)
        array = keras.ops.convert_to_numpy(value) if tensor else np.asarray(value)
        # As `fit` does.
        return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array

    samples = keras.tree.map_structure(convert, (x, y, sample_weight))
    counts = [len(array) for array in leaves(samples)]
    if not leaves(samples[0]) or len(set(counts)) != 1 or not counts[0]:
        raise ValueError(
            "Expected at least one sample in `x`, and as many in each array of `x`, `y` and "
            f"`sample_weight`. Received: arrays of {counts} samples"
        )
    return samples


def check_targets(model: keras.Model, y: Any) -> None:
    """Raises if targets are missing, unless the model has its own step, which may need none."""
    names = ("train_on_batch", "train_step", "compute_loss")
    is_usual = all(keras_api.is_inherited(model, name) for name in names)
    if y is None and model.loss is not None and is_usual:
        raise ValueError(
            "Expected targets, since the model is compiled with a loss: pass `y`, or a data set "
            "whose batches are `(x, y)`. Received: y=None"
        )


@contextlib.contextmanager
def undone(model: keras.Model, batch: Any) -> Iterator[Callable[[], None]]:
    """Builds what a step on `batch` needs, and undoes the steps taken inside the block.

    With no batch, nothing is built. Yields a function that restores the variables early, for after
    a step that failed halfway.
    """
    optimizers = held_optimizers.at_any_depth(model)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, model, "train_function", model.train_function)
        model.train_function = None
        logging.getLogger("tensorflow").addFilter(_is_news)
        stack.callback(logging.getLogger("tensorflow").removeFilter, _is_news)
        # The user's own `tf.function` would keep training the variables that we throw away.
        if not hasattr(model.train_step, "get_concrete_function"):
            for optimizer in optimizers:
                if not optimizer.built:
                    stack.enter_context(trainer_api.left_unbuilt(optimizer))
        if batch is not None:
            _build(model, batch)
        stack.enter_context(_same_random_state())
        yield stack.enter_context(_same_variables(model, optimizers))


def _is_news(record: logging.LogRecord) -> bool:
    """A log filter that drops TensorFlow's retracing warning: trials retrace on purpose."""
    return "triggered tf.function retracing" not in str(record.msg)


def _build(model: keras.Model, batch: Any) -> None:
    strategy = getattr(model, "distribute_strategy", None)
    try:
        with contextlib.nullcontext() if strategy is None else strategy.scope():
            trainer_api.build(model, batch)
    except Exception:
        # On TensorFlow, a model with its own `train_step` needs no `call` and no compiled loss.
        own_step = type(model).train_step is not keras.Model.train_step
        if strategy is None or not own_step:
            raise
        if not all(layer.built for layer in keras_api.children(model)):
            raise


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(trainer_api.set_global_seeds, trainer_api.global_seeds())
        stack.enter_context(BACKEND.devices.same_random_state())
        yield


@contextlib.contextmanager
def _same_variables(
    model: keras.Model, optimizers: list[keras.Optimizer]
) -> Iterator[Callable[[], None]]:
    variables = [*model.variables, *model.metrics_variables]
    variables += [variable for optimizer in optimizers for variable in optimizer.variables]
    if seeds := trainer_api.global_seeds():
        variables.append(seeds.state)
    variables = list({id(variable): variable for variable in variables}.values())

    # In a file, since a copy in memory would take the room that is being measured.
    with tempfile.TemporaryFile() as file:
        for variable in variables:
            pickle.dump(keras.ops.convert_to_numpy(variable), file, pickle.HIGHEST_PROTOCOL)

        def restore() -> None:
            trainer_api.drop_pending_state(model)
            if keras.backend.backend() == "torch":
                model.zero_grad()
            if {id(v) for v in model.metrics_variables} - {id(v) for v in variables}:
                model.reset_metrics()  # some were built by the first step
            file.seek(0)
            for variable in variables:
                variable.assign(pickle.load(file))

        try:
            yield restore
        finally:
            restore()
