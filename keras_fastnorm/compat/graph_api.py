"""Private names of Keras' Functional graphs and ops, checked on 3.12 to 3.16."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.activations import activations
from keras.src.backend.common import global_state
from keras.src.models import functional
from keras.src.ops import nn, numpy

# Runs a graph: (inputs, operation_fn, call_fn).
RUN = "_run_through_graph"

# What `a + b`, `keras.activations.relu(a)` and the like put in a graph.
AddOp = numpy.Add
GeneralReluOp = activations.ReLU
LeakyReluOp = nn.LeakyRelu
GeluOp = nn.Gelu
ACTIVATION_OPS = {
    nn.Relu: keras.activations.relu,
    nn.Relu6: keras.activations.relu6,
    nn.Silu: keras.activations.silu,
    nn.HardSilu: keras.activations.hard_silu,
}


def inner_graph(model: keras.Layer) -> keras.Function | None:
    """The graph that a Functional or a built Sequential model has."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, functional.Functional) else None


def graph_of(model: keras.Layer) -> keras.Function | None:
    """The same, unless the model's class has its own `call`."""
    stock = type(model).call in (keras.Sequential.call, functional.Functional.call)
    return inner_graph(model) if stock else None


def nodes_of(graph: keras.Function) -> list[Any]:
    """The calls in a graph, in the order that it runs them.

    Each has `operation`, `input_tensors`, `outputs` and `arguments`.
    """
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def operation_of(graph: keras.Function, node: Any) -> Any:
    return graph._get_operation_for_node(node)


def operands(node: Any) -> list[Any]:
    """The symbolic tensors and constants that a call was given, but for Keras' own options."""
    kwargs = node.arguments.kwargs
    named = [kwargs[k] for k in sorted(kwargs) if k != "training" and not k.endswith("mask")]
    return [x for x in keras.tree.flatten([node.arguments.args, named]) if x is not None]


def is_given_mask(node: Any) -> bool:
    masks = [value for name, value in node.arguments.kwargs.items() if name.endswith("mask")]
    return any(mask is not None for mask in keras.tree.flatten(masks))


def is_given_training(node: Any) -> bool:
    """If so, Keras passes that value on to the calls that follow this one."""
    return "training" in node.arguments.kwargs


class _Recipient:
    """Stands in for a layer, and gives back the keyword arguments that it would get."""

    _call_context_args = frozenset({"training"})

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        return kwargs


def training_for(node: Any, operation_fn: Callable[[Any], Any]) -> Any:
    """The `training` of a call in a running graph, with the effect that it has on later calls."""
    own = {"training": node.arguments.kwargs["training"]} if is_given_training(node) else {}
    given = operation_fn(_Recipient())(**own)  # in 3.12, the model's own value wins here
    context = global_state.get_global_attribute("current_call_ctx")
    if context is not None and given:
        context.set_value("training", given["training"])
    return given.get("training", getattr(context, "training", None))


def pack_outputs(graph: keras.Function, flat: list[Any]) -> Any:
    return keras.tree.pack_sequence_as(graph._outputs_struct, flat)


def input_structure(graph: keras.Function) -> Any:
    return graph._inputs_struct


def copy_inputs(graph: keras.Function) -> Any:
    """New inputs like a graph's, in the same structure."""

    def copy(tensor: keras.KerasTensor) -> keras.KerasTensor:
        source = tensor._keras_history.operation
        if isinstance(source, keras.layers.InputLayer):
            return keras.layers.InputLayer.from_config(source.get_config()).output
        return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)

    return keras.tree.map_structure(copy, input_structure(graph))


def replay(graph: keras.Function, inputs: Any, replace: Callable[[Any], Any]) -> Any:
    """Calls `replace(operation)` for each of a graph's calls, and returns the outputs."""
    return graph._run_through_graph(inputs, operation_fn=replace)


def only_moves_data(operation: Any) -> bool:
    """Whether it is one of Keras' own layers that pool, reshape or merge."""
    families = (f"keras.src.layers.{name}." for name in ("pooling", "reshaping", "merging"))
    return bool(type(operation).__module__.startswith(tuple(families)))


def last_node(layer: keras.Layer) -> Any:
    """A layer's latest call in any graph, or None."""
    return layer._inbound_nodes[-1] if layer._inbound_nodes else None


def observer(layer: keras.Layer) -> str:
    """What Keras does around a layer's `call` that needs its real input or output."""
    if layer.activity_regularizer is not None:
        return "has an activity regularizer"
    if layer._remat_mode:
        return "is rematerialized"
    if layer.quantization_mode is not None or vars(layer).get("_calibration_capture"):
        return "is quantized or being calibrated"
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        return "may have a layout for its output"
    return ""
