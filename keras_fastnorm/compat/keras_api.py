"""Private names of Keras, checked on 3.12 to 3.16."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope

F = TypeVar("F", bound=Callable[..., Any])

HAS_RENORM = "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters

# Runs in each call of a layer, before `call`.
BUILD_IF_NEEDED = "_maybe_build"

get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask


def no_autograph(function: F) -> F:
    """Keeps AutoGraph from rewriting `function`, as it does for Keras' own, with no import."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def in_stateless_scope() -> bool:
    """Whether assignments are being collected instead of carried out."""
    return bool(stateless_scope.in_stateless_scope())


def called_for_training() -> bool:
    """The `training` that the layer being called would get, if its `call` took one."""
    return bool(getattr(global_state.get_global_attribute("current_call_ctx"), "training", False))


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


def in_torch_compile() -> bool:
    torch = sys.modules.get("torch") if keras.backend.backend() == "torch" else None
    return torch is not None and bool(torch.compiler.is_compiling())


def steps_are_compiled(model: keras.Layer) -> bool:
    """Whether `fit` runs under XLA or `torch.compile`."""
    return bool(getattr(model, "compiled", False) and model.jit_compile and not model.run_eagerly)


def layers_in_order(layer: keras.Layer) -> list[keras.Layer]:
    """As `all_layers`, with the layers of each model in its own order."""
    found = [layer, *(x for child in children(layer) for x in layers_in_order(child))]
    return list({id(x): x for x in found}.values())


def set_own_trainable(layer: keras.Layer, value: bool) -> None:
    """The public setter would change every layer inside it too."""
    layer._trainable = value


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
        if keras.backend.backend() == "torch":  # its symbolic calls don't keep dtypes
            with keras.StatelessScope(), symbolic_scope.SymbolicScope():
                model.call(keras.tree.map_structure(_ones_like, inputs), **options)
        else:
            backend.compute_output_spec(model.call, inputs, **options)
    except Exception:  # the user's code may raise anything
        return False
    return True


def _ones_like(tensor: keras.KerasTensor) -> Any:
    batch = [min(size or 2, 2) for size in tensor.shape[:1]]
    return keras.ops.ones([*batch, *(size or 64 for size in tensor.shape[1:])])


def forget_traces(model: keras.Model) -> None:
    """Makes `fit`, `evaluate` and `predict` trace the model again."""
    model.train_function = model.test_function = model.predict_function = None
