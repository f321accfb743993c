"""Training steps that leave no trace in the model."""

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
from keras_fastnorm.changes import loss_scaling
from keras_fastnorm.compat import keras_api, trainer_api


@contextlib.contextmanager
def undone(model: keras.Model, batch: Any) -> Iterator[Callable[[], None]]:
    """Builds what a step on `batch` needs, and undoes the steps taken inside the block.

    Yields a function that restores the variables early, for after a step that failed halfway.
    """
    optimizers = _optimizers_in(model)
    if (scaler := loss_scaling.stepping_optimizer(model)) is not loss_scaling.users_optimizer(
        model
    ):
        optimizers.append(scaler)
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
        _build(model, batch)
        stack.enter_context(_same_random_state())
        yield stack.enter_context(_same_variables(model, optimizers))


def _is_news(record: logging.LogRecord) -> bool:
    """Trials are traced anew on purpose, so TensorFlow's advice against it would mislead."""
    return "triggered tf.function retracing" not in str(record.msg)


def _optimizers_in(owner: Any) -> list[keras.Optimizer]:
    """Also those of a custom `train_step`, and those inside another optimizer."""
    found = {}
    for value in vars(owner).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, keras.Optimizer):
                found.update({id(part): part for part in (item, *_optimizers_in(item))})
    return list(found.values())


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
