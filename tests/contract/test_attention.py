"""Attention gives stock's results from one kernel, as a layer and written from ops."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, IS_OLDEST_ON_TORCH, assert_close, normal
from twins import assert_same_pass, nodes, padding, reasons, seeded, twins

from keras_fastnorm import report

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
QUERIES, KEYS, WIDTH = 53, 70, 6  # more than one block of queries, and than one panel of keys
X, MEMORY = normal((2, QUERIES, WIDTH)), normal((2, KEYS, WIDTH), 1)
SOME = np.random.default_rng(0).random((2, QUERIES, KEYS)) < 0.6
KINDS = {
    "multi-head": lambda **options: layers.MultiHeadAttention(2, 5, **options),
    "grouped": lambda **options: layers.GroupQueryAttention(3, 4, 2, **options),
}


def attending(layer, *inputs, **options):
    """A model of x, and of any further inputs for the layer's arguments of those names."""
    x = keras.Input((None, WIDTH))
    given = {
        name: keras.Input((None,) * (a.ndim - 2) + (a.shape[-1],), dtype=a.dtype.name)
        for name, a in inputs
    }
    y = layer(x, **{"value": x, **given}, **options)
    return keras.Model([x, *given.values()] if given else x, y)


def check(make, inputs, constants=(), **options):
    ours = assert_same_pass(make, inputs, constants, **options)
    assert nodes(ours, "attention"), report(ours)
    return nodes(ours, "attention")[0]


@pytest.mark.crossed
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_self_attention(kind, dropout, causal, traced):
    node = check(
        lambda: attending(KINDS[kind](dropout=dropout), use_causal_mask=causal), [X], traced=traced
    )
    assert ("causal=True" in node, "noise=" in node) == (causal, dropout > 0)
    assert "split=" in node  # one product makes the queries, the keys and the values


@pytest.mark.parametrize(("kind", "dropout"), [("multi-head", 0.3), ("grouped", 0.0)])
def test_cross_attention_with_a_mask_of_every_score(kind, dropout):
    given = ("value", MEMORY), ("attention_mask", SOME)
    check(lambda: attending(KINDS[kind](dropout=dropout, seed=3), *given), [X, MEMORY], [SOME])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_padding_and_a_causal_mask_stay_apart(dropout):
    def make():
        tokens = keras.Input((None,), dtype="int32")
        x = layers.LayerNormalization()(layers.Embedding(9, WIDTH, mask_zero=True)(tokens))
        x = KINDS["multi-head"](dropout=dropout)(x, x, use_causal_mask=True)
        return keras.Model(tokens, layers.GlobalAveragePooling1D()(layers.Dense(3)(x)))

    tokens = np.int32(padding([QUERIES, 4], QUERIES) * (1 + np.arange(QUERIES) % 8))
    ours = assert_same_pass(make, [], [tokens])
    assert "causal=True" in nodes(ours, "attention")[0]
    assert f"{QUERIES}, {QUERIES}]" not in "".join(report(ours).programs)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_query_that_sees_no_key(dropout):
    """Stock gives the mean of the values without dropout, and zeros with it."""
    mask = SOME.copy()
    mask[0, 2] = mask[1] = False
    given = ("value", MEMORY), ("attention_mask", mask)

    def make():
        return attending(KINDS["multi-head"](dropout=dropout), *given)

    if BACKEND == "torch" and not dropout:  # whose own gradient is not that of its output
        ours, stock = twins(make)
        assert_close(ours([X, MEMORY, mask]), stock([X, MEMORY, mask]))
        assert nodes(ours, "attention")
    else:
        check(make, [X, MEMORY], [mask])


def test_a_value_width_of_its_own_and_inference():
    check(
        lambda: attending(KINDS["multi-head"](value_dim=19, dropout=0.5)),
        [X],
        training=False,
        traced=False,
    )
    if BACKEND != "jax":  # where stock refuses it without dropout
        check(lambda: attending(KINDS["multi-head"](value_dim=19)), [X])


