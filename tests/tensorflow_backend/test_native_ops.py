"""The compiled library, reached through its ops."""

import concurrent.futures
import importlib.util
import os
import subprocess
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import NormPair, assert_close, forward_backward, normal, route_of, run_python

from keras_fastnorm import notices
from keras_fastnorm.backends.tensorflow import binding, calls
from keras_fastnorm.graph import choices
from keras_fastnorm.native import library
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.base import Output, Upstream
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.windows import Axis

LIBRARY = library.require()
OPS = binding.ops()


def norm(axis=1, activation="relu"):
    return BatchNorm(axis=axis, epsilon=1e-3, training=True, activation=Activation(activation))


@pytest.fixture(params=LIBRARY.supported_isas)
def isa(request):
    LIBRARY.select_isa(request.param)
    yield
    LIBRARY.select_isa(LIBRARY.supported_isas[0])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(isa, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(rng.integers(2, top)) for top in rng.permutation([5, 40, 1100]))
    activation = rng.choice(["linear", "silu"])  # no kinks
    pair = NormPair(shape, str(activation), axis=int(rng.integers(3)))
    pair.check(normal(shape, seed), normal(shape, seed + 1), tolerance=2e-5)
    assert route_of(pair.fused) == "native"


@pytest.mark.parametrize("axis", [-1, 1])
def test_same_bits_on_any_thread_count(axis):
    x, before, results = normal((8, 24, 50, 70)), LIBRARY.threads, []
    x[..., 0] *= 1e-39  # denormals
    try:
        for threads in (1, 2, 7, 7):
            LIBRARY.set_threads(threads)
            layer = NormPair(x.shape, "relu", axis=axis).fused
            results.append(forward_backward(layer, [x], training=True))
    finally:
        LIBRARY.set_threads(before)
    for result in results[1:]:
        assert_close(result, results[0], 0)


@pytest.mark.parametrize(("shape", "axis"), [((16, 32768, 16), -1), ((16, 2, 262144), 1)])
def test_outputs_large_enough_to_bypass_the_cache(shape, axis):
    """Sixteen copies of one sample have its statistics, and so its outputs and input gradients."""
    layer, results = NormPair(shape, "relu", axis=axis).fused, []
    for copies in (1, 16):
        x, residual, dy = (tf.tile(normal((1, *shape[1:]), i), [copies, 1, 1]) for i in range(3))
        with tf.GradientTape() as tape:
            tape.watch([x, residual])
            y = layer(x, residual=residual, training=True)
        results.append([y, *tape.gradient(y, [x, residual], dy)])
    assert_close(results[1], [tf.tile(t, [16, 1, 1]) for t in results[0]])


def test_concurrent_ops():
    x = tf.constant(normal((4096, 64)))
    launch = norm().statistics(x, x[0])
    expected = calls.run(launch)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda _: calls.run(launch), range(100)):
            assert_close(result, expected, 0)


def test_earlier_reads_and_inputs_are_unchanged():
    pair, x = NormPair((8, 4), "relu"), tf.constant(normal((8, 4)))
    earlier = pair.fused.moving_mean.value.read_value()
    expected = earlier.numpy().copy()
    forward_backward(pair.fused, [x], training=True)
    assert_close([earlier, x], [expected, normal((8, 4))], 0)
    assert (pair.fused.moving_mean.numpy() != expected).all()


X, C, WRONG = tf.ones((2, 3)), tf.ones(3), tf.ones(4)


def apply(vectors=(C,) * 4, residual=None, **changes):
    return calls.run(norm(**changes).forward(X, *vectors, residual))


def gradient(dy=X, saved=None):
    up = Upstream(dy, None, X.shape, [True] * 6)
    return norm().backward(calls.run, [X, C, C, C, C, saved], up)


def moving(mean):
    variance = tf.Variable(C)
    return OPS.fast_norm_move(mean.handle, variance.handle, C, C, keep=1, rate=0)


def convolve(x, layout="plain", bias=None, **changes):
    op = Conv(layout=layout, axes=(Axis(3),) * 2)
    return calls.run(op.forward(x, tf.ones((3, 3, 3, 1)), bias, *[None] * 5)._replace(**changes))


