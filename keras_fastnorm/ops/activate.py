"""An activation by itself. Most end up as the epilogue of the op before them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import activations
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.tensors import is_number, sizes_of


@dataclass(frozen=True, kw_only=True)
class Activate(Op):
    name = "activate"

    # Our kernel pays only after one of our convolutions, where its output can be recomputed.
    after_convolution: bool = False

    def reference(self, x: Any) -> Sequence[Any]:
        return [self.activation(x)]

    def attributes(self) -> Attributes:
        return self.activation.attributes()

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return inputs[:1]

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        """A caller may pass y in place of the saved x, if y alone gives the derivative."""
        x, output = saved[0], Output(sizes_of(saved[0]))
        return run(Launch(self, "activate_backward", (x, up.dy), (output,), None, ((1, 0),)))

    def activate_backward(self, pullback: Pullback, shapes: Any, x: Any, dy: Any) -> Any:
        if self.activation.output_gives_slope:
            return [self.activation.gradient_by_output(x, dy)]
        return pullback(self.activation.__call__, [x], dy)


def softmax_call(axis: Any = -1, mask: Any = None) -> dict[str, Any]:
    """The fields of the `Call` op that stands for a softmax."""
    return {"function": "Softmax", "options": (("axis", axis), ("mask", mask))}


def after(builder: Builder, function: Any, x: Value) -> Value:
    """Adds the node for a layer's `activation` after x. A linear one needs none."""
    found = activations.from_function(function)
    if found is None:
        known = softmax_call() if function is keras.activations.softmax else {}
        call = Call(results=(Output(x.shape, x.dtype),), unfused=_NO_KERNEL, **known)
        return builder.add(call, builder.constant(function), x)[0]
    return x if found.name == "linear" else _node(builder, found, x)


WITHOUT_KERNELS = (layers.PReLU, layers.ELU, layers.Softmax)
_NO_KERNEL = "has an activation with no kernel, run after it"


def _node(builder: Builder, activation: Activation, x: Value) -> Value:
    return builder.add(Activate(activation=activation), x)[0]


def _read_function(builder: Builder, function: Any, x: Value) -> Value | str:
    found, name = activations.from_function(function), getattr(function, "__name__", "its own")
    return f"has no kernel ({name})" if found is None else _node(builder, found, x)


def _read_relu(builder: Builder, relu: Any, x: Value) -> Value | str:
    cap, slope = relu.max_value, relu.negative_slope
    if not all([is_number(n) for n in (0 if cap is None else cap, slope, relu.threshold)]):
        return "has a setting that is not a number"
    if relu.threshold:
        return "has a threshold"
    if cap is None:
        return _read_leaky(builder, relu, x) if slope else _node(builder, activations.RELU, x)
    if slope or cap <= 0:
        return "has both a cap and a slope" if slope else "has no positive cap"
    return _node(builder, Activation("capped_relu", float(cap)), x)


def _read_leaky(builder: Builder, relu: Any, x: Value) -> Value | str:
    if not is_number(relu.negative_slope):
        return "has a slope that is not a number"
    return _node(builder, Activation("leaky_relu", float(relu.negative_slope)), x)


def _reading(function: Any) -> Reader:
    return lambda builder, _, x: _read_function(builder, function, x)


READERS: dict[type, Reader] = {
    layers.Activation: lambda builder, layer, x: _read_function(builder, layer.activation, x),
    **dict.fromkeys((layers.ReLU, graph_api.operation("ReLU")), _read_relu),
    **dict.fromkeys((layers.LeakyReLU, graph_api.operation("LeakyRelu")), _read_leaky),
    **dict.fromkeys(WITHOUT_KERNELS, lambda *_: "has no kernel"),
    graph_api.operation("Gelu"): lambda b, op, x: _node(b, activations.gelu(op.approximate), x),
    graph_api.operation("Relu"): _reading(keras.activations.relu),
    graph_api.operation("Relu6"): _reading(keras.activations.relu6),
    graph_api.operation("Silu"): _reading(keras.activations.silu),
    graph_api.operation("HardSilu"): _reading(keras.activations.hard_silu),
}
