"""A subclassed `call` fuses as a Functional graph does, and its Python keeps its meaning."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import Norm, conv, twins
from support import (
    BACKEND,
    assert_close,
    forward_backward,
    norm_rows,
    normal,
    printed,
    run_python,
    to_numpy,
)

from keras_fastnorm import convert, report

X = normal((2, 4, 4, 4))
pytestmark = pytest.mark.usefixtures("native_for_any_shape")


class Unit(layers.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.other = conv(), Norm(name="norm"), Norm(name="other")
        self.gain, self.kept = 2.0, []
        for layer in (self.conv, self.norm, self.other):
            layer.build(X.shape)
        self.built = True

    def branch(self, x):
        return ops.silu(self.norm(self.conv(x)) + x)


class Plain(Unit):
    def call(self, x):
        return self.branch(x) * x


class InPlace(Unit):
    def call(self, x):
        y = self.norm(self.conv(x))
        y += x
        return keras.activations.silu(y)


class WithALoss(Unit):
    def call(self, x):
        y = self.branch(x)
        self.add_loss(ops.mean(y * y))
        return y + sum(self.losses)


class OnTraining(Unit):
    def call(self, x, training=False):
        y = self.branch(x)
        return self.other(y, training=False) if training else -y


class WithShapes(Unit):
    def call(self, x):
        y = self.branch(x)
        batch, height = ops.shape(y)[0], y.shape[1]
        return ops.reshape(y, (batch, height, -1)) / len(y.shape)


class WithACond(Unit):
    def call(self, x):
        y = self.branch(x)
        return ops.cond(ops.sum(y) > 0, lambda: y * 2, lambda: y - x)


class WithDropout(Unit):
    def __init__(self):
        super().__init__()
        self.dropouts = [layers.Dropout(0.5, seed=1), layers.Dropout(0.5, seed=2)]

    def call(self, x):
        y = self.branch(x)
        for dropout in self.dropouts:
            y = dropout(y) + dropout(x)
        return y


class ReadsStatistics(Unit):
    def call(self, x):
        y = self.branch(x)
        return y + ops.stop_gradient(self.norm.moving_mean)


class Recovers(Unit):
    def call(self, x):
        y = self.branch(x)
        try:
            y = self.other(y[..., :3])
        except Exception:
            y = y + 1
        return y


class SetsBetweenCalls(Unit):
    def call(self, x):
        self.other.epsilon = 0.5
        y = self.other(x)
        self.other.epsilon = 2.0
        return self.branch(y + self.other(x))


class Nested(Unit):
    """The add and the activation are outside the model that holds the norm."""

    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([keras.Input(X.shape[1:]), self.conv, self.norm])

    def call(self, x):
        return ops.silu(self.inner(x) + x)


CASES = [Plain, InPlace, WithALoss, OnTraining, WithShapes, WithACond, WithDropout]
CASES += [ReadsStatistics, Recovers, SetsBetweenCalls, Nested]


def row_of(model):
    return next(row for row in norm_rows(model) if row.layer == "norm")


@pytest.mark.parametrize("make", CASES)
@pytest.mark.parametrize("traced", {"tensorflow": [False, True]}.get(BACKEND, [True]))
def test_it_fuses_and_gives_stocks_results(make, traced):
    model, stock = twins(make)
    for training in (False, True):
        options = {"traced": traced, "training": training}
        assert_close(*(forward_backward(m, [X], **options) for m in (convert(model), stock)), 2e-5)
    assert row_of(model)[1:3] == ("native", ("add", "silu"))


class Stateful(Unit):
    def call(self, x):
        y = self.norm(self.conv(x))
        self.kept.append(y)
        return ops.relu(y * self.gain + random.random())


def test_eager_calls_draw_read_and_keep_as_stock_does():
    results = []
    ours, stock = twins(Stateful)
    for model in (convert(ours), stock):
        random.seed(0)
        outputs = [model(X), model(X)]
        model.gain = -1.0
        outputs.append(model(X))
        assert all(map(ops.is_tensor, model.kept))
        results.append([outputs, list(model.kept), np.float64(random.random())])
    assert_close(*results)
    assert np.abs(to_numpy(outputs[0] - outputs[1])).max() > 0.01


def test_the_report_names_the_line_that_ends_a_graph():
    model = convert(Stateful())
    model(X)
    assert "`self.kept.append(y)`" in printed(report(model))


def test_a_call_with_no_source_runs_as_stock_around_our_layers():
    names = {"Unit": Unit}
    exec("class Hidden(Unit):\n def call(self, x): return self.branch(x)", names)
    model, stock = twins(names["Hidden"])
    assert_close(*(forward_backward(m, [X], training=True) for m in (convert(model), stock)), 2e-5)
    assert row_of(model)[1:3] == ("native", ())
    assert "Hidden.call has no source file" in printed(report(model))


class WithTheFrameworksOwn(layers.Layer):
    def call(self, x):
        return x * len(str(x.device))

    def compute_output_shape(self, shape):
        return shape


def test_a_report_before_any_call_passes_over_code_that_needs_real_tensors():
    x = keras.Input(X.shape[1:])
    model = convert(keras.Model(x, layers.ReLU()(Norm(name="norm")(WithTheFrameworksOwn()(x)))))
    assert row_of(model)[1:3] == ("native", ("relu",))


def outer(x):
    return ops.relu(x)


class WithAHelperNamedOuter(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization(name="norm")

    def call(self, x):
        return outer(self.norm(x))


def test_a_helper_may_have_any_name():
    x, layer = normal((2, 3)), convert(WithAHelperNamedOuter())
    assert_close(layer(x, training=True), WithAHelperNamedOuter()(x, training=True))
    assert norm_rows(layer)[0].fused_with == ("relu",)


class Failing(Unit):
    def call(self, x):
        y = self.branch(x)
        raise KeyError(y.shape[-1])


def test_an_error_is_the_users_and_comes_after_the_work_before_it():
    model, stock = twins(Failing)
    for each in (convert(model), stock):
        with pytest.raises(KeyError, match="4"):
            each(X, training=True)
    assert_close(model.get_weights(), stock.get_weights())


def test_the_report_prints_the_program_that_ran():
    model = convert(Plain())
    model(X, training=True)
    program = report(model).programs[0]
    (line,) = (line for line in program.splitlines() if "= batch_norm(" in line)
    assert "silu" in line and line.endswith("# native")


class Measures(Unit):
    def call(self, x):
        y = self.norm(x)
        found = [
            *(y[:, 1:, ::2, 0].shape, y[..., None, :].shape, ops.split(y, [1], -1)[1].shape),
            *(ops.reshape(y, (-1, 8)).shape, ops.stack([y, y], 2).shape, ops.transpose(y).shape),
            *(ops.pad(y, [(0, 0), (1, 0), (0, 2), (0, 0)]).shape, ops.max(y, (1, 2), True).shape),
            *(ops.einsum("bhwc,bhvc->bwv", y, y).shape, ops.matmul(y, y[0]).shape),
            *(ops.squeeze(ops.expand_dims(y, 1), 1).shape, ops.sum(y, 0).shape, ops.mean(y).shape),
        ]
        dtypes = [(y * 2).dtype, (y / 2).dtype, ops.greater(y, 0).dtype, ops.cast(y, "int32").dtype]
        self.kept.append(repr([found, dtypes]))
        return y


def test_a_result_that_is_put_off_has_its_real_shape_and_dtype():
    model, stock = twins(Measures)
    convert(model)(X), stock(X)
    assert list(model.kept) == list(stock.kept)


@pytest.mark.skipif(BACKEND != "jax", reason="NNX is JAX's")
def test_under_nnx_the_gradients_are_stocks_and_the_report_says_why():
    script = """
        import jax, keras, numpy as np
        from flax import nnx
        from support import LOSS, assert_close, images, norm_rows, residual_network
        from keras_fastnorm import FastNormCallback, convert

        x, y = images(4)
        stock = residual_network(False)
        ours = convert(residual_network(False)), residual_network(True)
        slope = nnx.grad(lambda model: LOSS(y, model(x)), argnums=nnx.DiffState(0, nnx.Variable))
        norm = lambda model: sum(float((g * g).sum()) for g in jax.tree.leaves(slope(model)))
        assert norm(stock) > 0.01
        assert_close(list(map(norm, ours)), [norm(stock)] * 2)
        for model, callbacks in ((stock, []), (ours[0], [FastNormCallback("mixed_bfloat16")])):
            model.compile("sgd", LOSS)
            model.fit(x, y, callbacks=callbacks, verbose=0, shuffle=False)
        assert_close(ours[0].get_weights(), stock.get_weights())
        print(*(norm_rows(model)[0].reason for model in ours))
    """
    assert run_python(script, KERAS_NNX_ENABLED="true").count("NNX runs copies") == 2
