"""Refuses a weights file that would give layers each other's weights.

Keras pairs a model's layers with a file's by class and position, and position follows depth in the
graph. Merging an add or an activation into a norm changes depths, so layers in parallel branches
can change places. A file has no graph, only each layer's name and shapes. So we work out the
orders that the network has in its other form, and refuse a file that may be in one of them.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fastnorm.compat import graph_api, saving_api
from keras_fastnorm.patching import undo_log

Order = Sequence[keras.Layer]

# The key of an extra variable, which makes a stock norm's load fail even without this package.
# It is part of the stored format.
_MARK = "fused_layer_order"

# The keys of the layers that a fused norm can stand in for.
_MERGEABLE = re.compile(r"(add|activation|re_lu|leaky_re_lu|p_re_lu|elu|softmax|lambda)(_\d+)?")


def mark(store: Any) -> None:
    """Marks the file if the stock network could load it into the wrong layers with no error."""
    model = saving_api.new_save()
    if model is None:
        return
    own = saving_api.keys_of(model.layers)
    for order in _stock_orders(model):
        moved = _moved(own, saving_api.keys_of(order)).values()
        if moved and all(_shapes(ours) == _shapes(theirs) for ours, theirs in moved):
            store[_MARK] = np.ones((), "int8")
            return


def without_mark(store: Any) -> Any:
    keys = list(store.keys())
    return {key: store[key] for key in keys if key != _MARK} if _MARK in keys else store


def guard(model: keras.Model, fused_order: Order) -> None:
    """Makes a stock copy of a fused network check the files that it loads."""

    def check_copy() -> None:
        check([fused_order])

    def load(store: Any) -> None:
        check_copy()
        type(model).load_own_variables(model, store)

    undo_log.patch(model, "load_own_variables", load, lasting=True)
    for layer in model.layers:
        if type(layer) is keras.layers.BatchNormalization:
            vars(layer)[saving_api.AFTER_LEGACY_LOAD] = check_copy


def check(other_orders: Iterable[Order] | None = None) -> None:
    """Ends the load that is running with a ValueError, if the file may be in another order."""
    load = saving_api.new_load()
    if load is None:
        return
    doubted = _doubted_layers(load, other_orders or _stock_orders(load.model))
    if doubted:
        load.stop()
        raise ValueError(
            f"This file may list the layers of {load.model.name} in another order, so that "
            f"{', '.join(doubted[:4])} could get other layers' weights. Keras pairs layers by "
            "position, which changes when an add or an activation is merged into a "
            "FusedBatchNormalization. Load the file into the network that wrote it. Then call "
            "`keras_fastnorm.convert` on a stock network or `keras_fastnorm.to_stock` on a fused "
            "one, or copy each layer's weights with `set_weights`. The load was stopped, but the "
            "layers before the first fused norm may have changed."
        )


def _doubted_layers(load: saving_api.Load, other_orders: Iterable[Order]) -> list[str]:
    own, entries = saving_api.keys_of(load.model.layers, load.is_legacy), load.entries
    pairs = [(x, entries[key]) for key, x in own.items() if x.weights and key in entries]
    named = {x.name for x, _ in pairs if _is_named(x)} & {entry.name for _, entry in pairs}
    ours = [x.name for x, _ in pairs if x.name in named]
    theirs = [entry.name for _, entry in pairs if entry.name in named]
    if ours != theirs:
        return [a for a, b in zip(ours, theirs, strict=False) if a != b]

    more_merged = _count_mergeable(own) - _count_mergeable(entries)  # in the file than in the model
    if not more_merged:
        return []  # this form of the network wrote it
    is_marked = any(f"vars/{_MARK}" in entry.shapes for entry in entries.values())
    if is_marked and more_merged > 0 and len(named) < len(pairs):
        return [x.name for x, _ in pairs if x.name not in named]

    for order in other_orders:
        moved = _moved(own, saving_api.keys_of(order, load.is_legacy))
        sides = [(entries[key], *pair) for key, pair in moved.items() if key in entries]
        for_theirs = any(_belongs_to(entry, other, x) for entry, x, other in sides)
        if for_theirs or not any(_belongs_to(*side) for side in sides):
            doubted = [x.name for _, x, _ in sides] or _with_doubted_state(load, order)
            if doubted:
                return doubted
    return []


def _count_mergeable(keys: Iterable[str]) -> int:
    return sum(bool(_MERGEABLE.fullmatch(key)) for key in keys)


def _with_doubted_state(load: saving_api.Load, order: Order) -> list[str]:
    """Names optimizer state that may be swapped. It goes by position alone, across classes."""
    ours, theirs = ([x for x in o if x.trainable_weights] for o in (load.model.layers, order))
    shapes = [[w.shape for x in o for w in x.trainable_weights] for o in (ours, theirs)]
    if any(saved != own or shapes[0] == shapes[1] for saved, own in load.optimizers):
        pairs = zip(ours, theirs, strict=False)
        return [f"the optimizer's state for {a.name}" for a, b in pairs if a is not b]
    return []


def _moved(own: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The two layers at each key where the orders differ."""
    return {
        key: (x, other[key]) for key, x in own.items() if x.weights and other.get(key, x) is not x
    }


