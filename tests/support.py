"""Helpers that work on every backend."""

import os
import subprocess
import sys
import textwrap
from typing import Any, NamedTuple

import float64
import keras
import numpy as np
from keras import layers, ops

from keras_fastnorm import FusedBatchNormalization, report
from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph import choices

BACKEND = keras.backend.backend()
IS_OLDEST_ON_TORCH = BACKEND == "torch" and keras.__version__.startswith("3.12")
BEST_ROUTE = "native"


def optimizer_route(route):
    """On JAX, XLA fuses an optimizer's step by itself."""
    return "portable" if BACKEND == "jax" else route


def normal(shape, seed=0, mean=0.0, deviation=1.0):
    return np.random.default_rng(seed).normal(mean, deviation, shape).astype("float32")


def to_numpy(tensor):
    if keras.backend.standardize_dtype(tensor.dtype) in ("bfloat16", "float16"):
        tensor = ops.cast(tensor, "float32")
    return np.array(ops.convert_to_numpy(tensor), "float64")


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Each array agrees to `tolerance` times its largest magnitude, or times 1 if that is less."""
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    assert len(actual) == len(expected)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        a, e = (v if isinstance(v, np.ndarray | float) else to_numpy(v) for v in (a, e))
        assert np.shape(a) == np.shape(e)
        bound = tolerance * max(1.0, np.abs(e).max(initial=0))
        np.testing.assert_allclose(a, e, 0, bound, equal_nan=False, err_msg=f"array {index}")


def route_of(layer):
    return choices.last(layer).route.name


def in_half(model):
    """The names of the layers with weights whose last run was in half precision."""
    found = {x.name: choices.last(x) for x in model._flatten_layers() if x.weights}
    return {name for name, ran in found.items() if ran and ran.dtype in ("float16", "bfloat16")}


class Pass(NamedTuple):
    outputs: Any
    input_gradients: list
    weight_gradients: list
    state: list


def forward_backward(layer, inputs, call=None, traced=False, **kwargs):
    """One call and the gradients of a fixed random weighting of its outputs."""
    inputs = [ops.convert_to_tensor(x) for x in inputs]
    call = call or (lambda *xs: layer(*xs, **kwargs))

    def loss_of(*xs):
        outputs = call(*xs)
        flat = keras.tree.flatten(outputs)
        wide = [y if dtype_of(y) == "float64" else ops.cast(y, "float32") for y in flat]
        terms = [
            ops.sum(y * ops.convert_to_tensor(normal(tuple(y.shape), 99 + i), dtype_of(y)))
            for i, y in enumerate(wide)
        ]
        return sum(ops.cast(term, terms[0].dtype) for term in terms), outputs

    outputs, dxs, dws = _DIFFERENTIATE[BACKEND](layer, loss_of, inputs, traced)
    state = [to_numpy(v) for v in layer.non_trainable_weights]
    return Pass(outputs, list(dxs), list(dws), state)


def _with_tensorflow(layer, loss_of, inputs, traced):
    import tensorflow as tf

    def run(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            loss, outputs = loss_of(*xs)
        sources = xs, [weight.value for weight in layer.trainable_weights]
        dxs, dws = tape.gradient(loss, sources, unconnected_gradients="zero")
        return outputs, dxs, [tf.convert_to_tensor(dw) for dw in dws]

    return (tf.function(run, autograph=False) if traced else run)(inputs)


def _with_torch(layer, loss_of, inputs, traced):
    import torch

    inputs = [x.detach().requires_grad_() for x in inputs]
    loss, outputs = loss_of(*inputs)
    sources = inputs + [w.value for w in layer.trainable_weights]
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
    return outputs, gradients[: len(inputs)], gradients[len(inputs) :]


def _with_jax(layer, loss_of, inputs, traced):
    import jax

    weights, state = layer.trainable_weights, layer.non_trainable_variables

    def pure(xs, values):
        mapping = [*zip(weights, values, strict=True), *((v, v.value) for v in state)]
        with keras.StatelessScope(mapping) as scope:
            loss, outputs = loss_of(*xs)
        return loss, (outputs, [scope.get_current_value(v) for v in state])

    run, values = jax.grad(pure, (0, 1), has_aux=True), [w.value for w in weights]
    with float64.gradients_of(layer):
        (dxs, dws), (outputs, new_state) = (jax.jit(run) if traced else run)(inputs, values)
    for variable, value in zip(state, new_state, strict=True):
        variable.assign(value)
    return outputs, dxs, dws


_DIFFERENTIATE = {"tensorflow": _with_tensorflow, "torch": _with_torch, "jax": _with_jax}


def randomize(model, seed=1):
    """Gives every norm weights that differ from their defaults, negative scales among them."""
    for index, weight in enumerate(model.weights):
        values = normal(weight.shape, seed + index)
        if weight.name in ("gamma", "beta", "moving_mean"):
            weight.assign(values)
        elif weight.name == "moving_variance":
            weight.assign(0.5 + np.abs(values))
    return model


class NormPair:
    """A fused layer, and Keras' own layers with the same weights."""

    def __init__(self, shape, activation=None, **options):
        self.fused = FusedBatchNormalization(activation=activation, **options)
        self.stock = layers.BatchNormalization(**options)
        self.activation = keras.activations.get(activation)
        for layer in (self.fused, self.stock):
            layer.build(shape)
            randomize(layer)

    def call_fused(self, x, residual=None, training=True, **kwargs):
        return self.fused(x, residual=residual, training=training, **kwargs)

    def call_stock(self, x, residual=None, training=True, **kwargs):
        y = self.stock(x, training=training, **kwargs)
        return self.activation(y if residual is None else y + residual)

    def passes(self, *inputs, **kwargs):
        return (
            forward_backward(self.fused, inputs, lambda *xs: self.call_fused(*xs, **kwargs)),
            forward_backward(self.stock, inputs, lambda *xs: self.call_stock(*xs, **kwargs)),
        )

    def check(self, *inputs, tolerance=1e-5, **kwargs):
        assert_close(*self.passes(*inputs, **kwargs), tolerance)


