"""Private names of Keras, checked on 3.12 to 3.16."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend import common
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope

F = TypeVar("F", bound=Callable[..., Any])

HAS_RENORM = "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters

# Runs in each call of a layer, before `call`.
BUILD_IF_NEEDED = "_maybe_build"

# Gives the context that a layer's call runs in.
NAME_SCOPE = "_open_name_scope"

# Runs before a layer is quantized: (mode, compute_dtype).
BEFORE_QUANTIZING = "_check_quantize_args"

_CALL = "current_call_ctx"
_CORE: Any = inspect.getmodule(backend.device_scope)  # its path differs between releases

# What the `call` of a stock layer that we run leaves to other methods.
HELPERS = (
    *("_moments", "convolution_op", "_compute_causal_padding"),
    *("_reshape_into_groups", "_apply_normalization", "_merge_function"),
)

# Of the constructors of those layers, but for initializers, regularizers and constraints.
_KNOWN_OPTIONS = {
    *("axis", "momentum", "epsilon", "center", "scale", "synchronized", "activation", "use_bias"),
    *("renorm", "renorm_clipping", "renorm_momentum", "filters", "kernel_size", "strides"),
    *("padding", "data_format", "dilation_rate", "groups", "depth_multiplier", "output_padding"),
    *("units", "pool_size", "keepdims", "name", "lora_rank", "lora_alpha", "quantization_config"),
    *("equation", "output_shape", "bias_axes", "gptq_unpacked_column_size"),
}

get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask


def no_autograph(function: F) -> F:
    """Keeps AutoGraph from rewriting `function`, as it does for Keras' own, with no import."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def is_stock(function: object) -> bool:
    """Whether Keras or we wrote it. `functools.wraps` copies `__module__`, but not this."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    if module.startswith("torch."):  # Keras' optimizers are decorated with its `no_grad`
        return is_stock(getattr(function, "__wrapped__", None))
    return module.startswith(("keras.", "keras_fastnorm."))


@contextlib.contextmanager
def entered(layer: keras.Layer, x: Any) -> Iterator[Any]:
    """What `Layer.__call__` does around `call` for one input with no mask. Yields that input."""
    layer._get_call_context()
    try:
        x = layer.dtype_policy.convert_input(x, layer.autocast, layer.input_dtype)
        layer._assert_input_compatibility(x)
        with layer._open_name_scope():
            if common.get_autocast_scope() is None and layer.compute_dtype == layer.variable_dtype:
                yield x
            else:
                with common.AutocastScope(layer.compute_dtype if layer.autocast else None):
                    yield x
    finally:
        layer._maybe_reset_call_context()


def in_a_call() -> bool:
    """Whether this thread is inside some layer's `__call__`."""
    return global_state.get_global_attribute(_CALL) is not None


@contextlib.contextmanager
def outside_any_call() -> Iterator[None]:
    context = global_state.get_global_attribute(_CALL)
    global_state.set_global_attribute(_CALL, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(_CALL, context)


def came_from_config(layer: keras.Layer) -> bool:
    """Whether it was loaded or cloned, which gives every layer a dtype of its own."""
    arguments = getattr(layer._auto_config, "config", {})
    return "trainable" in arguments and arguments.get("dtype") is not None


def in_stateless_scope() -> bool:
    """Whether assignments are being collected instead of carried out."""
    return bool(stateless_scope.in_stateless_scope())


def values_of(items: Sequence[Any]) -> list[Any]:
    """Each variable's tensor as it is stored, whatever the autocast scope; the others as they are.

    Keras' own property takes a dozen calls for each.
    """
    if stateless_scope.in_stateless_scope():
        with common.AutocastScope(None):
            return [x.value if isinstance(x, keras.Variable) else x for x in items]
    cls = keras.Variable
    return [x._value if type(x) is cls or isinstance(x, cls) else x for x in items]


def default_device() -> Any:
    """Where Keras puts a tensor, on the PyTorch backend."""
    return _CORE.get_device()


def called_for_training() -> bool:
    """The `training` that the layer being called would get, if its `call` took one."""
    return bool(getattr(global_state.get_global_attribute(_CALL), "training", False))


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth, each once."""
    return list(model._flatten_layers())


def norm_rank(layer: keras.layers.BatchNormalization, x: Any) -> int:
    """The rank of the input that a norm was built for, or else that of x."""
    return len(layer._reduction_axes) + 1 if layer.built else len(x.shape)


def unknown_option(layer: keras.Layer, cls: type) -> str:
    """An argument of a stock class that came after the releases that we know, if it is in use."""
    for name, parameter in inspect.signature(cls.__init__).parameters.items():  # type: ignore[misc]
        known = name in _KNOWN_OPTIONS or name.endswith(
            ("initializer", "regularizer", "constraint")
        )
        if not known and getattr(layer, name, parameter.default) != parameter.default:
            return name
    return ""


def stored_kernel(layer: keras.Layer) -> keras.Variable:
    """A convolution's variable. Its `kernel` may be computed from several."""
    return vars(layer).get("_kernel", vars(layer).get("kernel"))


def first_weight(layer: keras.Layer) -> list[keras.Variable]:
    """In a list that is empty if it has none of its own."""
    return [*layer._trainable_variables[:1], *layer._non_trainable_variables[:1]][:1]


def built_shape(layer: keras.Layer) -> Any:
    """The shape of the first argument that a layer was built for, or None."""
    return next(iter((layer._build_shapes_dict or {}).values()), None)


def renorm_affine(
    layer: keras.layers.BatchNormalization, mean: Any, variance: Any, gamma: Any, beta: Any
) -> tuple[Any, Any]:
    """Gamma and beta with batch renormalization's corrections folded in."""
    r, d, _, _ = layer._renorm_correction_and_moments(mean, variance)
    gamma, beta = layer._compose_transforms(r, d, gamma, beta, mean.dtype)
    return gamma, beta


def renorm_update(layer: keras.layers.BatchNormalization, mean: Any, variance: Any) -> None:
    layer._update_renorm_statistics(mean, variance)


def in_symbolic_scope() -> bool:
    """Whether a layer is being called only to learn its output's shape."""
    return bool(symbolic_scope.in_symbolic_scope())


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


def trial_call(model: keras.Model, like: Any = None) -> bool:
    """Calls a model for training on symbolic inputs, like some arrays or those it was built for.

    Returns whether that worked. It changes no state.
    """
    shapes = built_shape(model)
    if shapes is None and like is None:
        return False
    try:
        if like is None:
            inputs = keras.tree.map_shape_structure(keras.KerasTensor, shapes)
        else:
            inputs = keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), like)
        options = {"training": True} if model._call_has_training_arg else {}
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
    return keras.ops.ones([*batch, *(size or 64 for size in tensor.shape[1:])], tensor.dtype)
