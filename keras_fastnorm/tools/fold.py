"""`fold`: a model for inference, whose norms are part of the layers before them."""

import collections
import warnings
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.ops import activate, conv
from keras_fastnorm.tools.to_stock import Copier, check_has_a_graph, rebuild, to_stock

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_HOSTS = (
    *(layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(*_TRANSPOSED, *conv.DEPTHWISE, *conv.SEPARABLE),
)


def fold(model: keras.Model) -> keras.Model:
    """Gives a new, uncompiled model of stock layers that predicts the same with fewer of them.

    Each batch norm is merged into the convolution or dense layer before it, so any runtime gains.
    One that can't be merged exactly stays, and a warning names it and says why.

    Args:
        model: A built Functional or Sequential model, which may hold others. It is not changed.

    Example:
        >>> fold(model).export("model.onnx", format="onnx")
    """
    check_has_a_graph(model, "Fold the Functional models inside it, or use `convert` instead.")
    if any(isinstance(x, FusedBatchNormalization) for x in keras_api.all_layers(model)):
        model = to_stock(model)
    norms, reasons = _pairs(model)
    folder = _Folder(model, norms)
    result = folder.run()
    for host, norm in norms.items():
        folder.copy(host).set_weights(_folded_weights(host, norm))
    if reasons:
        listed = "; ".join(f"{norm.name} ({why})" for norm, why in reasons.items())
        warnings.warn(f"keras_fastnorm: these norms were not folded: {listed}.", stacklevel=2)
    return result


def _graphs(model: keras.Layer) -> list[keras.Function]:
    """The graphs of the model and its nested models, except those inside a user's own layer."""
    graph = graph_api.graph_of(model)
    if graph is None:
        return []
    inner = (node.operation for node in graph_api.nodes_of(graph))
    found = [graph, *(g for op in inner if isinstance(op, keras.Layer) for g in _graphs(op))]
    return list({id(graph): graph for graph in found}.values())


def _pairs(model: keras.Model) -> tuple[dict[Any, Any], dict[Any, str]]:
    """Maps each layer to the norm that folds into it, and each other norm to why it doesn't."""
    graphs = _graphs(model)
    nodes = [node for graph in graphs for node in graph_api.nodes_of(graph)]
    calls = collections.Counter(id(node.operation) for node in nodes)
    for layer in (node.operation for node in nodes if isinstance(node.operation, keras.Layer)):
        if graph_api.graph_of(layer) is None:  # its own code may use the layers that it holds
            calls.update(map(id, keras_api.all_layers(layer)[1:]))
    every_norm = (
        x for x in keras_api.layers_in_order(model) if isinstance(x, layers.BatchNormalization)
    )
    norms, reasons = {}, dict.fromkeys(every_norm, "a layer's own code calls it")
    for graph in graphs:
        own = graph_api.nodes_of(graph)
        makers = {id(y): node.operation for node in own for y in node.outputs}
        uses = collections.Counter(
            map(id, [*graph.outputs, *(x for n in own for x in n.input_tensors)])
        )
        for node in (node for node in own if isinstance(node.operation, layers.BatchNormalization)):
            x, norm = graph_api.operands(node)[0], node.operation
            host = makers.get(id(x))
            reasons[norm] = _unsupported(node, host, len(x.shape), calls, uses[id(x)])
            if not reasons[norm]:
                norms[host] = norm
    return norms, {norm: why for norm, why in reasons.items() if why}


def _unsupported(node: Any, host: Any, rank: int, calls: dict[int, int], uses: int) -> str:
    norm = node.operation
    if type(norm) is not layers.BatchNormalization:
        return "it is of a subclass"
    if node.arguments.kwargs.get("training") and norm.trainable:
        return "it is called with training=True"
    if type(host) not in _HOSTS:
        return (
            "it follows an activation"
            if type(host) in activate.READERS
            else "no convolution or dense layer comes before it"
        )
    if calls[id(norm)] > 1 or calls[id(host)] > 1:
        return f"{host.name if calls[id(host)] > 1 else 'it'} is shared"
    if uses > 1:
        return f"the output of {host.name} is used twice"
    if host.activation not in (None, keras.activations.linear):
        return f"{host.name} has an activation"
    first = getattr(host, "data_format", "") == "channels_first"
    if norm.axis % rank != (1 if first else rank - 1):
        return f"its axis is not the channels of {host.name}"
    same_dtype = host.compute_dtype == norm.compute_dtype
    if host.quantization_mode is not None or not same_dtype:
        return f"{host.name} is quantized, or has another dtype"
    return ""


class _Folder(Copier):
    def __init__(self, model: keras.Model, norms: dict[Any, Any]) -> None:
        super().__init__(model)
        self._norms = norms
        self._gone = set(map(id, norms.values()))

    def make(self, operation: Any) -> Any:
        if id(operation) in self._gone:
            return _Nothing()
        if not isinstance(operation, keras.Layer) or operation not in self._norms:
            return super().make(operation)
        # The folded kernel includes LoRA's update.
        no_lora = {name: None for name in ("lora_rank", "lora_alpha") if hasattr(operation, name)}
        return rebuild(type(operation), operation, use_bias=True, **no_lora)


class _Nothing:
    sequence = ()

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return inputs


def _exact(value: Any, default: float = 0.0) -> Any:
    return default if value is None else np.asarray(keras.ops.convert_to_numpy(value), "float64")


def _folded_weights(host: Any, norm: Any) -> list[np.ndarray]:
    gamma = _exact(norm.gamma if norm.scale else None, 1.0)
    scale = gamma / np.sqrt(_exact(norm.moving_variance) + _exact(norm.epsilon))
    bias = _exact(host.bias if host.use_bias else None) - _exact(norm.moving_mean)
    bias = bias * scale + _exact(norm.beta if norm.center else None)
    if type(host) in conv.SEPARABLE:
        return [_exact(host.depthwise_kernel), _exact(host.pointwise_kernel) * scale, bias]
    kernel = _exact(host.kernel)
    if isinstance(host, conv.DEPTHWISE):
        scale = scale.reshape(kernel.shape[-2:])
    return [kernel * (scale[:, None] if isinstance(host, _TRANSPOSED) else scale), bias]