IMAGE = tf.ones((1, 4, 4, 3))
WEIGHTS, VELOCITY, TOO_LONG = tf.Variable(C), tf.Variable(C), tf.Variable(WRONG)


def update(**changes):
    operands = {"variables": [WEIGHTS.handle], "state": [VELOCITY.handle], "gradients": [C]}
    operands |= dict.fromkeys(["learning_rate", "loss_scale", "weight_decay", "clip"], 1.0)
    operands |= {"coefficients": [0.9], "other_squares": 0.0, "due": True, "rule": "momentum"}
    operands |= {"decays": "0", "clipping": "none", "accumulation_steps": 1}
    operands |= {"indices": [], "sparse": ""}
    return OPS.fast_norm_update(**operands | changes)


def never_assigned():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3], shared_name="never_assigned")
    return moving(types.SimpleNamespace(handle=handle))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: apply((WRONG, C, C, C)), r"`mean`.*\(3,\).*\(4,\)"),
        (lambda: apply((C, C, C, X)), r"`beta`.*\(3,\).*\(2, 3\)"),
        (lambda: apply(residual=tf.ones((3, 2))), r"`residual`.*\(2, 3\).*\(3, 2\)"),
        (lambda: apply(axis=2), r"Axis 2.*\(2, 3\)"),
        (lambda: apply(activation="tanh"), "tanh"),
        (lambda: gradient(dy=C), r"`dy`.*\(2, 3\).*\(3,\)"),
        (lambda: gradient(saved=C), r"`saved`.*\(2, 3\).*\(3,\)"),
        (lambda: calls.run(norm(0).statistics(tf.constant(1.0), C)), r"Axis 0.*\(\)"),
        (lambda: moving(tf.Variable(WRONG)), r"`moving_mean`.*\(3,\).*\(4,\)"),
        (lambda: moving(tf.Variable([1, 2, 3])), "float32"),
        (never_assigned, "variable"),
        (lambda: convolve(IMAGE[..., :2]), r"\(1, 4, 4, 2\), \(3, 3, 3, 1\)"),
        (lambda: convolve(IMAGE[..., :2], "depthwise"), r"\(1, 4, 4, 2\), \(3, 3, 3, 1\)"),
        (lambda: convolve(IMAGE, bias=C), r"`bias`.*\(1,\).*\(3,\)"),
        (lambda: convolve(IMAGE[:, :1]), "negative size"),
        (lambda: convolve(IMAGE, outputs=(Output((2, 3)),)), r"rank.*\(2, 3\)"),
        (lambda: convolve(IMAGE, outputs=(Output((2**40, 2**40)),)), "too large"),
        (lambda: convolve(IMAGE, name="softmax"), "softmax"),
        (lambda: update(sparse="1"), "indices"),
        (lambda: update(sparse="1", indices=[[0, 1, 3]]), "out of range: 3"),
        (lambda: update(state=[TOO_LONG.handle]), r"`state`.*\(3,\).*\(4,\)"),
        (lambda: update(gradients=[X]), r"`gradient`.*\(3,\).*\(2, 3\)"),
        (lambda: update(state=[]), "1 state variables. Received: 0"),
        (lambda: update(coefficients=[]), "1 coefficients. Received: 0"),
        (lambda: update(learning_rate=C), r"`learning_rate`.*\(3,\)"),
        (lambda: update(rule="ftrl"), "ftrl"),
    ],
)
def test_bad_operands(call, message):
    with pytest.raises(tf.errors.OpError, match=message):
        call()


def test_without_onednn_large_outputs_share_an_arena():
    script = """
        import keras, numpy as np, keras_fastnorm
        from keras_fastnorm.backends import BACKEND
        layer = keras_fastnorm.convert(keras.layers.LayerNormalization())
        inputs = [np.random.rand(rows, 512).astype("float32") for rows in (100, 700, 300)]
        kept = [layer(x) for x in inputs]
        address = np.asarray(memoryview(kept.pop(1))).ctypes.data
        kept.insert(1, layer(inputs[1]))
        print(np.asarray(memoryview(kept[1])).ctypes.data == address, address % 4096)
        layer(inputs[0]), BACKEND.devices.release()
        for x, y in zip(inputs, kept):
            np.testing.assert_allclose(y, type(layer).call(layer, x), atol=1e-5)
    """
    assert run_python(script, TF_ENABLE_ONEDNN_OPTS="0").split() == ["True", "0"]


