"""Float16 loses no gradient, batch, update or state, whatever the step's code is."""

import warnings

import keras
import numpy as np
import pytest
from half_precision_support import dense, fit
from keras import layers, ops
from keras.optimizers import SGD, LossScaleOptimizer
from support import BACKEND, assert_close, in_half, normal, printed, run_python

from keras_fastnorm import FastNormCallback, backends, report
from keras_fastnorm.patching import transaction

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
Norm = layers.BatchNormalization
OVERFLOWED = "own precision, since values overflowed float16.*Normalize the inputs"


@pytest.fixture(params=["auto", "mixed_float16"])
def float16(request, old_tensor_cores):
    return FastNormCallback(request.param)


def network(cls=keras.Sequential):
    keras.utils.set_random_seed(0)
    return cls([keras.Input((3,)), Norm(), dense("hidden"), dense("out", 1)])


def assert_learns_as_stock(make, x, y, callback=None, optimizer=lambda: SGD(0.05), **options):
    """Compares what the steps have added to the weights. Returns our model."""
    changes = []
    for callbacks in ([], [callback or FastNormCallback("mixed_float16")]):
        model = make()
        before = model.get_weights()
        fit(model, x, y, *callbacks, optimizer=optimizer(), **options)
        changes.append([new - old for new, old in zip(model.get_weights(), before, strict=True)])
    for stock, ours in zip(*changes, strict=True):
        np.testing.assert_allclose(ours, stock, atol=0.02 * np.abs(stock).max() + 1e-6)
    assert np.abs(changes[0][-2]).max() > 1e-4
    return model


def tiny_loss(y, predicted):
    return 1e-8 * ops.square(y - predicted)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(1e7),
        lambda: SGD(1e7, loss_scale_factor=2.0**16),
        lambda: LossScaleOptimizer(SGD(1e7)),
    ],
    ids=["plain", "a fixed scale", "a scaler"],
)
def test_small_gradients_survive(optimizer):
    x = normal((16, 3))
    model = assert_learns_as_stock(network, x, x[:, :1], optimizer=optimizer, loss=tiny_loss)
    assert in_half(model) == {"hidden"}


def own_step(model, data, clips=False):
    """As tutorials write it. With `clips` it scales the loss, as Keras' guide does."""
    x, y = data

    def loss_of():
        loss = model.compute_loss(x, y, model(x, training=True))
        return model.optimizer.scale_loss(loss) if clips else loss

    if BACKEND == "torch":
        model.zero_grad()
        loss = loss_of()
        loss.backward()
        gradients = [w.value.grad for w in model.trainable_weights]
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of()
        gradients = tape.gradient(loss, model.trainable_weights)
    gradients = [ops.clip(g, -0.5, 0.5) for g in gradients] if clips else gradients
    model.optimizer.apply(gradients, model.trainable_weights)
    return {"loss": loss}


def with_a_step_on_the_object():
    model = network()
    model.train_step = lambda data: own_step(model, data)
    return model


class Branching(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) if len(data) > 3 else own_step(self, data)


class Clipping(keras.Sequential):
    def train_step(self, data):
        return own_step(self, data, clips=True)


class OwnLoss(keras.Sequential):
    def compute_loss_and_updates(self, trainable, others, metrics, x, y, *args, **kwargs):
        predicted, others = self.stateless_call(trainable, others, x, training=True)
        loss = ops.mean(ops.square(y - predicted))
        return loss, (loss, predicted, others, metrics)


STEPS = (
    {"its own loss": lambda: network(OwnLoss)}
    if BACKEND == "jax"
    else {
        "on the object": with_a_step_on_the_object,
        "a branch": lambda: network(Branching),
        "clipping by hand": lambda: network(Clipping),
    }
)


@pytest.mark.parametrize("case", STEPS)
def test_a_step_of_the_users_own_learns_as_stock(case):
    x = normal((32, 3))
    model = assert_learns_as_stock(STEPS[case], x, x[:, :1], epochs=2)
    assert in_half(model) == {"hidden"}


@pytest.mark.parametrize("own_scaler", [False, True])
def test_a_step_whose_gradients_overflow_is_not_lost(float16, own_scaler):
    def optimizer():
        return LossScaleOptimizer(SGD(1e-4), 16.0) if own_scaler else SGD(1e-4)

    x = normal((16, 3))
    model = assert_learns_as_stock(network, x, 1e5 * x[:, :1], float16, optimizer, epochs=1)
    assert int(model.optimizer.iterations.numpy()) == 1
    model = network()
    fit(model, x, 1000 + x[:, :1], float16, epochs=10)
    assert (int(model.optimizer.iterations.numpy()), in_half(model)) == (10, {"hidden"})


def overflowing(start, cls=keras.Sequential):
    """Its second layer's output passes 65504 once the inputs have grown."""
    keras.utils.set_random_seed(0)
    large = {"kernel_initializer": keras.initializers.Constant(20)}
    stack = dense("a", **large), dense("b", **large), Norm(), dense("c"), dense("out", 1)
    x = normal((96, 3), deviation=0.1)
    x[start * 16 :] *= 1e4
    return cls([keras.Input((3,)), *stack]), x, normal((96, 1))


