"""Private names of Keras' Functional graphs and ops, checked on 3.12 to 3.16."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.activations import activations
from keras.src.models import functional
from keras.src.ops import nn, numpy

# Runs a graph: (inputs, operation_fn, call_fn).
RUN = "_run_through_graph"

# What `a + b`, `keras.activations.relu(a)` and the like put in a graph.
AddOp = numpy.Add
GeneralReluOp = activations.ReLU
LeakyReluOp = nn.LeakyRelu
ACTIVATION_OPS = {
    nn.Relu: keras.activations.relu,
    nn.Relu6: keras.activations.relu6,
    nn.Silu: keras.activations.silu,
    nn.HardSilu: keras.activations.hard_silu,
}
FOLLOWER_OPS = (AddOp, GeneralReluOp, LeakyReluOp, *ACTIVATION_OPS)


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
    named = (v for k, v in node.arguments.kwargs.items() if k not in ("training", "mask"))
    return list(keras.tree.flatten([node.arguments.args, *named]))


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


def symbolic_inputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    return [tensor for node in layer._inbound_nodes for tensor in node.input_tensors]


def is_observed(layer: keras.Layer) -> bool:
    """Whether something other than the next layer takes a layer's output."""
    hooks = vars(layer).get("_forward_hooks") or vars(layer).get("_forward_pre_hooks")  # PyTorch's
    return bool(hooks or layer.activity_regularizer is not None or layer._remat_mode)


def is_dense(tensor: Any) -> bool:
    if isinstance(tensor, keras.KerasTensor):
        return not tensor.sparse and not tensor.ragged
    sparse = type(tensor).__name__ in ("SparseTensor", "RaggedTensor", "IndexedSlices", "BCOO")
    return not sparse and not getattr(tensor, "is_sparse", False)


def static_shape(tensor: Any) -> tuple[Any, ...] | None:
    """None for an unknown rank, and in place of an unknown size."""
    return None if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)
