"""A large head runs in chunks with its loss, and gives stock's losses, metrics and weights."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, assert_close
from twins import nodes, padding, reasons, twins

from keras_fastnorm import report, revert

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
WORDS, WIDTH, TOKENS = 1100, 5, 7
RNG = np.random.default_rng(0)
X = np.int32(RNG.integers(1, WORDS, (3, TOKENS)) * padding([7, 2, 5], TOKENS))
WEIGHTS = RNG.random(X.shape, np.float32)
Loss = keras.losses.SparseCategoricalCrossentropy


def untied(activation=None, mask_zero=False):
    stack = [layers.Embedding(WORDS, WIDTH, mask_zero=mask_zero), layers.LayerNormalization()]
    return keras.Sequential(
        [keras.Input((TOKENS,), dtype="int32"), *stack, layers.Dense(WORDS, activation)]
    )


def tied():
    tokens, embedding = (
        keras.Input((TOKENS,), dtype="int32"),
        layers.ReversibleEmbedding(WORDS, WIDTH),
    )
    return keras.Model(tokens, embedding(layers.Dense(WIDTH)(embedding(tokens)), reverse=True))


class TiedByHand(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.bias = layers.Embedding(WORDS, WIDTH), self.add_weight((WORDS,))
        self(X)

    def call(self, tokens):
        return (
            ops.einsum("btd,vd->btv", self.embedding(tokens), self.embedding.embeddings) + self.bias
        )


def labels_for(model):
    """About half are the model's own guess, so that an accuracy tells something."""
    guess = ops.convert_to_numpy(ops.argmax(model(X), -1))
    return np.where(X % 2, guess, X[::-1]).astype("int32")


def assert_same_steps(make, loss, labels=lambda y: y, weights=None, **options):
    def run(model):
        metrics = {"metrics": ["accuracy"], "weighted_metrics": ["sparse_categorical_accuracy"]}
        model.compile(keras.optimizers.SGD(0.1), loss, **metrics | options)
        logs = [model.test_on_batch(X, y, weights), model.train_on_batch(X, y, weights)]
        return [np.float64(each) for each in logs], model.weights

    ours, stock = twins(make)
    y = labels(labels_for(stock))
    assert_close(run(ours), run(stock))
    return ours


def is_fused(model):
    return "loss: native, in chunks with the model's head" in report(model).notes


@pytest.mark.parametrize("make", [untied, tied, TiedByHand])
def test_each_kind_of_head(make):
    ours = assert_same_steps(make, Loss(from_logits=True), weights=WEIGHTS)
    assert is_fused(ours)
    assert f"{TOKENS}, {WORDS}]" not in "".join(report(ours).programs)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight", "none"])
def test_a_mask_with_ignored_labels_and_a_weight_for_each_sample(reduction):
    if (reduction, BACKEND) in (("none", "jax"), ("none", "torch")):
        pytest.skip("only TensorFlow differentiates a loss that is not a scalar")
    if BACKEND == "torch" and keras.__version__.startswith(("3.12", "3.15")):
        pytest.skip("this Keras' own loss can't broadcast the weights to a mask")
    loss = Loss(from_logits=True, ignore_class=-1, reduction=reduction)
    ours = assert_same_steps(
        lambda: untied(mask_zero=True), loss, lambda y: np.where(y % 3, y, -1), WEIGHTS[:, :1]
    )
    assert is_fused(ours)


def test_a_softmax_whose_loss_stock_may_clip():
    def make():
        model = untied("softmax")
        model.layers[-1].bias.trainable = False
        model.layers[-1].bias.assign(np.float32(np.arange(WORDS) % 5 * 6))
        return model

    loss = "sparse_categorical_crossentropy"
    assert is_fused(assert_same_steps(make, loss, lambda y: np.float32(y[..., None])))


def test_a_frozen_head_gets_no_gradient():
    def make():
        model = tied()
        model.layers[1].trainable = False
        return model

    (node,) = nodes(assert_same_steps(make, Loss(from_logits=True)), "head")
    assert "guesses=(True, False, False)" in node


def test_a_label_that_is_no_class():
    ours, _ = twins(untied)
    ours.compile("sgd", Loss(from_logits=True))
    if BACKEND != "tensorflow":  # JAX skips any such label, and PyTorch this one
        assert is_fused(assert_same_steps(untied, ours.loss, lambda y: np.where(y % 3, y, -100)))
    if BACKEND != "jax":
        with pytest.raises(
            Exception, match=f"below {WORDS}, the number of classes. Received: {WORDS}"
        ):
            ours.train_on_batch(X, np.full_like(X, WORDS))
        assert np.isfinite(ours.train_on_batch(X, X))


class Keeping(TiedByHand):
    def call(self, tokens):
        logits = super().call(tokens)
        self.add_loss(ops.mean(logits**2))
        return logits


class OwnMetrics(TiedByHand):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        assert y_pred.shape[-1] == WORDS
        return super().compute_metrics(x, y, y_pred, sample_weight)


def capped():
    model = untied()
    return keras.Model(model.inputs, ops.tanh(model.outputs[0]))


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (untied, {"metrics": ["sparse_top_k_categorical_accuracy"]}, "needs the logits"),
        (Keeping, {}, "a call that could not be captured"),
        (OwnMetrics, {}, "its own `compute_metrics`"),
        (capped, {}, "don't come straight from a dense layer"),
    ],
)
def test_whatever_else_needs_the_logits_gets_them(make, options, reason):
    assert reason in reasons(assert_same_steps(make, Loss(from_logits=True), **options))


def test_nothing_stays_changed_after_a_step(tmp_path):
    loss = Loss(from_logits=True)
    ours = assert_same_steps(untied, loss, run_eagerly=True)
    assert is_fused(ours), report(ours)
    assert ours.predict_on_batch(X).shape == (*X.shape, WORDS)
    logits = ours(X)
    assert_close(ours.compute_loss(X, X, logits), loss(X, logits))
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(*(np.float64(m.evaluate(X, X, verbose=0)) for m in (revert(ours), loaded)))
