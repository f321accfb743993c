"""Private names of Keras' trainers, checked on 3.12 to 3.16."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state

_GLOBAL_SEEDS = "global_seed_generator"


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
    # Values that a `tf.train.Checkpoint` holds back are for the real variables.
    attributes.get("_self_deferred_dependencies", {}).clear()
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(original)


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
