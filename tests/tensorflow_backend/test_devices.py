"""Several devices, and what a GPU would ask of our graphs."""

import keras
import pytest
import tensorflow as tf
from keras import layers
from optimizer_table import RULES
from support import NormPair, assert_close, images, normal, route_of, run_python, set_up
from tf_support import count_ops

from keras_fastnorm import (
    FastNormCallback,
    FusedBatchNormalization,
    FusedOptimizer,
    hardware,
    report,
    setup,
)
from keras_fastnorm.ops import kernels
from keras_fastnorm.patching import half_precision


@pytest.fixture
def framework(monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, "framework")


def on_two_devices():
    x = keras.Input((8, 8, 3))
    with tf.device("CPU:0"):
        y = layers.ReLU()(layers.BatchNormalization()(layers.Dense(4, use_bias=False)(x)))
    with tf.device("CPU:1"):
        return keras.Model(x, layers.Dense(3)(layers.BatchNormalization()(y)))


def on_the_second():
    with tf.device("CPU:1"):
        stack = layers.BatchNormalization(), layers.DepthwiseConv2D(1), layers.Dense(3)
        return keras.Sequential([keras.Input((8, 8, 3)), *stack])


@pytest.mark.parametrize("make", [on_two_devices, on_the_second])
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"use_ema": True, "global_clipnorm": 0.5}, pytest.param({}, marks=pytest.mark.slow)],
    ids=["all", ""],
)
@pytest.mark.crossed
def test_weights_on_another_device(route, make, eager, options):
    def fitted(*callbacks):
        keras.utils.set_random_seed(0)
        model, x = make(), images()[0]
        model.compile(keras.optimizers.Adam(epsilon=0.01, **options), "mse", run_eagerly=eager)
        model.fit(x, x, batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model

    model = fitted(FastNormCallback(None))
    assert_close(model.weights, fitted().weights)
    if route != "portable" and not (eager and make is on_the_second):
        assert "on another device" in report(model).notes[-1]


def test_the_route_follows_the_variables():
    script = """
        import keras, numpy as np, tensorflow as tf
        import keras_fastnorm as fastnorm
        from keras import layers
        for first in (layers.BatchNormalization, lambda: layers.DepthwiseConv2D(1)):
            with tf.device("/device:XLA_CPU:0"):
                model = fastnorm.convert(keras.Sequential([keras.Input((2, 2, 3)), first()]))
            with tf.device("CPU:0"):
                x = tf.ones((2, 2, 2, 3))
            model(x, training=True)
            print(fastnorm.report(model).layers[0].route)
    """
    routes = run_python(script, TF_XLA_FLAGS="--tf_xla_enable_xla_devices").split()
    assert routes == ["framework", "stock"]


@RULES
def test_the_framework_route_compiles_nothing(framework, make):
    optimizer, variables = FusedOptimizer(make()), [keras.Variable(normal(3))]
    optimizer.build(variables)
    step = tf.function(lambda g: optimizer.apply([g], variables))
    graph = step.get_concrete_function(tf.TensorSpec([3])).graph.as_graph_def()
    assert "XlaMustCompile" not in str(graph)
    assert route_of(optimizer) == "framework"


@pytest.mark.parametrize(("training", "limit"), [(False, 65_535), (True, 880_801)])
@pytest.mark.parametrize("over", [0, 1])
def test_more_samples_than_cudnn_takes(framework, training, limit, over):
    pair, x = NormPair((None, 1)), normal((limit + over, 1))
    assert_close(*(call(x, training=training) for call in (pair.call_fused, pair.call_stock)), 1e-3)
    assert route_of(pair.fused) == ("portable" if over else "framework")


def traced(shape, **options):
    norm = FusedBatchNormalization(activation="relu", **options)
    norm.build(shape)
    function = tf.function(lambda x, r: norm(x, residual=r, training=True))
    return function.get_concrete_function(*[tf.TensorSpec(shape)] * 2).graph


@pytest.mark.parametrize(
    ("shape", "samples"),
    [((None, 8), 1), ((None, 5, 8), 1), ((None, None, None, 8), 1), ((None, 7, 7, 512), None)],
)
def test_an_unknown_batch_never_reaches_cudnn_if_it_could_be_too_large(framework, shape, samples):
    (op,) = (op for op in traced(shape).get_operations() if op.type == "FusedBatchNormV3")
    assert op.inputs[0].shape[0] == samples


def test_nothing_in_a_norm_sends_a_gpu_to_the_host(framework):
    graph = traced((None, 7, 7, 512))
    assert count_ops(graph.as_graph_def())["Neg"] == 1
    for op in graph.get_operations():
        assert op.type != "Neg" or op.inputs[0].dtype == tf.float32
        assert op.type != "Assert" or op.device == "/device:CPU:0"


def test_a_workspace_asked_for_too_late(framework):
    setup(None, conv_workspace_mb=64)
    FusedBatchNormalization()(normal((2, 3)))
    assert setup(None, conv_workspace_mb=64).notes == ()
    with pytest.warns(UserWarning, match="conv_workspace_mb can't change now"):
        setup(None, conv_workspace_mb=128)


def convolutional(*stack, **options):
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Dense(3)])
    model.compile("sgd", "mse", **options)
    return model


def test_a_workspace_asked_for_after_a_model_has_run(monkeypatch):
    model = convolutional(layers.Conv2D(2, 1))
    model.predict(images()[0], verbose=0)
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    with pytest.warns(UserWarning, match="conv_workspace_mb can't change now"):
        FastNormCallback(None, conv_workspace_mb=128).set_model(model)


@pytest.mark.parametrize("xla", [True, False])
def test_the_callbacks_line_says_what_xla_means_on_a_gpu(monkeypatch, capsys, xla):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    set_up(FastNormCallback(None), convolutional(layers.BatchNormalization(), jit_compile=xla))
    assert ("With jit_compile=False" in capsys.readouterr().err) == xla


@pytest.mark.parametrize(
    ("make", "flag", "dtype"),
    [
        (lambda: layers.Conv2D(16, 1), "avx512_bf16", "bfloat16"),
        (lambda: layers.Conv2D(16, 3), "avx512_bf16", "float32"),
        (lambda: layers.Conv2D(16, 3), "amx_bf16", "bfloat16"),
        (lambda: layers.DepthwiseConv2D(3), "amx_bf16", "float32"),
        (lambda: layers.SeparableConv2D(16, 3), "amx_bf16", "bfloat16"),
        (lambda: layers.Conv2D(3, 3, groups=3), "amx_bf16", "float32"),
    ],
)
def test_auto_keeps_float32_where_ours_gain_more(monkeypatch, capsys, make, flag, dtype):
    from keras_fastnorm.native import kernels as native
    from keras_fastnorm.native import trials

    monkeypatch.setattr(hardware, "best_precision", lambda model: "mixed_bfloat16")
    monkeypatch.setattr(hardware, "cpu_flags", lambda: {flag})
    monkeypatch.setattr(native, "slower_product", lambda *_: "")
    model = convolutional(make())
    set_up(FastNormCallback("auto"), model)
    assert (half_precision.state_of(model) is None) == (dtype == "float32")
    assert ("our convolutions need float32" in capsys.readouterr().err) == (dtype == "float32")
    # Our bfloat16 product makes no difference to which models are told to try "auto".
    monkeypatch.setattr(trials, "bfloat16_tile", lambda: "avx512_bf16")
    set_up(FastNormCallback(), convolutional(make()))
    assert ('Pass precision="auto"' in capsys.readouterr().err) == (dtype == "bfloat16")
