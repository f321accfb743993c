"""Small stock models of every kind that `convert` takes. Each maps (n, 8, 8, 3) images."""

import contextlib

import float64
import keras
from keras import layers, ops
from support import randomize

Norm = layers.BatchNormalization


def conv(name=None):
    # Before a norm a bias has no gradient, so both sides would give only their rounding errors.
    return layers.Conv2D(4, 3, padding="same", use_bias=False, name=name)


def functional(body):
    inputs = keras.Input((8, 8, 3))
    return keras.Model(inputs, body(conv()(inputs)))


def residual():
    def body(x):
        x = layers.Activation("relu", name="act")(Norm(name="stem")(x))
        shortcut = Norm(name="shortcut")(conv()(x))
        x = layers.Add(name="sum")([shortcut, Norm(name="last")(conv()(x))])
        return layers.ReLU(6.0)(x)

    return functional(body)


def with_ops():
    def body(x):
        x = ops.relu(x + Norm(name="a")(conv()(x)))
        return keras.activations.silu(Norm(name="b")(conv()(x)) + x)

    return functional(body)


def sequential():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            conv(),
            Norm(name="a"),
            layers.LeakyReLU(0.1),
            conv(),
            Norm(name="b"),
        ]
    )


def nested():
    inner = keras.Sequential([conv(), Norm(name="inner"), layers.ReLU()])
    return functional(lambda x: layers.ReLU()(Norm(name="outer")(conv()(inner(x))) + x))


def shared():
    norm, relu, add = Norm(name="shared", momentum=0.5), layers.ReLU(), layers.Add()
    return functional(lambda x: relu(add([norm(conv()(relu(norm(x)))), x])))


def several_outputs():
    def body(x):
        early = Norm(name="early")(x)
        total = layers.Add()([Norm(name="late")(conv()(layers.ReLU(name="r1")(early))), x])
        return {"early": early, "sum": total, "out": layers.ReLU(name="r2")(total)}

    return functional(body)


class Block(layers.Layer):
    def build(self, shape):
        self.conv, self.norm, self.add = conv(), Norm(name="block"), layers.Add()
        self.act = layers.Activation("hard_silu")
        self.conv.build(shape)
        self.norm.build(shape)

    def call(self, x):
        return self.act(self.add([x, self.norm(self.conv(x))]))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = conv(), Norm(name="first"), layers.ReLU()
        self.block, self.last = Block(), Norm(name="last")

    def call(self, x):
        x = self.block(self.relu(self.norm(self.conv(x))))
        return ops.relu(self.last(x) + x)


def subclassed():
    model = Subclassed()
    model(ops.zeros((1, 8, 8, 3)))
    return model


# What each norm is fused with.
KINDS = {
    residual: {"stem": ("relu",), "shortcut": (), "last": ("add", "relu6")},
    with_ops: {"a": ("add", "relu"), "b": ("add", "silu")},
    sequential: {"a": ("leaky_relu(0.1)",), "b": ()},
    nested: {"inner": ("relu",), "outer": ("add", "relu")},
    shared: {"shared": ("add", "relu")},
    several_outputs: {"early": (), "late": ("add",)},
    subclassed: {"first": ("relu",), "block": ("add", "hard_silu"), "last": ("add", "relu")},
}


def every_kernel(shape=(4, 4, 2)):
    """One of each function that has a native gradient, reading through each kind of prologue."""
    inputs = keras.Input(shape)
    x = layers.Activation("silu")(Norm()(inputs))
    x = layers.Multiply()([x, layers.GlobalAveragePooling2D()(x)])
    x = layers.Conv2DTranspose(4, 2, 2, activation="gelu", bias_initializer="ones")(x)
    x = layers.Conv2D(4, 1, activation="relu6")(layers.MaxPooling2D(3, 2, "same")(x))
    total = layers.Add()([x, layers.AveragePooling2D(2, 1, "same")(x)])
    x = layers.Activation("silu")(layers.LayerNormalization(epsilon=0.1)(total))
    return keras.Model(inputs, layers.Add()([layers.GroupNormalization(2, epsilon=0.1)(x), total]))


class Gan(keras.Model):
    """It has no `call`, and holds its optimizers itself. Its step takes images alone."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = (
            keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(3, 1), Norm()]) for _ in "ab"
        )
        self.critic_rule, self.rules = keras.optimizers.Adam(), [keras.optimizers.RMSprop()]
        self.built = keras.backend.backend() == "torch"
        self.compile(None)

    def train_step(self, images):
        def gap():
            fake = self.generator(images, training=True)
            return ops.mean(ops.sin(self.critic(fake, training=True)) * images)

        for part, rule, sign in (
            (self.critic, self.critic_rule, 1),
            (self.generator, *self.rules, -1),
        ):
            weights = part.trainable_weights
            rule.apply([sign * gradient for gradient in _gradients(gap, weights)], weights)
        return {"gap": gap()}


def _gradients(function, weights):
    if keras.backend.backend() == "torch":
        import torch

        return torch.autograd.grad(function(), [weight.value for weight in weights])
    import tensorflow as tf

    with tf.GradientTape() as tape:
        value = function()
    return tape.gradient(value, weights)


def twins(make, exact=False):
    """Two models with the same weights; with `exact`, the second is in float64."""
    first = randomize(make())
    with float64.reference() if exact else contextlib.nullcontext():
        second = make()
    second.set_weights(first.get_weights())
    return first, second


def chain_of_sums():
    def normalized(x):
        # A small epsilon, or a beta that the next norm cancels, would magnify stock's rounding.
        return Norm(epsilon=0.5, center=False)(layers.Conv2D(3, 1, use_bias=False)(x))

    x = inputs = keras.Input((8, 8, 3))
    for _ in range(4):
        x = layers.ReLU()(layers.Add()([normalized(layers.ReLU()(normalized(x))), x]))
    return keras.Model(inputs, x)
