"""Seeded random models, each as a pair: one to convert, and one of stock layers to judge it by.

To cover a new layer, give `Builder` a method that calls it, and list that in `MOVES`
or in `SEQUENCE_MOVES`.
"""

import float64
import keras
import numpy as np
from keras import layers, ops
from support import BACKEND

from keras_fastnorm import FusedBatchNormalization

CAP = 1.5
KINKS = np.float32([0, CAP, 6, -3, 3])
ACTIVATIONS = [
    lambda: layers.ReLU(),
    lambda: layers.ReLU(6.0),
    lambda: layers.ReLU(CAP),
    lambda: layers.ReLU(negative_slope=0.25),
    lambda: layers.ReLU(threshold=CAP),
    lambda: layers.LeakyReLU(0.1),
    *(lambda name=name: layers.Activation(name) for name in ("relu", "silu", "hard_silu", "tanh")),
    *(lambda op=op: op for op in (ops.relu, ops.relu6, ops.silu, ops.leaky_relu, ops.gelu)),
    lambda: layers.Activation("gelu"),
]
# These keep every shape, wherever the layer is.
CHANGES = {
    layers.BatchNormalization: {"epsilon": 0.3, "momentum": 0.1, "center": False, "scale": False},
    layers.ReLU: {"max_value": CAP, "negative_slope": 0.5, "threshold": CAP},
    layers.LeakyReLU: {"negative_slope": 0.7},
    layers.Activation: {"activation": keras.activations.relu6},
    (layers.LayerNormalization, layers.GroupNormalization): {"epsilon": 0.3},
    (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.Conv2DTranspose): {
        "use_bias": False,
        "activation": ops.tanh,
    },
}


class StockFused(layers.BatchNormalization):
    def __init__(self, after, **options):
        super().__init__(**options)
        self.after = after

    def call(self, inputs, training=None, residual=None):
        y = super().call(inputs, training=training)
        return self.after(y if residual is None else y + residual)


class Subclassed(layers.Layer):
    def __init__(self, conv, norm, add, activation):
        super().__init__()
        self.conv, self.norm, self.add, self.activation = conv, norm, add, activation

    def call(self, x):
        y = self.norm(self.conv(x))
        return self.activation(y if self.add is None else self.add([x, y]))


class FromOps(layers.Layer):
    """An RMS norm and causal attention with one head, written out."""

    def build(self, shape):
        self.scale = self.add_weight(shape[-1:])

    def call(self, x):
        y = x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 0.1) * self.scale
        y, count = ops.expand_dims(y, 2), x.shape[1]
        scores = ops.einsum("bthd,bshd->bhts", y, y) / x.shape[-1]
        weights = ops.softmax(ops.where(ops.tril(ops.ones((count, count), "bool")), scores, -1e9))
        return x + ops.squeeze(ops.einsum("bhts,bshd->bthd", weights, y), 2)

    def compute_output_shape(self, shape):
        return shape


