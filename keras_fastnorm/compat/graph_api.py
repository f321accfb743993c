"""Private names of Keras' Functional graphs and ops, checked on 3.12 to 3.16."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras.src.activations import activations
from keras.src.models import functional
from keras.src.ops import nn, numpy

from keras_fastnorm.compat import hub_api, keras_api

# Runs a graph: (inputs, operation_fn, call_fn).
RUN = "_run_through_graph"

_OP_MODULES = (
    "keras.src.ops.nn",
    "keras.src.ops.numpy",
    "keras.src.ops.core",
    "keras.src.ops.math",
)
_ACTIVATIONS = "keras.src.activations.activations"
# The attributes of a Keras op that our passes read.
_SETTINGS = (
    *("axis", "axes", "axis1", "axis2", "keepdims", "subscripts", "repeats", "is_causal"),
    *("flash_attention", "attn_logits_soft_cap"),
)


def operation(name: str) -> type:
    """The class of what `a + b`, `keras.activations.relu(a)` and the like put in a graph."""
    module = activations if name == "ReLU" else nn if hasattr(nn, name) else numpy
    found: type = getattr(module, name)
    return found


def is_function_or_operation(callee: Any) -> bool:
    """Whether it is one of Keras' own ops or activations."""
    if isinstance(callee, keras.Operation):
        return type(callee).__module__ in (*_OP_MODULES, _ACTIVATIONS)
    return getattr(callee, "__globals__", {}).get("__name__") in (*_OP_MODULES, _ACTIVATIONS)


def is_elementwise(activation: Any) -> bool:
    """Whether it is known to do nothing but give a tensor of its input's shape and dtype."""
    function = activation.func if isinstance(activation, functools.partial) else activation
    is_own = getattr(function, "__globals__", {}).get("__name__") == _ACTIVATIONS
    return (
        (is_own and function is not keras.activations.glu)
        or function is keras.ops.gelu
        or hub_api.is_gelu(function)
    )


