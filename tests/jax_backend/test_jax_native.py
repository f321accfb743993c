"""A trace with native kernels is right under every transformation, and on every platform."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers
from models import Norm, every_kernel, twins
from support import assert_close, normal, run_python

from keras_fastnorm import convert, report
from keras_fastnorm.backends.jax import binding
from keras_fastnorm.ops.activations import RELU
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.windows import Axis

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
X = normal((2, 4, 4, 2))
CALL = f"@{binding.TARGET}("


def network():
    inputs = keras.Input(X.shape[1:])
    x = layers.Activation("silu")(Norm()(inputs))
    x = Norm()(layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x))
    x = layers.ReLU()(layers.Add()([x, inputs]))
    return keras.Model(inputs, layers.Conv2D(3, 2, 2)(x))


def functions(training=True, make=network):
    """Ours and stock's, of the weights and the input; and those weights."""
    model, stock = twins(make)
    state = [v.value for v in stock.non_trainable_variables]
    pure = [
        lambda w, x, m=m: m.stateless_call(w, state, x, training=training)[0]
        for m in (convert(model), stock)
    ]
    return *pure, [v.value for v in stock.trainable_variables]


def gradient(f):
    return jax.grad(lambda w, x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(w, x))), (0, 1))


def tangent(f):
    return lambda *xs: jax.jvp(f, xs, jax.tree.map(jnp.cos, xs))[1]


def mapped(f):
    return lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, x * x]))


def scanned(f):
    return lambda w, x: jax.lax.scan(lambda c, x: (c, f(w, x)), 0, jnp.stack([x, x * x]))[1]


TRANSFORMS = {
    "grad of grad": lambda f: gradient(gradient(f)),
    "jvp": tangent,
    "jvp of grad": lambda f: tangent(gradient(f)),
    "grad of jvp of jit": lambda f: gradient(tangent(jax.jit(f))),
    "vmap of grad": lambda f: mapped(gradient(f)),
    "grad of vmap": lambda f: gradient(mapped(f)),
    "remat": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(scanned(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations(transform):
    *both, weights = functions()
    assert_close(*(jax.jit(transform(f))(weights, X) for f in both), 1e-4)


@pytest.mark.parametrize("name", ["jvp of grad", "grad of vmap"])
def test_transformations_of_every_kernel(name):
    *both, weights = functions(make=every_kernel)
    assert_close(*(jax.jit(TRANSFORMS[name](f))(weights, X) for f in both), 1e-4)


@pytest.mark.parametrize("name", ["remat", "scan"])
def test_these_stay_native(name):
    ours, _, weights = functions()
    text = jax.jit(TRANSFORMS[name](ours)).lower(weights, X).as_text()
    assert "conv_weight_gradient" in text and "stablehlo.convolution" not in text


def test_with_jit_disabled():
    *both, weights = functions(training=False)
    with jax.disable_jit():
        assert_close(*(f(weights, jnp.asarray(X)) for f in both))


def test_gradients_of_the_moving_statistics():
    def of_state(model):
        weights, state = model.trainable_variables, model.non_trainable_variables
        f = gradient(lambda s, x: model.stateless_call([v.value for v in weights], s, x)[0])
        return jax.jit(f)([v.value for v in state], X)

    model, stock = twins(network)
    assert_close(of_state(convert(model)), of_state(stock))


def test_one_trace_serves_every_platform_and_an_export():
    ours, stock, weights = functions()
    step = jax.jit(gradient(ours))
    traced = step.trace(weights, X)
    assert CALL in traced.lower().as_text()
    for platform in ("cuda", "tpu"):
        assert binding.TARGET not in traced.lower(lowering_platforms=(platform,)).as_text()
    exported = jax.export.export(step, platforms=["cpu", "cuda"])(weights, X)
    assert CALL not in exported.mlir_module()
    assert_close(exported.call(weights, X), jax.jit(gradient(stock))(weights, X))


def test_a_saved_model_holds_no_call_of_ours(tmp_path):
    model = convert(twins(network)[0])
    for name, signature in (("any", None), ("fixed", [keras.InputSpec("float32", X.shape)])):
        model.export(tmp_path / name, input_signature=signature, verbose=False)
    np.savez(tmp_path / "data.npz", x=X, y=model(X))
    script = """
        import sys, numpy as np, tensorflow as tf
        data = np.load(sys.argv[1] + "/data.npz")
        for name in ("any", "fixed"):
            loaded = tf.saved_model.load(f"{sys.argv[1]}/{name}")
            y = loaded.serve(data["x"])
            print(np.allclose(y, data["y"], atol=1e-5))
    """
    # TensorFlow's XLA aborts on a flag that only JAX's has.
    assert run_python(script, tmp_path, package=False, XLA_FLAGS="").split() == ["True", "True"]


def test_several_cpu_devices():
    script = """
        import jax, keras, keras_fastnorm as fastnorm
        from support import LOSS, assert_close, images, residual_network
        from jax.sharding import NamedSharding, PartitionSpec

        model, stock, (x, y) = residual_network(False), residual_network(False), images()
        mesh = jax.sharding.Mesh(jax.devices(), ["batch"])
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
        def call(m):
            groups = m.trainable_variables, m.non_trainable_variables
            state = [[v.value for v in group] for group in groups]
            return jax.jit(lambda x: m.stateless_call(*state, x, training=True))(sharded)
        assert_close(call(fastnorm.convert(model)), call(stock))

        keras.distribution.set_distribution(keras.distribution.DataParallel())
        models = residual_network(False), residual_network(False)
        for model, callbacks in zip(models, ([fastnorm.FastNormCallback(None)], [])):
            model.compile("sgd", LOSS)
            model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
        assert_close(*(model.weights for model in models))
        from support import norm_rows
        print(*norm_rows(models[0])[0][1::2], sep=": ")
    """
    printed = run_python(script, JAX_NUM_CPU_DEVICES="2")
    assert printed.strip() == "portable: it is distributed over several devices"


def test_on_a_gpu_nothing_is_native(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert {row.route for row in report(convert(network())).layers} == {"portable", "stock"}


NORM, ONES = BatchNorm(axis=1, epsilon=1e-3, activation=RELU, training=True), [jnp.ones(3)] * 4
CONV = Conv(layout="plain", axes=(Axis(3),) * 2, same=True)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (
            NORM.forward(jnp.ones((2, 3)), *ONES, jnp.ones((2, 4))),
            r"`residual`.*\(2, 3\).*\(2, 4\)",
        ),
        (NORM.forward(jnp.ones((2, 5)), *ONES), r"`mean`.*\(5,\).*\(3,\)"),
        (NORM.statistics(jnp.ones((2, 3), "int32"), ONES[0]), "`x` to be float32"),
        (NORM.forward(jnp.ones((2, 3)), *ONES[:2]), "at least 4 inputs"),
        (
            CONV.forward(jnp.ones((1, 4, 4, 3)), jnp.ones((3, 3, 2, 1)), *[None] * 6),
            r"\(1, 4, 4, 3\)",
        ),
        (
            CONV.forward(jnp.ones((1, 4, 4, 2)), jnp.ones((3, 3, 2, 1), "float16"), *[None] * 6),
            "float16",
        ),
    ],
)
def test_bad_operands_are_named(launch, words):
    assert not binding.problem()
    with pytest.raises((ValueError, RuntimeError), match=words):
        jax.block_until_ready(binding.run(launch))