class Builder:
    """Makes the same draws for both sides."""

    def __init__(self, seed, ours, moves):
        keras.utils.set_random_seed(seed)
        self.rng, self.ours, self.moves = np.random.default_rng(seed), ours, moves
        self.layers, self.margins, self.kinked = [], [], set()
        self.shape = (self.number(2, 4), *(self.number(3, 10) for _ in "hw"), self.channels())
        self.model = self.graph(self.shape[1:], self.number(2, 6), most_outputs=3)
        for weight in (weight for layer in self.layers for weight in layer.weights):
            values = self.rng.normal(size=weight.shape).astype("float32")
            if weight.name.endswith("kernel"):
                values /= np.float32(np.prod(weight.shape[:-1]) ** 0.5)
            weight.assign(0.5 + np.abs(values) if weight.name == "moving_variance" else values)

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, choices):
        return choices[self.number(0, len(choices) - 1)]

    def channels(self):
        return self.pick([1, 3, 8, 17, 20])

    def made(self, layer):
        self.layers.append(layer)
        return layer

    def graph(self, shape, moves, most_outputs=1):
        tensors = [keras.Input(shape)]
        for _ in range(moves):
            x = tensors[-1] if self.chance(0.8) else self.pick(tensors)
            tensors += self.pick(self.moves)(self, x, tensors)
        others = [self.pick(tensors[1:]) for _ in range(self.number(1, most_outputs) - 1)]
        outputs = list({id(y): y for y in (tensors[-1], *others)}.values())
        return keras.Model(tensors[0], outputs if len(outputs) > 1 else outputs[0])

    def change_something(self):
        layer = self.pick(self.layers)
        options = [x for cls, own in CHANGES.items() if isinstance(layer, cls) for x in own.items()]
        options.append(("trainable", False))
        dilates = isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D)
        if dilates and layer.padding == "same" and layer.strides == (1, 1):
            options += [("dilation_rate", (2, 2))] * 2
        setattr(layer, *self.pick(options))

    def watch_kinks(self, operation):
        """On the stock side, notes how close an activation's inputs come to where it bends."""
        call = operation.call

        def noting(x):
            distances = ops.abs(ops.subtract(ops.cast(x, "float32")[..., None], KINKS))
            # What an earlier activation put right on a kink is there on both sides.
            self.margins.append(ops.min(ops.where(distances == 0, 1.0, distances)))
            return call(x)

        if not self.ours and id(operation) not in self.kinked:
            self.kinked.add(id(operation))
            vars(operation)["call"] = noting

    def new_conv(self, filters, **options):
        size = self.pick([1, 3, 3, (self.number(1, 5), self.number(1, 5))])
        options = {"padding": "same", "use_bias": self.chance(0.3), **options}
        if filters is None:
            layer = layers.DepthwiseConv2D(size, depthwise_initializer="zeros", **options)
        else:
            layer = layers.Conv2D(filters, size, kernel_initializer="zeros", **options)
        return self.made(layer)

    def norm_options(self):
        # A large epsilon, so that a channel with hardly any spread doesn't magnify rounding.
        affine = {"center": self.chance(0.8), "scale": self.chance(0.8)}
        return {"epsilon": 0.1, "momentum": 0.5, "trainable": self.chance(0.85), **affine}

    def new_norm(self, channels):
        built = (x for x in self.layers if type(x) is layers.BatchNormalization and x.built)
        fitting = [x for x in built if x.moving_mean.shape == (channels,)]
        if fitting and self.chance(0.25):
            return self.pick(fitting)
        return self.made(layers.BatchNormalization(**self.norm_options()))

    def new_sample_norm(self, channels):
        groups = self.pick([n for n in (1, 2, 4, channels) if channels % n == 0])
        affine = {"center": self.chance(0.8), "scale": self.chance(0.8), "epsilon": 0.1}
        choices = [
            lambda: layers.LayerNormalization(**affine),
            lambda: layers.GroupNormalization(groups, **affine),
            lambda: layers.RMSNormalization(epsilon=0.1),
        ]
        return self.made(self.pick(choices)())

    def new_activation(self, choices=ACTIVATIONS):
        made = self.pick(choices)()
        return self.made(made) if isinstance(made, keras.Layer) else made

    def like(self, x, tensors):
        return self.pick([tensor for tensor in tensors if tensor.shape == x.shape] or [x])

    # Each move gives the tensors that it made, with its output last.

    def convolution(self, x, tensors):
        options, made = {"strides": self.pick([1, 1, 1, 2, 3])}, []
        if self.chance(0.3):
            zeros = [[self.number(0, 2) for _ in "ab"] for _ in "hw"]
            made.append(x := self.made(layers.ZeroPadding2D(zeros))(x))
        if min(x.shape[1:3]) >= 5 and self.chance(0.5):
            options["padding"] = "valid"
        elif options["strides"] == 1 and self.chance(0.15):
            options["dilation_rate"] = 2
        filters = self.pick([None, x.shape[-1], self.channels()])
        if filters is None and self.chance(0.15):
            options["depth_multiplier"] = 2
        return [*made, self.new_conv(filters, **options)(x)]

    def other_product(self, x, tensors):
        """Those of other ranks see x in another shape."""
        (height, width, channels), filters = x.shape[1:], self.channels()
        size, stride = self.number(1, 4), self.number(1, 2) if max(x.shape[1:3]) < 8 else 1
        options = {"use_bias": self.chance(0.5), "activation": self.pick([None, "gelu", "silu"])}
        same, flat, deep = (
            {"padding": "same", **options},
            (-1, channels),
            (1, height, width, channels),
        )
        groups = next(n for n in (4, 1) if channels % n == 0)
        make, shape = self.pick(
            [
                (lambda: layers.Dense(filters, **options), None),
                (lambda: layers.SeparableConv2D(filters, size, stride, **same), None),
                (lambda: layers.Conv2DTranspose(filters, size, stride, **same), None),
                (lambda: layers.Conv2D(2 * groups, size, groups=groups, **same), None),
                (lambda: layers.Conv1D(filters, size, padding="causal", **options), flat),
                (lambda: layers.DepthwiseConv1D(size, **same), flat),
                (lambda: layers.SeparableConv1D(filters, size, **same), flat),
                (lambda: layers.Conv1DTranspose(filters, size, **same), flat),
                (lambda: layers.Conv3D(filters, size, **same), deep),
                (lambda: layers.Conv3DTranspose(filters, size, **same), deep),
            ]
        )
        if shape is None:
            return [self.made(make())(x)]
        return [layers.Reshape((height, width, -1))(self.made(make())(layers.Reshape(shape)(x)))]

    def pool(self, x, tensors):
        # After a convolution, where no two values are equal, so that a maximum has one gradient.
        made, size = self.convolution(x, tensors), self.number(1, 3)
        kind = self.pick([layers.MaxPooling2D, layers.AveragePooling2D])
        x = layers.ZeroPadding2D()(made[-1]) if self.chance(0.3) else made[-1]
        return [*made, self.made(kind(size, self.number(1, 2), "same"))(x)]

    def excite(self, x, tensors):
        mean = self.made(layers.GlobalAveragePooling2D(keepdims=self.chance(0.5)))(x)
        gate = self.made(layers.Dense(x.shape[-1], "sigmoid"))(mean)
        return [self.made(layers.Multiply())([x, gate][:: self.pick([1, -1])])]

    def activation(self, x, tensors):
        y = self.new_activation()(x)
        self.watch_kinks(y._keras_history.operation)
        return [y]

    def add(self, x, tensors):
        operands = [x, self.like(x, tensors)][:: self.pick([1, -1])]
        if self.chance(0.3):
            return [operands[0] + operands[1]]
        if self.chance(0.1):
            operands.append(self.like(x, tensors))
        elif self.chance(0.1):
            operands[1] = layers.GlobalAveragePooling2D(keepdims=True)(operands[1])
        return [self.made(layers.Add())(operands)]

    def join(self, x, tensors):
        fitting = [tensor for tensor in tensors if tensor.shape[:-1] == x.shape[:-1]]
        others = [self.pick(fitting or [x]) for _ in range(self.number(1, 2))]
        joined = self.made(layers.Concatenate())([x, *others])
        return [joined, *self.convolution(joined, tensors)]

    def unit(self, x, tensors):
        first = self.pick([*[self.convolution] * 3, self.other_product, self.add, self.join])
        made = first(x, tensors) if self.chance(0.8) else [x]
        new = self.pick([self.new_norm, self.new_norm, self.new_sample_norm])
        made.append(new(made[-1].shape[-1])(made[-1]))
        for move, probability in ((self.add, 0.5), (self.activation, 0.8)):
            made += move(made[-1], tensors) if self.chance(probability) else []
        return made

    def fused(self, x, tensors):
        name, options = self.pick([None, "relu", "relu6", "silu", "tanh"]), self.norm_options()
        x = self.convolution(x, tensors)[-1]
        if self.ours:
            layer = FusedBatchNormalization(activation=name, **options)
        else:
            layer = StockFused(layers.Activation(name), **options)
            self.watch_kinks(layer.after)
        residual = {"residual": self.like(x, tensors)} if self.chance(0.5) else {}
        return [x, self.made(layer)(x, **residual)]

    def nested(self, x, tensors):
        inner = self.graph(x.shape[1:], 1)
        y = inner(x)
        return [y, inner(y)] if y.shape == x.shape and self.chance(0.3) else [y]

    def subclassed(self, x, tensors):
        channels, add = x.shape[-1], self.made(layers.Add()) if self.chance(0.5) else None
        conv, norm = self.new_conv(self.pick([None, channels])), self.new_norm(channels)
        activation = self.new_activation(ACTIVATIONS[:10])
        y = Subclassed(conv, norm, add, activation)(x)
        self.watch_kinks(activation)
        return [y]

    def as_sequence(self, x, function):
        y = function(layers.Reshape((-1, x.shape[-1]))(x))
        return [layers.Reshape((*x.shape[1:3], y.shape[-1]))(y)]

    def attention(self, x, tensors):
        heads, width = self.number(1, 2), self.channels()
        other = self.pick([t for t in tensors if t.shape[-1] == x.shape[-1]] or [x])
        if self.chance(0.5):
            values = self.channels()
            # Stock's fused op on JAX fails for values of another width. Any dropout rules it out.
            rate = 1e-30 if BACKEND == "jax" and values != width else 0.0
            layer = layers.MultiHeadAttention(heads, width, values, rate)
        else:
            layer = layers.GroupQueryAttention(width, heads * self.number(1, 2), heads)
        crosses, options = self.chance(0.3), {"use_causal_mask": self.chance(0.5)}

        def attend(y):
            keys = layers.Reshape((-1, y.shape[-1]))(other) if crosses else y
            return self.made(layer)(y, keys, **options)

        return self.as_sequence(x, attend)

    def recurrent(self, x, tensors):
        options = {"use_bias": self.chance(0.8), "go_backwards": self.chance(0.3)}
        kind = self.pick([layers.LSTM, layers.GRU])
        options |= {"reset_after": self.chance(0.5)} if kind is layers.GRU else {}
        layer = kind(
            self.channels(), return_sequences=True, recurrent_initializer="zeros", **options
        )
        if self.chance(0.6) and not layer.go_backwards:
            layer = layers.Bidirectional(layer, self.pick(["concat", "sum", "mul", "ave"]))
        # Few steps, since random weights make a long recurrence chaotic.
        rows = layers.Reshape((x.shape[1], -1))(x)
        y = self.made(layer)(rows)
        return [layers.Reshape((x.shape[1], 1, -1))(y)]

    def from_ops(self, x, tensors):
        return self.as_sequence(x, self.made(FromOps()))

    def gated_unit(self, x, tensors):
        width, name = self.channels(), self.pick(["silu", "gelu"])
        gate, up = (self.made(layers.Dense(width, each))(x) for each in (name, None))
        return [self.made(layers.Dense(x.shape[-1]))(gate * up)]

    def dropout(self, x, tensors):
        """In float32 on both sides, since a mask depends on the dtype."""
        (x,) = (
            self.gated_unit(x, tensors) if self.chance(0.5) else self.convolution(x, tensors)[-1:]
        )
        layer = self.made(layers.Dropout(0.25, dtype="float32"))
        y = (layer if self.ours else float64.with_usual_draws(layer))(x)
        y = y if self.ours else ops.cast(y, keras.config.dtype_policy().compute_dtype)
        return self.add(y, tensors) if self.chance(0.5) else [y]

    def reseed(self):
        keras.utils.set_random_seed(0)
        for index, layer in enumerate(self.layers):
            for generator in layer._seed_generators:
                generator.state.assign([index, 0])


MOVES = [
    *[Builder.unit] * 5,
    *(Builder.convolution, Builder.activation, Builder.add),
    *(Builder.other_product, Builder.pool, Builder.excite, Builder.join),
    *(Builder.fused, Builder.nested, Builder.subclassed),
]
SEQUENCE_MOVES = [
    *(Builder.attention, Builder.attention, Builder.from_ops, Builder.gated_unit),
    *(
        Builder.dropout,
        Builder.recurrent,
        Builder.recurrent,
        Builder.unit,
        Builder.add,
        Builder.nested,
    ),
]
