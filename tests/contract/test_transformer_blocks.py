"""RMS norms and gated units that are written from ops, and dense layers with LoRA or an add."""

import keras
import pytest
from keras import layers, ops
from support import BACKEND, assert_close, normal, route_of
from twins import assert_same_pass, nodes, twins

from keras_fastnorm import convert, report

X = normal((3, 40, 6))


class Formula(layers.Layer):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.scale = formula, self.add_weight((6,))

    def call(self, x):
        return self.formula(x, self.scale)


def as_llama(x, scale):
    x = ops.cast(x, "float32")
    variance = ops.mean(ops.power(x, 2), axis=-1, keepdims=True)
    x = x * ops.rsqrt(variance + 1e-2)
    return ops.cast(x * scale, "float32")


def as_gemma(x, scale):
    variance = ops.mean(ops.square(x), axis=-1, keepdims=True)
    return x * ops.reciprocal(ops.sqrt(variance + 1e-2)) * (1 + scale)


def by_division(x, scale):
    return scale * (x / ops.sqrt(0.5 + ops.mean(x**2, 2, keepdims=True)))


def with_no_scale(x, scale):
    return ops.rsqrt(ops.mean(x * x, [-1], keepdims=True) + 1e-2) * x + scale


def over_the_tokens(x, scale):
    return x * ops.rsqrt(ops.mean(x * x, 1, keepdims=True) + 1e-2) * scale


def with_a_second_use(x, scale):
    variance = ops.mean(x * x, -1, keepdims=True)
    return x * ops.rsqrt(variance + 1e-2) * scale + variance


def of_another_tensor(x, scale):
    return ops.tanh(x) * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 1e-2) * scale


def model_of(body, shape=X.shape[1:]):
    x = keras.Input(shape)
    return keras.Model(x, body(x))


@pytest.mark.parametrize("formula", [as_llama, as_gemma, by_division, with_no_scale])
def test_an_rms_norm(formula):
    ours = assert_same_pass(lambda: model_of(lambda x: Formula(formula)(x + ops.tanh(x))), [X])
    (row,) = report(ours).layers
    assert (row.route, sorted(row.fused_with)) == ("native", ["RMS norm", "add before"])


@pytest.mark.parametrize("formula", [over_the_tokens, with_a_second_use, of_another_tensor])
def test_what_only_looks_like_one_is_stocks(formula):
    assert not nodes(assert_same_pass(lambda: model_of(Formula(formula)), [X]), "sample_norm")


@pytest.mark.usefixtures("native_for_any_shape")
@pytest.mark.parametrize(("activation", "traced"), [(ops.silu, True), (ops.gelu, False)])
def test_a_gated_unit(activation, traced):
    def block(x):
        return x + layers.Dense(6)(layers.Dense(21)(x) * activation(layers.Dense(21)(x)))

    ours = assert_same_pass(lambda: model_of(block), [X], traced=traced)
    assert nodes(ours, "gate")
    assert ("add",) in [row.fused_with for row in report(ours).layers]


@pytest.mark.usefixtures("native_for_any_shape")
def test_lora_takes_no_gradient_of_the_whole_kernel():
    def make():
        stack = [
            layers.Dense(5, "gelu"),
            layers.EinsumDense("btc,chd->bthd", (None, 3, 4), bias_axes="hd"),
            layers.EinsumDense("bthd,hdc->btc", (None, 7)),
        ]
        model = keras.Sequential([keras.Input(X.shape[1:]), *stack])
        for layer, alpha in zip(stack, (None, 5, 1), strict=True):
            layer.enable_lora(2, alpha)
        return model

    ours = assert_same_pass(make, [X])
    assert [row.fused_with[-1:] for row in report(ours).layers] == [("LoRA",)] * 3
    assert len(nodes(ours, "conv")) == 9


@pytest.mark.usefixtures("native_for_any_shape")
def test_lora_that_is_turned_on_after_a_call():
    ours, stock = twins(lambda: model_of(layers.Dense(5)))
    for model in (ours, stock):
        model(X)
        model.layers[-1].enable_lora(2, a_initializer="ones", b_initializer="ones")
    assert_close(ours(X), stock(X))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only it traces with unknown sizes")
def test_an_unknown_size_does_not_count_as_one():
    import tensorflow as tf

    from keras_fastnorm.native import library

    model = convert(model_of(layers.Dense(5), (None, 6)))
    tf.function(lambda x: model(x, training=True)).get_concrete_function(
        tf.TensorSpec((None, None, 6))
    )
    has_product = library.require().isa in ("avx2", "avx512")
    assert route_of(model.layers[-1]) == ("native" if has_product else "stock")