class SymbolicCall(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    options: dict[str, Any]  # its settings and its keyword arguments
    tensors: list[Any]
    result: Any


def symbolic_call(function: Any, args: Any, kwargs: Any) -> SymbolicCall | None:
    """The one op that a call on `KerasTensor`s stands for."""
    try:
        if isinstance(function, keras.Operation):  # calling it would add a node to it
            op, result = function, function.compute_output_spec(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
            node = last_node(keras.tree.flatten(result)[0]._keras_history.operation)
            if any(x._keras_history.operation is not None for x in node.input_tensors):
                return None
            op, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
    except Exception:  # the real call will tell the user
        return None
    tensors = [x for x in keras.tree.flatten([args, kwargs]) if isinstance(x, keras.KerasTensor)]
    settings = {name: x for name, x in vars(op).items() if name in _SETTINGS}
    return SymbolicCall(op, tuple(args), settings | kwargs, tensors, result)


def inner_graph(model: keras.Layer) -> keras.Function | None:
    """The graph that a Functional or a built Sequential model has."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, functional.Functional) else None


def graph_of(model: keras.Layer) -> keras.Function | None:
    """As `inner_graph`, but None if the model's class has its own `call`."""
    stock = type(model).call in (keras.Sequential.call, functional.Functional.call)
    return inner_graph(model) if stock else None


def nodes_of(graph: keras.Function) -> list[Any]:
    """The calls in a graph, in the order that it runs them.

    Each has `operation`, `input_tensors`, `outputs` and `arguments`.
    """
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def only_argument(node: Any) -> int | list[int] | None:
    """If a call's only argument is a tensor or a flat list of them, the id or ids. Else None."""
    args, kwargs = node.arguments.args, node.arguments.kwargs
    given = args[0] if len(args) == 1 and not kwargs else None
    if type(given) is list and all(isinstance(x, keras.KerasTensor) for x in given):
        return list(map(id, given))
    return id(given) if isinstance(given, keras.KerasTensor) else None


def stand_in(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """A copy of a symbolic tensor, with a typical size for each unknown one."""
    sizes = [size or (64 if axis else 32) for axis, size in enumerate(tensor.shape)]
    return keras.KerasTensor(sizes, tensor.dtype, tensor.sparse, tensor.ragged)


def operands(node: Any) -> list[Any]:
    """The symbolic tensors and constants that a call was given, but for Keras' own options."""
    kwargs = node.arguments.kwargs
    named = [kwargs[k] for k in sorted(kwargs) if k != "training" and not k.endswith("mask")]
    return [x for x in keras.tree.flatten([node.arguments.args, named]) if x is not None]


class _Recipient:
    """Stands in for a layer, and gives back the keyword arguments that it would get."""

    def __init__(self) -> None:
        self._call_context_args = self

    def __contains__(self, name: str) -> bool:
        return True

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        return kwargs


def passed_by(operation_fn: Callable[[Any], Any]) -> dict[str, Any]:
    """The keyword arguments that a running graph gives each layer that takes them."""
    passed: dict[str, Any] = operation_fn(_Recipient())()
    return passed


def passed_down(training: Any) -> dict[str, Any]:
    """What `passed_by` would return for a graph that is called with `training`."""
    return {"training": training} if keras_api.PASSES_TRAINING and training is not None else {}


def with_passed(callee: Any, kwargs: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    taken = getattr(callee, "_call_context_args", ())
    return {**kwargs, **{name: value for name, value in passed.items() if name in taken}}


def was_called_first(layer: keras.Layer, context: Any) -> bool:
    """Whether no other layer's call is around this one's."""
    first = layer if context is None else context.entry_layer
    return first is layer or inner_graph(first) is layer


def needs_only_its_call(layer: Any, arguments: Any, tensor: Any, types: list[Any]) -> bool:
    """Whether `Layer.__call__` would cast nothing, raise nothing and make no mask.

    `arguments` have `tensor` in place of each tensor, whose shapes and dtypes are the `types`.
    """
    (args, kwargs), graph = arguments, graph_of(layer)
    positional, floats = keras.tree.flatten(args), [t for _, t in types if "float" in t]
    if any([x is not tensor and x is not None for x in positional]):
        return False
    if len(layer._call_context_args) > 1 or any([t != layer.input_dtype for t in floats]):
        return False
    if not getattr(layer.compute_mask, "_is_default", False) and layer.supports_masking:
        return False
    mask = kwargs.get("mask")
    if any([x is not None for x in (keras.tree.flatten(mask) if graph else [mask])]):
        return False
    if graph is not None:
        is_plain = len(args) == 1 and kwargs.keys() <= {"training", "mask"}
        return is_plain and _fit(graph, args[0], types)
    # With a list, a `call` that takes masks would get a list of Nones.
    masked = any([name.endswith("mask") for name in layer._call_signature.parameters])
    if masked and any([type(x) in (list, tuple, dict) for x in (*args, *kwargs.values())]):
        return False
    return not layer.input_spec or (args[:1] == (tensor,) and keras_api.accepts(layer, *types[0]))


def _fit(graph: keras.Function, given: Any, types: list[Any]) -> bool:
    expected = graph._inputs_struct
    is_flat = type(given) is list and isinstance(expected, list) and len(given) == len(expected)
    if type(given) is dict and isinstance(expected, dict):  # in the order of the graph's inputs
        is_flat = [id(expected.get(name)) for name in given] == list(map(id, graph.inputs))
    alone = not isinstance(given, list | tuple | dict) and not isinstance(expected, dict)
    if not (is_flat or alone) or len(types) != len(graph.inputs):
        return False
    for x, (shape, dtype) in zip(graph.inputs, types, strict=True):
        differ = [n != m for n, m in zip(x.shape, shape, strict=False) if None not in (n, m)]
        if x.dtype != dtype or x.sparse or x.ragged or len(x.shape) != len(shape) or any(differ):
            return False
    return True


def pack_outputs(graph: keras.Function, flat: list[Any], unpack: bool = False) -> Any:
    """`flat` in the graph's output structure. `unpack` unwraps a list of one, as a model does."""
    outputs = keras.tree.pack_sequence_as(graph._outputs_struct, flat)
    return functional.unpack_singleton(outputs) if unpack else outputs


def has_one_output(graph: keras.Function) -> bool:
    return isinstance(functional.unpack_singleton(graph._outputs_struct), keras.KerasTensor)


def input_structure(graph: keras.Function) -> Any:
    return graph._inputs_struct


def standardizer(graph: keras.Function) -> Any:
    """Gives a model's inputs as a flat list, in the graph's order, dtypes and ranks."""
    return graph._standardize_inputs


def copy_inputs(graph: keras.Function) -> Any:
    """New inputs like a graph's, in the same structure."""

    def copy(tensor: keras.KerasTensor) -> keras.KerasTensor:
        source = tensor._keras_history.operation
        if isinstance(source, keras.layers.InputLayer):
            return keras.layers.InputLayer.from_config(source.get_config()).output
        return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)

    return keras.tree.map_structure(copy, input_structure(graph))


def call_again(graph: keras.Function, inputs: Any, replace: Callable[[Any], Any]) -> Any:
    """Calls `replace(operation)` for each of a graph's calls, and returns the outputs."""
    return graph._run_through_graph(inputs, operation_fn=replace)


def only_moves_data(cls: type) -> bool:
    """Whether it is one of Keras' own layers that pool, reshape or concatenate."""
    families = ("keras.src.layers.pooling.", "keras.src.layers.reshaping.")
    return cls.__module__.startswith(families) or cls is keras.layers.Concatenate


def merges(cls: type) -> bool:
    """Whether it is one of Keras' own layers that take a list."""
    return cls.__module__.startswith("keras.src.layers.merging.")


def last_node(layer: keras.Layer) -> Any:
    """A layer's latest call in any graph, or None."""
    return layer._inbound_nodes[-1] if layer._inbound_nodes else None


def observer(layer: keras.Layer) -> str:
    """Why Keras needs the layer's real input or output, such as "is rematerialized"; or ""."""
    if layer.activity_regularizer is not None:
        return "has an activity regularizer"
    if layer._remat_mode:
        return "is rematerialized"
    if layer.quantization_mode is not None or vars(layer).get("_calibration_capture"):
        return "is quantized or being calibrated"
    return ""
