"""How Keras' trainers call their steps, checked on 3.12 to 3.16."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_fastnorm.compat import keras_api, trainer_api

# JAX's steps take the variables' values first, and return them after their own result.
_PASSES_STATE = keras.backend.backend() == "jax"
_SHARDINGS = "_get_state_sharding_spec"

State = Sequence[Any]  # what a step's function takes before its batches


class Repeatable:
    """Makes the batches of one step call replayable: each call of this yields them anew.

    Only Keras knows how many a call draws from an iterator, so each is kept as it is drawn.
    """

    def __init__(self, batches: Any) -> None:
        self._is_list = isinstance(batches, list)
        self.first = batches[0] if self._is_list else next(batches)
        self._batches = batches if self._is_list else itertools.chain([self.first], batches)

    def __call__(self) -> Any:
        if self._is_list:
            return self._batches
        self._batches, again = itertools.tee(self._batches)
        return again


class ReadAhead:
    """Prefetches one batch on JAX, whose trainer loads on the thread that waits for the device."""

    def __init__(self) -> None:
        self._source: Any = None
        self._held: list[Any] = []  # a batch, or the error in its place

    def resumed(self, batches: Any) -> Any:
        """What to draw from in place of the iterator that Keras has passed."""
        if not _PASSES_STATE:
            return batches
        if batches is not self._source:
            self._source, self._held = batches, []
        return self

    def read(self) -> None:
        if self._source is not None and not self._held:
            try:
                self._held = [next(self._source)]
            except Exception as error:  # such as the end of the data
                self._held = [error]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        found = self._held.pop() if self._held else next(self._source)
        if isinstance(found, Exception):
            raise found
        return found


def changed_by(model: keras.Model, kind: str, optimizers: Sequence[Any]) -> list[keras.Variable]:
    """The variables that a step may change. On JAX, those of its state, in order."""
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    if kind == "train":
        held = [model.optimizer] if _PASSES_STATE else optimizers
        variables += [variable for each in held for variable in each.variables]
    elif not _PASSES_STATE:
        variables = [*model.non_trainable_variables]
    variables += model.metrics_variables if kind != "predict" else []
    if _PASSES_STATE:
        return variables
    # Keras tracks neither a recurrent layer's states nor the global seed.
    for layer in keras_api.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
            variables += keras.tree.flatten(layer.states)
    seeds = trainer_api.global_seeds()
    return list({id(v): v for v in (*variables, *([seeds.state] if seeds else []))}.values())


def build(model: keras.Model, batch: Any) -> None:
    """Makes the variables of the model, its metrics and its optimizer, where Keras hasn't yet."""
    if keras.backend.backend() == "tensorflow":
        with contextlib.suppress(Exception), trainer_api.strategy_scope(model):  # a step will raise
            local = model.distribute_strategy.experimental_local_results(batch)[0]
            trainer_api.build(model, local)


def wrapped_step(step: Any, around: Callable[[Any], Any], scale: Any) -> Callable[..., Any]:
    """Wraps `step` in the context `around(value of scale)`. `scale` is a variable or None."""
    inner = getattr(step, "python_function", step)

    def wrapped(*arguments: Any) -> Any:
        if scale is None or not _PASSES_STATE:
            with around(keras_api.tensors_of([scale])[0]):
                return inner(*arguments)
        (*state, (*metrics, value)), data = arguments
        with around(value):
            logs, (*state, metrics) = inner((*state, metrics), data)
        return logs, (*state, [*metrics, value])

    # A `tf.function` of the user's keeps its traces, so this one gets its own.
    return wrapped if inner is step else step._clone(wrapped)


def maker(model: keras.Model, make: Callable[[], object]) -> Callable[[bool], object]:
    """Returns a function that calls `make`, given whether the step has a loss scale.

    On JAX the scale travels as one more of the metrics' variables. Their shardings are read now,
    since the variables are empty while `fit` runs.
    """
    if not _PASSES_STATE or keras.distribution.distribution() is None:
        return lambda has_scale: make()
    *others, metrics = getattr(model, _SHARDINGS)()

    def made(has_scale: bool) -> None:
        vars(model)[_SHARDINGS] = lambda: (*others, [*metrics, *[None] * has_scale])
        try:
            make()
        finally:
            del vars(model)[_SHARDINGS]

    return made


def run_step(function: Any, state: State, batches: Any, scale: Any) -> tuple[Any, State]:
    if not _PASSES_STATE:
        return function(batches), ()
    if scale is None:
        result, after = function(*state, batches)
        return result, (after,)
    *others, metrics = state[0]
    result, (*others, (*metrics, value)) = function((*others, [*metrics, scale.value]), batches)
    scale.assign(value)  # the old buffer was donated to the step
    return result, ((*others, metrics),)
