"""Mixed precision for a model that is already built: which layers may switch, and switching them.

Half precision would spoil raw inputs (bfloat16 turns the id 1001 into 1000, and float16 turns 1e5
into infinity) and losses. So it starts at the first convolution, dense or embedding layer, and
ends before the output. Only stock layers are switched, since we can't know what others need.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fastnorm.changes import ledger
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.layers import FusedBatchNormalization


def _classes(names: str, ranks: Sequence[str] = ("",)) -> set[type]:
    return {getattr(keras.layers, name.format(rank)) for name in names.split() for rank in ranks}


_ENTRIES = (
    _classes("Dense EinsumDense Embedding")
    | _classes("Conv{}D Conv{}DTranspose", "123")
    | _classes("DepthwiseConv{}D SeparableConv{}D", "12")
)
_FOLLOWERS = (
    {FusedBatchNormalization}
    | _classes("BatchNormalization LayerNormalization GroupNormalization")
    | _classes("Activation ReLU LeakyReLU PReLU ELU Dropout Identity Flatten Reshape Permute")
    | _classes("Add Subtract Multiply Average Maximum Minimum Concatenate")
    | _classes("MaxPooling{}D AveragePooling{}D GlobalMaxPooling{}D GlobalAveragePooling{}D", "123")
    | _classes("ZeroPadding{}D Cropping{}D UpSampling{}D SpatialDropout{}D", "123")
)
_WIDE_ACTIVATIONS = (
    keras.activations.softmax,
    keras.activations.log_softmax,
    keras.activations.exponential,
)
_SWITCHABLE = ("float32", "mixed_float16", "mixed_bfloat16")
_SWITCHED = "precision"


def in_use(model: keras.Model) -> set[str]:
    return {layer.dtype_policy.name for layer in _computing_layers(model)}


def was_switched(layer: keras.Layer) -> bool:
    return ledger.is_changed(layer, _SWITCHED)


def _computing_layers(model: keras.Model) -> list[keras.Layer]:
    return [x for x in keras_api.all_layers(model) if not isinstance(x, keras.layers.InputLayer)]


def switch(model: keras.Model, policy: str) -> bool:
    """Moves a model to `policy`, as far as is safe. Returns whether anything changed.

    Raises:
        ValueError: If the policy needs other variables than the model has.
        UnsafeSwitch: If the model's own code doesn't work in it. Nothing has changed then.
    """
    if policy not in _SWITCHABLE:
        if any(w.dtype != policy for w in model.trainable_weights):
            raise ValueError(
                f"A built model can't move to {policy}, which would change its variables' dtype. "
                f"Use a mixed policy, or call keras_fastnorm.setup({policy!r}) before building it."
            )
        return False
    layers = _computing_layers(model) if policy == "float32" else _safe_layers(model)
    before = {
        x: x.dtype_policy for x in layers if x.dtype_policy.name in set(_SWITCHABLE) - {policy}
    }
    own_code = [x for x in keras_api.all_layers(model) if _is_subclassed_model(x)]
    for layer in before:
        layer.dtype_policy = policy
    if before and own_code and policy != "float32" and not keras_api.trial_call(model):
        for layer, old in before.items():
            layer.dtype_policy = old
        raise UnsafeSwitch(
            f"The precision is left alone: {type(own_code[0]).__name__}.call failed a trial in "
            f"{policy}. Call keras_fastnorm.setup() before building the model instead."
        )
    for layer, old in before.items():
        _note_switch(layer, old)
    return bool(before)


def _note_switch(layer: keras.Layer, old: Any) -> None:
    """A policy that the user sets after ours is theirs, and stays."""
    memory, new = ledger.memory(layer), layer.dtype_policy
    original, ours = memory.get(_SWITCHED, (old, old))
    original = original if old is ours else old
    memory[_SWITCHED] = original, new

    def undo() -> None:
        if layer.dtype_policy is new:
            layer.dtype_policy = original

    ledger.note_change(layer, _SWITCHED, undo)


class UnsafeSwitch(Exception):
    pass


def _is_subclassed_model(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and graph_api.graph_of(layer) is None


def _safe_layers(model: keras.Model) -> list[keras.Layer]:
    verdicts: dict[keras.Layer, bool] = {}
    _visit(model, False, True, verdicts)
    safe = [layer for layer, verdict in verdicts.items() if verdict]
    # `compile` adds loss scaling by the model's own policy. A graph model ignores it otherwise,
    # but a subclassed one would cast its inputs to it.
    return [*safe, model] if safe and not _is_subclassed_model(model) else safe


def _visit(layer: Any, entered: bool, last: bool, verdicts: dict[keras.Layer, bool]) -> bool:
    """Judges one call, and returns whether its output comes after an entry layer.

    Args:
        layer: What is called.
        entered: Whether all its inputs come after an entry layer.
        last: Whether it gives one of the model's outputs.
        verdicts: Gains the layer. A shared one must be safe in all its calls.
    """
    if isinstance(layer, keras.Model):
        graph = graph_api.graph_of(layer)
        if graph is not None:
            return _visit_graph(graph, entered, last, verdicts)
        order = _call_order(layer)
        for index, child in enumerate(order):
            entered = _visit(child, entered, last and index == len(order) - 1, verdicts)
        return entered
    entry = type(layer) in _ENTRIES
    if entry or type(layer) in _FOLLOWERS:
        safe = (entry or entered) and not last and _has_safe_activation(layer)
        verdicts[layer] = verdicts.get(layer, True) and safe
    inner = keras_api.all_layers(layer) if isinstance(layer, keras.Layer) else []
    return entered or any(type(x) in _ENTRIES for x in inner)


def _visit_graph(graph: Any, entered: bool, last: bool, verdicts: dict[keras.Layer, bool]) -> bool:
    nodes = graph_api.nodes_of(graph)
    final = {id(tensor) for tensor in graph.outputs} if last else set()
    for node in reversed(nodes):
        # An op has no policy, so its output is as narrow as its inputs.
        if not isinstance(node.operation, keras.Layer) and final & set(map(id, node.outputs)):
            final.update(map(id, node.input_tensors))
    after = {id(tensor) for tensor in graph.inputs} if entered else set()
    for node in nodes:
        floats = [t for t in node.input_tensors if keras.backend.is_float_dtype(t.dtype)]
        inputs_entered = bool(floats) and all(id(tensor) in after for tensor in floats)
        is_final = any(id(tensor) in final for tensor in node.outputs)
        if _visit(node.operation, inputs_entered, is_final, verdicts):
            after.update(map(id, node.outputs))
    return all(id(tensor) in after for tensor in graph.outputs)


def _has_safe_activation(layer: keras.Layer) -> bool:
    activation = getattr(layer, "activation", keras.activations.linear)
    stock = getattr(activation, "__module__", "").startswith("keras.")
    return stock and activation not in _WIDE_ACTIVATIONS


def _call_order(model: keras.Model) -> list[keras.Layer]:
    """A subclassed model's layers in the order of a trial call; none if that fails."""
    order: list[keras.Layer] = []
    with contextlib.ExitStack() as stack:
        for child in keras_api.children(model):
            stack.enter_context(ledger.replaced(child, "call", _recording(child, order)))
        return order if keras_api.trial_call(model) else []


def _recording(layer: keras.Layer, order: list[keras.Layer]) -> Callable[..., Any]:
    call = layer.call

    def record(*args: Any, **kwargs: Any) -> Any:
        order.append(layer)
        return call(*args, **kwargs)

    return record