def _belongs_to(entry: saving_api.Entry, layer: keras.Layer, rival: keras.Layer) -> bool:
    """Whether its name or its shapes show that an entry is this layer's, and not the rival's."""
    by_name = entry.name == layer.name and _is_named(layer)
    return by_name or sorted(entry.shapes.values()) == _shapes(layer) != _shapes(rival)


def _is_named(layer: keras.Layer) -> bool:
    """Whether a user named the layer. An automatic name only reflects the order of creation."""
    return not re.fullmatch(rf"{saving_api.stem_of(layer)}(_\d+)?", layer.name)


def _shapes(layer: keras.Layer) -> saving_api.Shapes:
    """The layer's weight shapes as a file has them, with LoRA's weights merged into the kernel."""
    return sorted(tuple(w.shape) for w in layer.weights if not w.name.startswith("lora_"))


def _stock_orders(model: keras.Model) -> Iterator[Order]:
    """The unfused network's layer orders, with `Add()([x, residual])` and with the reverse."""
    for residual_first in (False, True):
        # Keras walks a graph recursively. If this one is too deep, so is the stock network.
        with contextlib.suppress(RecursionError):
            yield _stock_order(model, residual_first)


class _StandIn(keras.Operation):
    """Takes a layer's place in a graph that is never run."""

    def compute_output_spec(self, *inputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((), name="output")


def _stock_order(model: keras.Model, residual_first: bool) -> Order:
    root = keras.Input((), name="root")
    tensors: dict[int, Any] = {}
    stand_ins: dict[int, _StandIn] = {}
    for node in graph_api.nodes_of(model):
        layer = node.operation
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        residual = node.arguments.kwargs.get("residual") if is_norm else None
        inputs = [tensors.get(id(x), root) for x in node.input_tensors if x is not residual]
        y = stand_ins.setdefault(id(layer), _StandIn())(
            *inputs or [tensors.get(id(residual), root)]
        )
        if residual is not None:
            shortcut = tensors.get(id(residual), root)
            y = _StandIn()(shortcut, y) if residual_first else _StandIn()(y, shortcut)
        if is_norm and getattr(layer, "activation", None) not in (None, keras.activations.linear):
            y = _StandIn()(y)
        tensors |= dict.fromkeys(map(id, node.outputs), y)
    graph = keras.Function(root, [tensors.get(id(y), root) for y in model.outputs])
    layers = {stand_ins[id(x)]: x for x in model.layers if id(x) in stand_ins}
    return [layers[op] for op in graph.operations if op in layers]
