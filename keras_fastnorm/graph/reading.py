"""Reads one call of a layer into nodes, as the layer is at this moment.

A call that the op's reader declines becomes a `Call` node, which runs Keras' own code, if that
code has no side effects and Keras can tell its result's shape. Anything else can't be read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph.types import OBJECT, Value
from keras_fastnorm.ops import (
    activate,
    add,
    batch_norm,
    concatenate,
    conv,
    gate,
    mean,
    pad,
    pool,
    sample_norm,
    tensors,
)
from keras_fastnorm.ops.base import Output
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.call import Call, Operand
from keras_fastnorm.ops.tensors import UNKNOWN, Shape, known

# By exact class. `layers.py` adds its own.
READERS: dict[type, Reader] = {
    cls: reader
    for op in (activate, add, batch_norm, concatenate, conv, gate, mean, pad, pool, sample_norm)
    for cls, reader in op.READERS.items()
}
# The layers whose `call` we replace, since they gain from a kernel even by themselves.
WITH_KERNELS = frozenset(
    cls
    for op in (batch_norm, conv, mean, pool, sample_norm)
    for cls in op.READERS
    if issubclass(cls, keras.Layer)
)
EPILOGUES = tuple(cls for cls in (*activate.READERS, *add.READERS) if issubclass(cls, keras.Layer))

_DROPOUTS = ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "Identity")
_ELEMENTWISE_LAYERS = (*_DROPOUTS, "Rescaling", "Subtract", "Average", "Maximum", "Minimum")
CONSTANTS = (int, float, bool, str, type(None), type(Ellipsis), np.float64)

_FRESH = (
    *("add", "batch_norm", "conv", "sample_norm"),
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Where", "Einsum", "Matmul"),
)

_accepts = BACKEND.constant(keras_api.accepts)

Types = tuple[tuple[Shape, str], ...]  # each operand's shape and dtype


class Template(NamedTuple):
    """A call's nodes, as hashable data. Ids go: operands, the stock callable, other values."""

    nodes: tuple[tuple[Any, tuple[Any, ...], tuple[Any, ...], tuple[Value, ...]], ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    weights: tuple[int, ...]
    size: int
    is_list: bool = False  # whether the call gives a list

    @property
    def is_fresh(self) -> bool:
        """Whether its result is sure to be a new tensor, and no view of an operand."""
        kinds = [dict(options).get("function") or kind.name for kind, options, *_ in self.nodes]
        return any([kind in _FRESH for kind in kinds])


class Reading(NamedTuple):
    template: Template
    values: Sequence[Any]  # `Builder.values`, without the operands' entries
    touches_more: bool = False  # whether it runs a user's code, or changes a layer's state at once


def named(shape: Shape, index: int) -> Shape:
    """The shape of value `index`, with a new symbol for each unknown size."""
    if None not in shape and UNKNOWN not in shape:
        return shape
    return tuple([f"n{index}_{i}" if n in (None, UNKNOWN) else n for i, n in enumerate(shape)])


def has_kernel(layer: keras.Layer) -> bool:
    """Whether it is of a class that we have a kernel for, and not of a user's subclass."""
    return type(layer) in READERS and isinstance(layer, tuple(WITH_KERNELS))


def passes_through(cls: type) -> bool:
    """Whether a layer with no reader can still be a node, which runs its own `call`."""
    elementwise = cls.__name__ in _ELEMENTWISE_LAYERS and cls.__module__.startswith("keras.")
    return elementwise or graph_api.only_moves_data(cls)


def read_layer(
    layer: keras.Layer, form: tuple[str, ...], types: Types, training: Any
) -> Reading | str:
    """Reads a layer's call into nodes, or returns why it can't.

    `form` is "list" or "one" for the first argument, followed by the other operands' names.
    """
    builder, cls, count = Builder(types, training), type(layer), len(types) - len(form) + 1
    options = (
        {"training": training} if training is not None and keras_api.takes_training(layer) else {}
    )
    stock = builder.constant(functools.partial(_call_layer, layer, form, options))
    inputs, named_inputs = builder.operands[:count], builder.operands[count:]
    if (form[0] == "list") != graph_api.merges(cls):
        return "it is given a list where it takes one tensor, or the reverse"
    if not _accepts(layer, known(types[0][0]), types[0][1]):
        return "its input has an unexpected shape or dtype"
    found: Value | str = ""
    is_norm = isinstance(layer, layers.BatchNormalization)
    masks_softmax = cls is layers.Softmax and form[1:] == ("mask",)
    if form[1:] and not is_norm and not masks_softmax:
        return f"it is given `{form[1]}`"
    if types[0][1] != layer.compute_dtype and not is_norm:
        return f"no kernel from {types[0][1]} to {layer.compute_dtype}"
    if masks_softmax:
        found = "has no kernel"
    elif cls in READERS:
        with keras_api.autocast_scope(layer):  # a kernel with LoRA is computed here
            others = dict(zip(form[1:], named_inputs, strict=True))
            found = READERS[cls](builder, layer, *inputs, **others)
    activation = getattr(layer, "activation", None)
    touches_more = activation is not None and not graph_api.is_elementwise(activation)
    if isinstance(found, Value):
        general = any([node.op.name == "general_batch_norm" for node in builder.nodes])
        return built(builder, (found,), touches_more or general)
    shape = None if touches_more or is_norm else _layer_shape(layer, form[0], types[:count])
    if shape is None:
        return found or "Keras can't tell its output's shape"
    call = Call(
        results=(Output(shape, types[0][1]),),
        moves_data=cls.__name__ in _DROPOUTS or _only_moves_data(layer),
        has_weights=keras_api.has_weights(layer),
        reason=found if cls in WITH_KERNELS else "",
        unfused=found if cls in EPILOGUES else "",
        **_as_function(layer, training, len(types)),
    )
    return built(builder, builder.add(call, stock, *builder.operands))


def of_call(call: Call, function: Callable[..., Any], types: Types) -> Reading:
    """A reading with one `Call` node, which runs `function`."""
    builder = Builder(types, None)
    return built(builder, builder.add(call, builder.constant(function), *builder.operands))


def _as_function(layer: keras.Layer, training: Any, count: int) -> dict[str, Any]:
    """The `Call` attributes by which passes recognize a layer, such as function="Softmax"."""
    cls, operands = type(layer), tuple([Operand(place) for place in range(count)])
    if cls is layers.Softmax:
        axis = layer.axis if isinstance(layer.axis, int | None) else tuple(layer.axis)
        return activate.softmax_call(axis, operands[1] if count > 1 else None)
    if cls is layers.Reshape or (cls is layers.Flatten and layer.data_format == "channels_last"):
        return {"function": "View"}
    if cls is layers.Activation and layer.activation is keras.activations.softmax:
        return activate.softmax_call()
    if cls is layers.Dropout and tensors.is_number(layer.rate):
        if not training or layer.rate == 0:
            return {"function": "Identity"}
        if layer.noise_shape is None and 0 < layer.rate < 1 and hasattr(layer, "seed_generator"):
            return {"function": "Dropout", "options": (("rate", float(layer.rate)),)}
    return {"function": "Multiply", "arguments": operands} if cls is layers.Multiply else {}


def _call_layer(layer: Any, form: tuple[str, ...], options: Any, *operands: Any) -> Any:
    count = len(operands) - len(form) + 1
    first = list(operands[:count]) if form[0] == "list" else operands[0]
    with keras_api.autocast_scope(layer):
        others = dict(zip(form[1:], operands[count:], strict=True))
        return type(layer).call(layer, first, **others, **options)


def built(builder: Builder, results: tuple[Value, ...], touches_more: bool = False) -> Reading:
    nodes = [(type(n.op), tuple(vars(n.op).items()), n.inputs, n.outputs) for n in builder.nodes]
    inputs = [x for node in builder.nodes for x in node.inputs if x and x.dtype != OBJECT]
    weights = tuple([x.id for x in inputs if builder.values[x.id] is not None])
    operands = tuple(builder.operands)
    template = Template(tuple(nodes), operands, results, weights, len(builder.values))
    return Reading(template, builder.values[len(operands) :], touches_more)


def _only_moves_data(layer: keras.Layer) -> bool:
    interpolates = getattr(layer, "interpolation", "nearest") != "nearest"
    return graph_api.only_moves_data(type(layer)) and not interpolates


@BACKEND.constant
def _layer_shape(layer: keras.Layer, first: str, types: Types) -> Shape | None:
    shapes = [shape for shape, _ in types]
    try:
        sizes = list(map(known, shapes))
        found = tuple(layer.compute_output_shape(sizes if first == "list" else sizes[0]))
    except Exception:  # the real call will tell the user
        return None
    cls = type(layer)
    is_elementwise = cls.__name__ in (*_ELEMENTWISE_LAYERS, "Multiply") or cls in EPILOGUES
    if is_elementwise and len(set(map(len, shapes))) == 1:
        return tensors.broadcast(*shapes)
    # These layers treat each sample by itself.
    alike = all(shape[:1] == shapes[0][:1] for shape in shapes) and cls is not layers.Concatenate
    result = tuple(UNKNOWN if n is None else int(n) for n in found)
    return (*shapes[0][:1], *result[1:]) if alike else result
