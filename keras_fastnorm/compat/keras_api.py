"""Private names of Keras, checked on 3.12 to 3.16."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend.common import masking, stateless_scope, symbolic_scope
from keras.src.models import functional

F = TypeVar("F", bound=Callable[..., Any])

HAS_RENORM = "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters

get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask


def no_autograph(function: F) -> F:
    """Keeps AutoGraph from rewriting `function`, as it does for Keras' own, with no import."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def in_stateless_scope() -> bool:
    """Whether assignments are being collected instead of carried out."""
    return bool(stateless_scope.in_stateless_scope())


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth, each once."""
    return list(model._flatten_layers())


def norm_rank(layer: keras.layers.BatchNormalization) -> int:
    """The rank of the input that a norm was built for."""
    return len(layer._reduction_axes) + 1


def renorm_affine(
    layer: keras.layers.BatchNormalization, mean: Any, variance: Any, gamma: Any, beta: Any
) -> tuple[Any, Any]:
    """Gamma and beta with batch renormalization's corrections folded in."""
    r, d, _, _ = layer._renorm_correction_and_moments(mean, variance)
    gamma, beta = layer._compose_transforms(r, d, gamma, beta, mean.dtype)
    return gamma, beta


def renorm_update(layer: keras.layers.BatchNormalization, mean: Any, variance: Any) -> None:
    layer._update_renorm_statistics(mean, variance)


def set_compiled_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Swaps the optimizer without `compile`, which would reset metrics and `jit_compile`."""
    model.optimizer = optimizer
    # A `.keras` file rebuilds the optimizer from this, and drops state that doesn't fit it.
    config = getattr(model, "_compile_config", None)
    if config is not None:
        config.config["optimizer"] = optimizer


def in_symbolic_scope() -> bool:
    """Whether a layer is being called only to learn its output's shape."""
    return bool(symbolic_scope.in_symbolic_scope())


def graph_of(model: keras.Layer) -> keras.Function | None:
    """The graph that a Functional or Sequential model runs, unless its class has its own `call`."""
    if type(model).call is keras.Sequential.call:
        return model._functional
    return model if type(model).call is functional.Functional.call else None


def nodes_of(graph: keras.Function) -> list[Any]:
    """The calls in a graph, in the order that it runs them.

    Each has `operation`, `input_tensors`, `outputs` and `arguments`.
    """
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def children(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def trial_call(model: keras.Model, training: bool = True) -> bool:
    """Calls a model on symbolic float32 inputs of the shapes it was built for.

    Returns whether that worked. It changes no state.
    """
    shapes = model._build_shapes_dict
    if not shapes:
        return False
    try:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, next(iter(shapes.values())))
        options = {"training": training} if model._call_has_training_arg else {}
        backend.compute_output_spec(model.call, inputs, **options)
    except Exception:  # the user's code may raise anything
        return False
    return True


def forget_traces(model: keras.Model) -> None:
    """Makes `fit`, `evaluate` and `predict` trace the model again."""
    model.train_function = model.test_function = model.predict_function = None