def exact_pass(layer, x):
    """What `forward_backward` should give for a last-axis norm in training, in float64."""
    x, dy = np.float64(x), np.float64(normal(x.shape, 99))
    axes = tuple(range(x.ndim - 1))
    gamma, beta, moving_mean, moving_variance = map(to_numpy, layer.weights)
    mean, variance = x.mean(axes), x.var(axes)
    inverse = (variance + layer.epsilon) ** -0.5
    unit = (x - mean) * inverse
    dx = gamma * inverse * (dy - dy.mean(axes) - unit * (dy * unit).mean(axes))
    state = [
        layer.momentum * old + (1 - layer.momentum) * new
        for old, new in ((moving_mean, mean), (moving_variance, variance))
    ]
    return Pass(unit * gamma + beta, [dx], [(dy * unit).sum(axes), dy.sum(axes)], state)


def hard_input(case):
    x = normal((8, 16, 16, 32), mean=1e4 if case == "large mean" else 0)
    if case == "outlier":
        x[0, 0, 0] = 1e4
    return x


def assert_no_less_accurate(fused, stock, exact):
    """Compares root-mean-square errors, beyond the few ulps that the order of a sum decides."""
    for ours, theirs, truth in zip(*map(keras.tree.flatten, (fused, stock, exact)), strict=True):
        our_error, their_error = (
            np.sqrt(np.mean((to_numpy(v) - truth) ** 2)) for v in (ours, theirs)
        )
        assert our_error <= their_error + 4 * 2.0**-23 * np.abs(truth).max()


def residual_network(fused, size=8, classes=4):
    """A small ResNet. Both variants list their weights in the same order."""

    def unit(x, name, residual=None):
        x = layers.Conv2D(8, 3, padding="same", use_bias=False, name=f"{name}_conv")(x)
        if fused:
            norm = FusedBatchNormalization(momentum=0.9, activation="relu", name=name)
            return norm(x) if residual is None else norm(x, residual=residual)
        x = layers.BatchNormalization(momentum=0.9, name=name)(x)
        return layers.ReLU()(x if residual is None else layers.Add()([x, residual]))

    keras.utils.set_random_seed(3)
    inputs = keras.Input((size, size, 3))
    x = unit(inputs, "stem")
    for block in "ab":
        x = unit(unit(x, f"{block}1"), f"{block}2", residual=x)
    return keras.Model(inputs, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))


def images(count=16, size=8, classes=4):
    labels = np.arange(count) % classes
    return normal((count, size, size, 3)) + np.float32(labels[:, None, None, None]), labels


LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

WITHOUT_PACKAGE = "import sys; sys.modules['keras_fastnorm'] = None\n"


def run_python(code, *arguments, package=True, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    code = ("" if package else WITHOUT_PACKAGE) + textwrap.dedent(code)
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def norm_rows(model):
    """The report's rows of the batch norms."""
    norms = keras_api.all_layers(model)
    names = {x.name for x in norms if isinstance(x, keras.layers.BatchNormalization)}
    # A block may have the same name as the norm inside it.
    return [x for x in report(model) if x.layer in names and "have their own rows" not in x.reason]


def printed(found):
    """A report's text, on one line."""
    return " ".join(str(found).split())


def set_up(callback, model):
    """As `fit` does, up to the callback's line, but with no step."""
    callback.set_model(model)
    callback.on_epoch_end(0)
