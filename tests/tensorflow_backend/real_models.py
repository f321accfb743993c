"""Compares a converted real network with stock.

In float32 a deep network's gradients are far from exact, so the judge is stock in float64, and the
bound is stock's own error in float32. Among millions of inputs to ReLUs a few lie at the kink, and
one that flips moves the gradients by a percent, as does a near tie in a max pool. So the judge
takes the choices of the model judged.
"""

import collections
import functools

import float64
import keras
import numpy as np
import tensorflow as tf
from support import norm_rows

from keras_fastnorm import convert


def training_pass(model, x):
    """Also gives, for each ReLU and max pool, where it lets gradients through."""
    relus = [x for x in model.layers if _is_relu(x)]
    pools = [x for x in model.layers if _is_pool(x)]
    watched = [layer.output for layer in relus] + [layer.input for layer in pools]
    probe = keras.Model(model.input, [model.output, watched])
    if norm_rows(model)[0].route != "stock":
        convert(probe)
    with tf.GradientTape() as tape:
        logits, outputs = probe(x, training=True)
        labels = np.arange(len(x)) % logits.shape[-1]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    caps = (getattr(layer, "max_value", None) or np.inf for layer in relus)
    gates = [(y > 0) & (y < cap) for y, cap in zip(outputs, caps, strict=False)]
    for pool, y in zip(pools, outputs[len(relus) :], strict=True):
        window = pool.pool_size, pool.strides, pool.padding.upper()
        gates.append(tf.nn.max_pool_with_argmax(y, *window, include_batch_in_index=True).argmax)
    gradients = tape.gradient(loss, model.trainable_weights)
    statistics = [v.numpy() for v in model.non_trainable_weights]
    return {"logits": logits, "loss": loss, "gradients": gradients, "statistics": statistics}, gates


def _is_relu(layer):
    is_activation = isinstance(layer, keras.layers.Activation)
    return isinstance(layer, keras.layers.ReLU) or (
        is_activation and layer.activation is keras.activations.relu
    )


def _is_pool(layer):
    return isinstance(layer, keras.layers.MaxPooling2D)


def _force(model, gates):
    def gated(layer, gate, x):
        if _is_pool(layer):
            return tf.gather(tf.reshape(x, [-1]), gate)
        constant = tf.stop_gradient(x)
        return type(layer).call(layer, constant) + tf.cast(gate, x.dtype) * (x - constant)

    for layer, gate in zip(
        [*filter(_is_relu, model.layers), *filter(_is_pool, model.layers)], gates, strict=True
    ):
        vars(layer)["call"] = functools.partial(gated, layer, gate)


def _build(make):
    model = make()
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0  # float64 would draw other numbers
    return model


def assert_as_accurate_as_stock(make, run):
    """`run(model, fused)` gives what `training_pass` does. Returns the converted model."""
    model = _build(make)
    with float64.reference():
        judge = _build(make)
    weights, errors = model.get_weights(), collections.defaultdict(list)
    for fused in (False, True):
        model.set_weights(weights), judge.set_weights(weights)
        results, gates = run(convert(model) if fused else model, fused)
        _force(judge, gates)
        for name, exact in run(judge, False)[0].items():
            actual, exact = (_flat(values) for values in (results[name], exact))
            errors[name].append(np.linalg.norm(actual - exact) / np.linalg.norm(exact))
    print({name: [f"{error:.1e}" for error in pair] for name, pair in errors.items()})
    # The loss is one number, so stock's error in it may be zero by luck.
    errors["loss"][0] = max(errors["loss"][0], errors["logits"][0])
    for name, (stock, ours) in errors.items():
        assert ours <= 3 * stock + 1e-6, name
    return model


def _flat(values):
    return np.concatenate([np.float64(v).ravel() for v in keras.tree.flatten(values)])


def assert_every_norm_is_native(model):
    norms = {x.name for x in model.layers if isinstance(x, keras.layers.BatchNormalization)}
    assert {row.layer for row in norm_rows(model) if row.route == "native"} == norms != set()