def test_scores_that_were_asked_for_are_returned():
    ours = assert_same_pass(
        lambda: attending(KINDS["multi-head"](dropout=0.2), return_attention_scores=True), [X]
    )
    assert "its attention scores are used elsewhere" in reasons(ours)


def test_attention_over_two_axes_is_stocks():
    def make():
        x = keras.Input((3, 4, WIDTH))
        return keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x))

    assert not nodes(assert_same_pass(make, [normal((2, 3, 4, WIDTH))]), "attention")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only it traces with unknown sizes")
@pytest.mark.parametrize("written", [False, True])
def test_lengths_that_are_unknown_while_tracing(written):
    import tensorflow as tf

    def make():
        return (
            of_form(with_transposes)
            if written
            else attending(KINDS["grouped"](dropout=0.3), use_causal_mask=True)
        )

    def traced(model):
        @tf.function(input_signature=[tf.TensorSpec((None, None, WIDTH))])
        def gradients(x):
            with tf.GradientTape() as tape:
                loss = tf.norm(model(x, training=True))
            weights = [w.value for w in model.trainable_weights]
            return loss, tape.gradient(loss, weights, unconnected_gradients="zero")

        return [gradients(x) for x in (X, MEMORY[:1, :1])]

    ours, stock = twins(make)
    assert_close(traced(ours), traced(stock), 2e-5)
    assert nodes(ours, "attention")


def test_a_mask_of_the_wrong_shape_is_an_error():
    ours, _ = twins(lambda: attending(KINDS["multi-head"](), ("attention_mask", SOME)))
    with pytest.raises(Exception, match=r"(?s)53.*70|70.*53"):
        ours([X, SOME])


# Attention as users write it. Each form takes a layer, and q, k and v as [batch, tokens, 4, 3].


def with_transposes(layer, q, k, v):
    q, k, v = [ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v)]
    count = ops.shape(q)[2]
    scores = q @ ops.swapaxes(k, -1, -2) / math.sqrt(3)
    causal = ops.cast(ops.tril(ops.ones((count, count))), "bool")
    weights = ops.softmax(ops.where(causal, scores, -1e9))
    y = ops.matmul(layer.dropout(weights), v)
    return ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (ops.shape(q)[0], count, 12))


def with_an_added_mask(layer, q, k, v):
    scores = ops.einsum("bthd,bshd->bhts", q, k) / ops.sqrt(ops.cast(3, q.dtype))
    scores += (1 - ops.tril(ops.ones((QUERIES, QUERIES)))) * -1e9
    return ops.einsum("bhts,bshd->bthd", ops.softmax(scores, axis=-1), v)


def with_a_learned_bias_and_temperature(layer, q, k, v):
    scores = layer.temperature[0] * ops.einsum("bthd,bshd->bhts", q, k) + layer.bias
    return ops.einsum("bshd,bhts->bhtd", v, ops.softmax(scores))


def with_a_mild_fill(layer, q, k, v):
    """The unseen keys still count, and some queries see none."""
    unseen = ops.convert_to_tensor(np.triu(np.ones((QUERIES, QUERIES), bool), -2))
    scores = ops.where(unseen, -3.0, ops.einsum("...thd,...shd->...hts", q, k) * np.sqrt(0.5))
    return ops.einsum("bhts,bshd->bthd", ops.softmax(scores), v)


def with_repeated_heads(layer, q, k, v):
    k, v = ops.repeat(k[:, :, :2], 2, axis=2), ops.repeat(v[:, :, :2], 2, axis=2)
    scores = ops.einsum("bquh,bkuh->buqk", q, k)
    weights = layer.softmax(scores, ops.convert_to_tensor(SOME[:, None, :, :QUERIES]))
    return ops.einsum("buqk,bkuh->bquh", ops.cast(weights, "float32"), v)


