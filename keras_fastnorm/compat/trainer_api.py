"""Private names of Keras' trainers, checked on 3.12 to 3.16."""

import contextlib
import copy
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.trainers import data_adapters

from keras_fastnorm.compat import keras_api

_GLOBAL_SEEDS = "global_seed_generator"


@contextlib.contextmanager
def batches_of(x: Any, batch_size: int | None, steps: int | None) -> Iterator[Iterator[Any]]:
    """The batches that `fit` would make of `x`: inputs, targets and weights, as NumPy arrays."""
    if keras.tree.flatten(x) and all(
        getattr(a, "shape", ())[:1] == (0,) for a in keras.tree.flatten(x)
    ):
        yield iter(())  # Keras would divide by zero
        return
    adapter = data_adapters.get_data_adapter(x, batch_size=batch_size)
    repeats = callable(getattr(x, "cardinality", None)) and int(x.cardinality()) == -1
    endless = repeats or (isinstance(x, keras.utils.PyDataset) and x.num_batches is None)
    if endless and steps is None:
        raise ValueError("Expected `steps`, since `x` never ends.")
    adapter.on_epoch_begin()
    try:
        batches = itertools.islice(adapter.get_numpy_iterator(), steps)
        yield map(keras.utils.unpack_x_y_sample_weight, batches)
    finally:
        adapter.on_epoch_end()


def is_a_data_set(x: Any) -> bool:
    """Whether it is one of the sources of batches that `fit` takes."""
    kinds = data_adapters.is_tf_dataset, data_adapters.is_torch_dataloader
    is_python = isinstance(x, keras.utils.PyDataset | types.GeneratorType)
    return is_python or any(is_kind(x) for is_kind in (*kinds, data_adapters.is_grain_dataset))


def build(model: keras.Model, batch: Any) -> None:
    """Creates the variables of the model, its metrics and its optimizer, and runs nothing."""
    model._symbolic_build(data_batch=batch)


@contextlib.contextmanager
def left_unbuilt(optimizer: keras.Optimizer) -> Iterator[None]:
    """Lets an optimizer be built and used, then forgets that it was.

    A copy made from its config would lose its hooks, and fail on a schedule that has no config.
    """
    attributes = vars(optimizer)
    original = dict(attributes)
    for name, value in original.items():
        for container in (list, dict, set):
            if isinstance(value, container):
                attributes[name] = container(value)
    tracker = attributes["_tracker"] = copy.copy(optimizer._tracker)
    tracker.config = {"variables": (tracker.config["variables"][0], attributes["_variables"])}
    tracker.stored_ids = copy.deepcopy(tracker.stored_ids)
    # A `tf.train.Checkpoint`'s deferred values must wait for the real variables.
    attributes.get("_self_deferred_dependencies", {}).clear()
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(original)


def take_steps(owner: Any) -> dict[str, Any]:
    """Removes a model's traced steps, and returns them as entries of its `vars`."""
    names = ("train_function", "test_function", "predict_function")
    taken = {name: getattr(owner, name) for name in names if isinstance(owner, keras.Model)}
    vars(owner).update(dict.fromkeys(taken))
    return taken


def train_step_as_in_fit(model: keras.Model) -> Callable[..., Any]:
    """A `train_step` that drops the Nones that `train_on_batch` passes and `fit` doesn't."""
    own, copies = model.train_step, {}

    def train_step(*arguments: Any) -> Any:
        *state, data = arguments
        step = own
        if hasattr(own, "_clone"):  # a `tf.function`, which would keep the first trace
            if model.train_function not in copies:
                copies[model.train_function] = own._clone(own.python_function)
            step = copies[model.train_function]
        return step(*state, keras.utils.pack_x_y_sample_weight(*data))

    return train_step


def global_seeds() -> keras.random.SeedGenerator | None:
    """What unseeded random ops draw from, if one has run yet."""
    return global_state.get_global_attribute(_GLOBAL_SEEDS)


def set_global_seeds(generator: keras.random.SeedGenerator | None) -> None:
    global_state.set_global_attribute(_GLOBAL_SEEDS, generator)


def drop_pending_state(model: keras.Model) -> None:
    """Keeps JAX's trainer from writing its last step's values back into the variables."""
    if hasattr(model, "_jax_state_synced"):
        model._jax_state, model._jax_state_synced = None, True


def recomputes(layer: keras.Operation) -> bool:
    """Whether the layer was made under `keras.RematScope`."""
    return getattr(layer, "_remat_mode", None) is not None


def spans_workers(strategy: Any) -> bool:
    return bool(strategy.extended._in_multi_worker_mode())


def has_replicas(model: keras.Model) -> bool:
    return getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1) > 1


def strategy_scope(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def has_stock_step(model: keras.Model) -> bool:
    step = model.train_step
    return keras_api.is_stock(getattr(step, "__func__", step))
