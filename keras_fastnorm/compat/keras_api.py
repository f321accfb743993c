"""Private names of Keras, checked on 3.12 to 3.16."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend import common
from keras.src.backend.common import (
    backend_utils,
    global_state,
    masking,
    stateless_scope,
    symbolic_scope,
)
from keras.src.layers.layer import CallContext
from packaging.version import Version

F = TypeVar("F", bound=Callable[..., Any])

HAS_RENORM = "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters

# Runs in each call of a layer, before `call`.
BUILD_IF_NEEDED = "_maybe_build"

# Gives the context that a layer's call runs in.
NAME_SCOPE = "_open_name_scope"


# Before 3.16 a graph passes `training` to each layer, and a `call`'s default reaches later calls.
PASSES_TRAINING = Version(keras.__version__).release < (3, 16)
# On PyTorch, older releases differ from the other backends where "same" pads unevenly.
_IS_TORCH = keras.backend.backend() == "torch"
AVERAGES_PADDING = _IS_TORCH and Version(keras.__version__).release < (3, 16)
SHIFTS_TRANSPOSED = _IS_TORCH and not hasattr(
    backend_utils, "compute_conv_transpose_output_crops_for_torch"
)
_Autocast = common.AutocastScope
_CALL = "current_call_ctx"
_READS = keras.backend.backend() == "tensorflow"
_CORE: Any = inspect.getmodule(backend.device_scope)  # its path differs between releases

# Methods that the `call` of a layer with a kernel relies on. An override rules the kernel out.
HELPERS = (
    *("_moments", "convolution_op", "_compute_causal_padding"),
    *("_reshape_into_groups", "_apply_normalization", "_merge_function"),
)

# The constructor arguments of those layers, except initializers, regularizers and constraints.
_KNOWN_OPTIONS = {
    *("axis", "momentum", "epsilon", "center", "scale", "synchronized", "activation", "use_bias"),
    *("renorm", "renorm_clipping", "renorm_momentum", "filters", "kernel_size", "strides"),
    *("padding", "data_format", "dilation_rate", "groups", "depth_multiplier", "output_padding"),
    *("units", "pool_size", "keepdims", "name", "lora_rank", "lora_alpha", "quantization_config"),
    *("equation", "output_shape", "bias_axes", "gptq_unpacked_column_size"),
    *("recurrent_activation", "unit_forget_bias", "dropout", "recurrent_dropout", "seed", "unroll"),
    *("return_sequences", "return_state", "go_backwards", "stateful", "reset_after", "use_cudnn"),
}

get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask


def no_autograph(function: F) -> F:
    """Keeps AutoGraph from rewriting `function`, as it does for Keras' own, with no import."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def is_stock(function: object) -> bool:
    """Whether Keras or we wrote it, by `__globals__`, which `functools.wraps` doesn't copy."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    if module.startswith("torch."):  # Keras' optimizers are decorated with its `no_grad`
        return is_stock(getattr(function, "__wrapped__", None))
    return module.startswith(("keras.", "keras_fastnorm."))


def is_inherited(model: keras.Model, name: str) -> bool:
    """Whether its class has `keras.Model`'s own method of that name, or none."""
    return getattr(type(model), name, None) is getattr(keras.Model, name, None)


def call_context() -> Any:
    """What holds `training` for the layers being called on this thread, or None."""
    return global_state.get_global_attribute(_CALL)


@contextlib.contextmanager
def new_call_context(layer: keras.Layer, training: bool) -> Iterator[None]:
    """Opens a call context as `layer(...)` would, but without clearing the layer's losses."""
    before, context = call_context(), CallContext(layer)
    context.training = training
    global_state.set_global_attribute(_CALL, context)
    try:
        yield
    finally:
        global_state.set_global_attribute(_CALL, before)


def takes_training(layer: keras.Layer) -> bool:
    return bool(layer._call_has_training_arg)


def training_for(layer: keras.Layer, kwargs: dict[str, Any], context: Any) -> Any:
    """Resolves `training` as `Layer.__call__` does, and stores it in `context` as that does."""
    if "training" in kwargs:
        training = kwargs["training"]
    elif (training := getattr(context, "training", None)) is not None or not PASSES_TRAINING:
        return training
    elif layer._call_has_training_arg:
        training = layer._call_signature.parameters["training"].default
        training = None if training is inspect.Parameter.empty else training
    if context is not None:
        context.training = training
    return training


def with_training(layer: keras.Layer, kwargs: dict[str, Any], training: Any) -> dict[str, Any]:
    """`kwargs` as the layer's `call` gets them: with `training` only if it takes that."""
    if not layer._call_has_training_arg:
        return {name: value for name, value in kwargs.items() if name != "training"}
    return kwargs if training is None else {**kwargs, "training": training}


@contextlib.contextmanager
def inside_call(layer: keras.Layer) -> Iterator[Any]:
    """The scopes that `Layer.__call__` opens around `call`. Yields the call context."""
    context = layer._get_call_context()
    try:
        with layer._open_name_scope(), autocast_scope(layer):
            yield context
    finally:
        layer._maybe_reset_call_context()


def name_scope(callee: Any) -> Any:
    is_open = not isinstance(callee, keras.Layer) or _innermost_layer() is callee
    return contextlib.nullcontext() if is_open else callee._open_name_scope()