def with_an_axis_of_groups(layer, q, k, v):
    scores = ops.einsum("btkgh,bskh->bkgts", ops.reshape(q, (2, -1, 2, 2, 3)), k[:, :, :2])
    weights = layer.softmax(scores, mask=ops.convert_to_tensor(SOME[:, None, None, :, :QUERIES]))
    return ops.einsum("bkgts,bskh->btkgh", layer.dropout(weights), v[:, :, 2:])


def with_one_head(layer, q, k, v):
    scores = ops.matmul(q[:, :, 0], ops.transpose(k[:, :, 1], (0, 2, 1)))
    return ops.matmul(ops.softmax(scores), v[:, :, 2])


def with_weights_that_go_unread(layer, q, k, v):
    y, _ = _and_the_weights(q, k, v)
    return ops.cos(y)  # which ends the graph


def _and_the_weights(q, k, v):
    weights = ops.softmax(ops.einsum("bthd,bshd->bhts", q, k))
    return ops.einsum("bhts,bshd->bthd", weights, v), weights


def as_one_op(layer, q, k, v):
    if IS_OLDEST_ON_TORCH:
        pytest.skip("this Keras takes no bias")
    return ops.dot_product_attention(q, k, v, bias=layer.bias[None], scale=0.3)


def with_weights_that_are_kept(layer, q, k, v):
    y, weights = _and_the_weights(q, k, v)
    return ops.cos(y) * ops.max(weights)


def over_the_queries(layer, q, k, v):
    weights = ops.softmax(ops.einsum("bthd,bshd->bhts", q, k), axis=-2)
    return ops.einsum("bhts,bshd->bthd", weights, v)


class Written(layers.Layer):
    def __init__(self, form):
        super().__init__()
        self.form, self.softmax, self.dropout = form, layers.Softmax(), layers.Dropout(0.25)
        self.products = [layers.EinsumDense("btc,chd->bthd", (None, 4, 3)) for _ in "qkv"]
        self.temperature = self.add_weight((1,))
        self.bias = self.add_weight((4, QUERIES, QUERIES))

    def build(self, shape):
        for product in self.products:
            product.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.form(self, *[product(x) for product in self.products])


def of_form(form):
    x = keras.Input((None, WIDTH))
    return keras.Model(x, Written(form)(x))


@pytest.mark.parametrize(
    "form",
    [
        *(with_transposes, with_an_added_mask, with_a_learned_bias_and_temperature),
        *(with_a_mild_fill, with_repeated_heads, with_an_axis_of_groups, with_one_head),
        *(with_weights_that_go_unread, as_one_op),
    ],
)
def test_attention_written_from_ops(form):
    ours = assert_same_pass(lambda: of_form(form), [X])
    (row,) = (row for row in report(ours).layers if row.layer.startswith("written"))
    assert (row.route, row.fused_with) == ("native", ("attention",)), report(ours)


@pytest.mark.parametrize("form", [with_weights_that_are_kept, over_the_queries])
def test_what_only_looks_like_it_is_stocks(form):
    assert not nodes(assert_same_pass(lambda: of_form(form), [X]), "attention")


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its tapes are in its own tests")
def test_second_derivatives():
    def penalty(model):
        x = ops.convert_to_tensor(X[:, :9])
        if BACKEND == "jax":
            import jax

            def loss(x):
                with keras.StatelessScope():
                    return ops.sum(model(x, training=True) ** 2)

            return jax.jit(jax.grad(lambda x: ops.sum(jax.grad(loss)(x) ** 2)))(x)
        import torch

        x.requires_grad_()
        (dx,) = torch.autograd.grad((model(x, training=True) ** 2).sum(), x, create_graph=True)
        return torch.autograd.grad((dx**2).sum(), x)

    ours, stock = twins(lambda: attending(KINDS["grouped"](dropout=0.3), use_causal_mask=True))
    assert_close(seeded(penalty, ours), seeded(penalty, stock), 5e-5)
    assert nodes(ours, "attention")
