"""Private names of Keras' trainers, checked on 3.12 to 3.16."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.trainers import data_adapters

_GLOBAL_SEEDS = "global_seed_generator"


@contextlib.contextmanager
def inputs_of(x: Any, batch_size: int | None, steps: int | None) -> Iterator[Iterator[Any]]:
    """The batches that `predict` would call a model on, as NumPy arrays."""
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
        yield (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches)
    finally:
        adapter.on_epoch_end()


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


def take_steps(owner: Any) -> dict[str, Any]:
    """Removes a model's traced steps, and returns them as entries of its `vars`."""
    names = ("train_function", "test_function", "predict_function")
    taken = {name: getattr(owner, name) for name in names if isinstance(owner, keras.Model)}
    vars(owner).update(dict.fromkeys(taken))
    return taken


def train_step_as_in_fit(model: keras.Model) -> Callable[..., Any]:
    """`train_on_batch` passes x, y and weights even where they are None, unlike `fit`."""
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


# JAX's steps take the variables' values first, and return them after their own result.
_PASSES_STATE = keras.backend.backend() == "jax"
_OPTIMIZER = 2  # its place in a training step's state

State = Sequence[Any]  # what a step takes before its batches


def hold(model: keras.Model, batches: Any) -> list[Any]:
    """Draws what one call of a step would, so that it can be looked at and run twice."""
    if isinstance(batches, list):
        return batches
    held = list(itertools.islice(batches, 1 if _PASSES_STATE else model.steps_per_execution))
    if not held:
        raise StopIteration
    return held


def holding_is_free(model: keras.Model) -> bool:
    """TensorFlow runs several steps in one graph only from its own iterator."""
    return keras.backend.backend() != "tensorflow" or model.steps_per_execution == 1


def local_part(model: keras.Model, batches: Any) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return batches if strategy is None else strategy.experimental_local_results(batches)[0]


def run_step(
    step: Callable[..., Any], state: State, batches: Any, extra: Sequence[keras.Variable]
) -> tuple[Any, State]:
    """`extra` are variables of the optimizer that come before those which the trainer knows."""
    if not _PASSES_STATE:
        return step(batches), ()
    parts = list(state[0])
    if extra:
        parts[_OPTIMIZER] = [*(variable.value for variable in extra), *parts[_OPTIMIZER]]
    result, parts = step(tuple(parts), iter(batches) if isinstance(batches, list) else batches)
    if extra:
        parts = list(parts)
        for variable, value in zip(extra, parts[_OPTIMIZER], strict=False):
            variable.assign(value)
        parts[_OPTIMIZER] = parts[_OPTIMIZER][len(extra) :]
    return result, (tuple(parts),)


def optimizer_value(model: keras.Model, state: State, variable: keras.Variable) -> Any:
    values = zip(model.optimizer.variables, state[0][_OPTIMIZER], strict=True) if state else ()
    return next((value for own, value in values if own is variable), variable)


def edited(model: keras.Model, state: State, edit: Callable[[], None]) -> State:
    """Lets `edit` read and assign the model's variables in mid-epoch."""
    if not state:
        edit()
        return state
    groups = [model.trainable_variables, model.non_trainable_variables]
    # `predict` passes those two, `evaluate` the metrics as well, and `fit` all four.
    groups += [model.optimizer.variables] if len(state[0]) == 4 else []
    groups += [model.metrics_variables] if len(state[0]) > 2 else []
    for variable, value in zip(itertools.chain(*groups), itertools.chain(*state[0]), strict=True):
        variable.assign(value)
    edit()
    return (tuple([variable.value for variable in group] for group in groups),)