def _innermost_layer() -> Any:
    scopes = global_state.get_global_attribute("name_scope_stack")
    return scopes[-1].caller if scopes else None


def autocast_scope(layer: keras.Layer) -> Any:
    """The scope in which a layer's variables read as its compute dtype."""
    dtype = layer.compute_dtype
    if common.get_autocast_scope() is None:
        return contextlib.nullcontext() if dtype == layer.variable_dtype else _Autocast(dtype)
    return _Autocast(dtype if layer.autocast and "float" in dtype else None)


def autocast_tensor(variable: keras.Variable) -> Any:
    """What an op would read of a variable now."""
    return tensors_of([variable.value])[0]


def accepts(layer: keras.Layer, shape: Any, dtype: str) -> bool:
    """Whether an input meets the layer's `input_spec`."""
    if not layer.input_spec:
        return True
    try:
        layer._assert_input_compatibility(keras.KerasTensor(shape, dtype))
    except (ValueError, TypeError):
        return False
    return True


def only_passes_masks(layer: keras.Layer) -> bool:
    """Whether it gives its output its input's mask, and does nothing else with that."""
    is_default = getattr(layer.compute_mask, "_is_default", False)
    return layer.supports_masking and is_default and "mask" not in layer._call_signature.parameters


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def has_weights(layer: keras.Layer, at_any_depth: bool = False) -> bool:
    own = bool(layer._trainable_variables or layer._non_trainable_variables)
    return own or (at_any_depth and any([has_weights(x, True) for x in layer._layers]))


def derives_from_a_base(cls: type, others: Sequence[type]) -> bool:
    """Whether its nearest Keras base class is a generic one, such as `Layer`, or in `others`."""
    nearest = next(base for base in cls.__mro__ if base.__module__.startswith("keras."))
    return nearest in others or nearest.__name__ in ("Layer", "Model", "Functional", "Sequential")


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


def stored_dtype(weight: Any) -> str:
    """The dtype that a weight is stored in, whatever the autocast scope."""
    is_variable = isinstance(weight, keras.Variable)
    return str(keras.backend.standardize_dtype(weight._dtype if is_variable else weight.dtype))


def tensors_of(items: Sequence[Any]) -> list[Any]:
    """As `values_of`, but a `tf.Variable` is read into a tensor, which Keras would not do."""
    values = values_of(items)
    return [x.value() if hasattr(x, "read_value") else x for x in values] if _READS else values


def default_device() -> Any:
    """Where Keras puts a tensor, on the PyTorch backend."""
    return _CORE.get_device()


def called_for_training() -> bool:
    """The `training` that the layer being called would get, if its `call` took one."""
    return bool(getattr(global_state.get_global_attribute(_CALL), "training", False))


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth, each once."""
    return list(model._flatten_layers())


def norm_rank(layer: keras.layers.BatchNormalization) -> int:
    """The rank of the input that a norm was built for."""
    return len(layer._reduction_axes) + 1


def as_norm_input(layer: keras.layers.BatchNormalization, x: Any, mask: Any) -> Any:
    """`x` as a tensor of known rank. Raises if the mask's rank doesn't match it."""
    x = keras.ops.convert_to_tensor(x)
    if getattr(x.shape, "rank", 0) is None:
        x.set_shape([None] * norm_rank(layer))
    if mask is not None and len(mask.shape) != len(x.shape) - 1:
        raise ValueError(
            "Expected the mask to have one dimension less than the inputs. "
            f"Received: mask.shape={mask.shape}, inputs.shape={x.shape}"
        )
    return x


def unknown_option(layer: keras.Layer, cls: type) -> str:
    """An argument of a stock class that came after the releases that we know, if it is in use."""
    for name, parameter in inspect.signature(cls.__init__).parameters.items():  # type: ignore[misc]
        known = name in _KNOWN_OPTIONS or name.endswith(
            ("initializer", "regularizer", "constraint")
        )
        if not known and getattr(layer, name, parameter.default) != parameter.default:
            return name
    return ""


def lora_of(layer: keras.Layer) -> tuple[keras.Variable, keras.Variable, float] | None:
    """A and B, and the factor of their product, which a layer adds to its stored kernel."""
    if not getattr(layer, "lora_enabled", False):
        return None
    return layer.lora_kernel_a, layer.lora_kernel_b, layer.lora_alpha / layer.lora_rank


def stored_kernel(layer: keras.Layer) -> keras.Variable:
    """The variable behind a layer's `kernel`, which with LoRA is computed from several."""
    return vars(layer).get("_kernel", vars(layer).get("kernel"))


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
    """Sets `trainable` on this layer alone. The public setter would change its sublayers too."""
    layer._trainable = value


def trainable_as_now(model: keras.Layer) -> Callable[[], Any]:
    """Returns a context manager that temporarily restores the present `trainable` flags."""
    owners = [*all_layers(model), *model.weights]
    flags = [each._trainable for each in owners]

    @contextlib.contextmanager
    def as_then() -> Iterator[None]:
        changed = [x for x, flag in zip(owners, flags, strict=True) if x._trainable != flag]
        for each in changed:
            each._trainable = not each._trainable
        try:
            yield
        finally:
            for each in changed:
                each._trainable = not each._trainable

    return as_then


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