def test_our_prototypes_match_the_installed_headers():
    source = """
        #include "tensorflow/c/kernels_experimental.h"
        #include "tensorflow/c/ops.h"
        #define FASTNORM_HAVE_TF_HEADERS
        #include "bindings/tensorflow/tf_api.h"
        namespace tf = fastnorm::tf;
        static_assert(tf::kFloat == TF_FLOAT && tf::kHalf == TF_HALF && tf::kUint8 == TF_UINT8);
        static_assert(tf::kBFloat16 == TF_BFLOAT16 && tf::kOk == TF_OK);
        static_assert(tf::kInvalidArgument == TF_INVALID_ARGUMENT && tf::kInternal == TF_INTERNAL);
        static_assert(tf::kResourceExhausted == TF_RESOURCE_EXHAUSTED);
        static_assert(tf::kFailedPrecondition == TF_FAILED_PRECONDITION);
    """
    ours = Path(__file__).parents[2] / "keras_fastnorm" / "csrc"
    command = [os.getenv("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-", f"-I{ours}"]
    command += ["-isystem", tf.sysconfig.get_include()]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_threads_follow_tensorflows_setting():
    script = """
        import tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(1)
        from keras_fastnorm.native import library
        from keras_fastnorm.backends.tensorflow import binding
        binding.ops()
        print(library.require().threads)
    """
    assert run_python(script).strip() == "1"


def test_without_the_library_it_falls_back_and_says_so_once(monkeypatch):
    monkeypatch.setattr(library, "_outcome", None)
    monkeypatch.setattr(library, "_FILE", "absent.so")
    monkeypatch.setattr(notices, "_warned", set())
    pair = NormPair((8, 4), "relu")
    with pytest.warns(UserWarning, match="compiled library is missing") as caught:
        for _ in range(2):
            pair.check(normal((8, 4)))
    assert len(caught) == 1
    assert choices.last(pair.fused).route == (
        "framework",
        "the compiled library is missing",
    )
    monkeypatch.setenv("KERAS_FASTNORM_ROUTE", "native")
    with pytest.raises(RuntimeError, match="compiled library is missing"):
        pair.call_fused(normal((8, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [-1, 1])
def test_more_than_two_billion_elements(axis):
    """Needs 14 GiB. Only the last sample is not zero, and it lies past index 2^31."""
    samples, rest = 2049, (1024, 1024)
    last = tf.ones((1, *rest), tf.bfloat16)
    x = tf.concat([tf.zeros((samples - 1, *rest), tf.bfloat16), last], 0)
    layer = NormPair((None, *rest), axis=axis, momentum=0, dtype="mixed_bfloat16").fused
    with tf.GradientTape() as tape:
        y = layer(x, training=True)
    dgamma, dbeta = tape.gradient(y, layer.trainable_weights, output_gradients=x)
    mean = 1 / samples
    unit = (1 - mean) / np.sqrt(mean * (1 - mean) + layer.epsilon)
    assert_close(layer.moving_mean * samples, np.ones(1024))
    assert_close([dgamma, dbeta], [np.full(1024, 1024 * unit), np.full(1024, 1024.0)])
    expected = layer.gamma.numpy() * unit + layer.beta.numpy()
    row = y[-1, -1] if axis == -1 else y[-1, :, -1]
    assert_close(keras.ops.cast(row, "float32"), expected, 2.0**-8)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs a second LLVM")
def test_triton_can_be_imported_after_our_ops():
    script = """
        from keras_fastnorm.backends.tensorflow import binding
        binding.ops()
        import triton
        print(triton.__name__)
    """
    assert run_python(script).strip() == "triton"