@pytest.mark.parametrize(
    ("steps", "start", "convert"), [(1, 0, True), (1, 4, False), (2, 0, False), (2, 4, True)]
)
def test_after_an_overflow_it_goes_on_in_float32(old_tensor_cores, steps, start, convert):
    if BACKEND == "torch":
        steps = 1
    model, x, y = overflowing(start)
    callbacks = FastNormCallback("auto", convert=convert), keras.callbacks.TerminateOnNaN()
    with pytest.warns(UserWarning, match=OVERFLOWED) as caught:
        losses = fit(model, x, y, *callbacks, epochs=3, steps_per_execution=steps)
    assert sum("overflowed" in str(w.message) for w in caught) == 1
    assert len(losses) == 3
    assert all(np.isfinite(a).all() for a in (losses, *model.get_weights()))
    assert int(model.optimizer.iterations.numpy()) == 18
    assert "values overflowed float16" in printed(report(model))
    fit(model, x, y, FastNormCallback("auto"))
    assert not in_half(model)


def test_an_overflow_leaves_a_recurrent_state_whole(float16):
    class Look(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            ran.append(in_half(model))

    ones = {"kernel_initializer": "ones"}
    stack = [layers.Conv2D(2, 1, **ones), layers.Conv2D(2, 1, name="inner", **ones)]
    stack += [layers.Reshape((4, 2)), layers.LSTM(2, stateful=True), dense("out", 1)]
    model, ran = keras.Sequential([keras.Input((2, 2, 1), batch_size=2), *stack]), []
    x = normal((16, 2, 2, 1))
    fit(model, x, x[:, 0, 0], float16, Look(), batch_size=2)
    x[10, 0, 0] = 65535
    with pytest.warns(UserWarning, match=OVERFLOWED):
        model.fit(x, normal((16, 1)), 2, shuffle=False, verbose=0, callbacks=[float16])
    assert ran == [{"inner"}]
    assert all(np.isfinite(v.numpy()).all() for v in (*model.variables, *model.optimizer.variables))
    assert int(model.optimizer.iterations.numpy()) == 16


@pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own decorator")
def test_an_overflow_in_a_traced_step_of_the_users(float16):
    import tensorflow as tf

    class Traced(keras.Sequential):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    model, x, y = overflowing(2, Traced)
    with pytest.warns(UserWarning, match=OVERFLOWED):
        losses = fit(model, x, y, float16, epochs=2)
    assert all(np.isfinite(a).all() for a in (losses, *model.get_weights()))
    assert int(model.optimizer.iterations.numpy()) == 12


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only there does a trace outlive freezing")
def test_a_critic_that_was_traced_and_then_frozen_goes_on_learning(float16):
    critic, x, y = overflowing(start=1)
    fit(critic, x[:16], y[:16], float16)
    assert in_half(critic)
    critic.trainable = False
    with pytest.warns(UserWarning, match=OVERFLOWED):
        critic.train_on_batch(x[16:32], y[16:32])
    before = critic.layers[-1].kernel.numpy()
    critic.train_on_batch(x[16:32], y[16:32])
    assert (critic.layers[-1].kernel.numpy() != before).all()
    assert not critic.trainable and not critic.trainable_weights


def test_a_prediction_that_overflows_is_made_again():
    model, x, _ = overflowing(start=3)
    with pytest.warns(UserWarning, match=OVERFLOWED):
        found = model.predict(x, 16, verbose=0, callbacks=[FastNormCallback("mixed_float16")])
    assert_close(found, model(x), 1e-3)


def test_a_nan_in_the_data_is_not_blamed_on_float16(float16):
    x = normal((16, 3))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*overflowed")
        assert np.isnan(fit(network(), x, x[:, :1] * np.nan, float16))


def test_workers_never_decide_by_their_own_loss(float16, monkeypatch):
    """They would part ways. Their weights are the same."""
    monkeypatch.setattr(backends.BACKEND.devices, "spans_processes", lambda model: True)
    model, x, y = overflowing(start=2)
    with pytest.warns(UserWarning, match=OVERFLOWED):
        fit(model, x, y, float16)
    assert all(np.isfinite(w).all() for w in model.get_weights())
    assert int(model.optimizer.iterations.numpy()) == 6


@pytest.mark.skipif(BACKEND != "jax", reason="there a step is made for its variables' shardings")
def test_going_back_to_float32_under_data_parallel():
    script = """
        import keras, numpy as np
        from contract.test_float16 import FastNormCallback, fit, in_half, overflowing
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model, x, y = overflowing(start=2)
        losses = fit(model, x, y, FastNormCallback("mixed_float16"))
        print(np.isfinite(losses).all(), len(in_half(model)), int(model.optimizer.iterations))
    """
    printed = run_python(script, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed.split() == ["True", "0", "6"]


@pytest.mark.skipif(BACKEND != "jax", reason="there the thread that waits also loads")
def test_the_next_batch_is_loaded_before_a_step_is_waited_for(monkeypatch):
    from keras_fastnorm.compat import step_api

    model, x, events = network(), normal((16, 3)), []
    fit(model, x, x[:, :1], FastNormCallback("mixed_float16"))
    run_step, is_finite = step_api.run_step, transaction.is_finite
    monkeypatch.setattr(step_api, "run_step", lambda *a: [run_step(*a), events.append("step")][0])
    monkeypatch.setattr(transaction, "is_finite", lambda y: events.append("wait") or is_finite(y))

    def batches():
        for _ in range(12):
            events.append("load")
            yield x, x[:, :1]

    model.fit(batches(), verbose=0, shuffle=False)
    assert " ".join(events).count("step load wait") >= 6
    assert (int(model.optimizer.iterations.numpy()), in_half(model)) == (13, {"hidden"})
