import math
import random
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers
from support import BACKEND, normal, run_python

from keras_fastnorm import FusedOptimizer, backends, cgroups, find_batch_size
from keras_fastnorm.tools.batch_size import memory, size_search

X, Y = normal((3, 5)), normal((3, 2), 1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="a feature of TensorFlow")


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    """Has no config, so its optimizer can't be copied through one."""

    def __call__(self, step):
        return 0.01 * (keras.ops.cast(step, "float32") + 1)


def small_model(optimizer="sgd", cls=keras.Model):
    keras.utils.set_random_seed(1)
    inputs = keras.Input((5,))
    x = layers.Dropout(0.5)(layers.BatchNormalization()(layers.Dense(4)(inputs)))
    model = cls(inputs, layers.Dense(2)(x))
    model.compile(optimizer, loss="mse", metrics=["mae"])
    return model


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def exhaustion():
    if BACKEND == "torch":
        import torch

        return torch.cuda.OutOfMemoryError("CUDA out of memory.")
    if BACKEND == "jax":
        import jax

        return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    import tensorflow as tf

    return tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


@pytest.fixture
def gpu(monkeypatch):
    """Makes a model's steps fail beyond a size, after they have spoiled its weights."""

    def attach(model, capacity, error=exhaustion):
        sizes = []

        def step(_, x, y, sample_weight):
            sizes.append(len(x))
            assert all(np.isfinite(keras.ops.convert_to_numpy(w)).all() for w in model.weights)
            if len(x) > capacity:
                model.weights[0].assign(np.full(model.weights[0].shape, np.nan))
                if BACKEND == "jax":
                    model.weights[1].value.delete()  # a step is given its state's buffers
                raise error()

        monkeypatch.setattr(backends.BACKEND.devices, "on_gpu", lambda _: True)
        monkeypatch.setattr(memory, "release", lambda: None)
        monkeypatch.setattr(type(model), "train_on_batch", step)
        return sizes

    return attach


def test_a_trained_model_is_left_as_it_was():
    model = small_model(keras.optimizers.Adam(use_ema=True))
    model.train_on_batch(X, Y)
    before, step = state_of(model), model.train_function
    randomness = random.getstate(), np.random.get_state()
    size = find_batch_size(model, X, Y, max_batch_size=np.int64(2))
    assert size == 2 and type(size) is int
    np.testing.assert_equal(state_of(model), before)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), randomness)
    assert model.train_function is step


def test_an_unbuilt_optimizer_stays_so_and_trains_as_if_nothing_had_happened():
    def make():
        inner = FusedOptimizer(keras.optimizers.SGD(Warmup(), momentum=0.9))
        return small_model(keras.optimizers.LossScaleOptimizer(inner))

    untouched = make()
    count = len(untouched.optimizer.variables)
    losses = [untouched.train_on_batch(X, Y) for _ in range(2)]
    searched = make()
    find_batch_size(searched, X, Y, max_batch_size=1)
    assert not searched.optimizer.built and not searched.optimizer.inner_optimizer.built
    assert len(searched.optimizer.variables) == count
    assert [searched.train_on_batch(X, Y) for _ in range(2)] == losses
    np.testing.assert_equal(state_of(searched), state_of(untouched))


def test_nested_samples_and_an_unbuilt_model():
    class TwoInputs(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = layers.Embedding(4, 5)
            self.dense = layers.Dense(2, kernel_initializer="ones")

        def call(self, inputs):
            return self.dense(inputs["values"] + self.embed(inputs["ids"]))

    model = TwoInputs()
    model.compile("sgd", loss="mse")
    x = {"values": np.float64(X), "ids": keras.ops.arange(3)}
    assert find_batch_size(model, x, Y, max_batch_size=5) == 5
    np.testing.assert_array_equal(model.dense.kernel.numpy(), np.ones((5, 2)))


@pytest.mark.skipif(BACKEND == "jax", reason="JAX refuses unseeded random ops in a step")
def test_the_global_seed_is_left_as_it_was():
    def draw(search):
        keras.utils.set_random_seed(5)
        noise = layers.Lambda(lambda x: x + keras.random.normal((2,)), output_shape=(2,))
        model = keras.Sequential([keras.Input((5,)), layers.Dense(2), noise])
        model.compile("sgd", loss="mse")
        keras.random.normal(())
        if search:
            find_batch_size(model, X, Y, max_batch_size=1)
        return float(keras.random.normal(()))

    assert draw(search=True) == draw(search=False)


@pytest.mark.parametrize("capacity", [1, 2, 37, 1000])
def test_on_a_gpu_it_finds_the_edge_and_keeps_a_margin(gpu, capacity):
    model = small_model()
    before, sizes = model.get_weights(), gpu(model, capacity)
    size = find_batch_size(model, X, Y)
    assert max(1, int(0.85 * capacity)) <= size <= max(1, 0.9 * capacity)
    assert size in sizes
    np.testing.assert_equal(model.get_weights(), before)


def test_on_a_gpu_the_cap_gets_its_margin_too(gpu):
    model = small_model()
    gpu(model, 100)
    assert find_batch_size(model, X, Y, max_batch_size=50) == 50
    assert 85 <= find_batch_size(model, X, Y, max_batch_size=99) <= 90


def test_on_a_gpu_the_limit_is_of_its_memory(gpu, monkeypatch):
    model = small_model()
    sizes = gpu(model, 1000)
    monkeypatch.setattr(
        backends.BACKEND.devices, "peak_during", lambda work: work() or 10 + sizes[-1]
    )
    assert 70 <= find_batch_size(model, X, Y, memory_limit_mb=110) <= 90


@pytest.mark.parametrize(
    ("capacity", "error", "raised", "message"),
    [
        (0, exhaustion, MemoryError, "Not even one sample fits: the GPU ran out"),
        (4, lambda: RuntimeError("a bug"), RuntimeError, "a bug"),
        (4, KeyboardInterrupt, KeyboardInterrupt, None),
    ],
)
def test_an_error_leaves_the_model_as_it_was(gpu, capacity, error, raised, message):
    model = small_model()
    before = model.get_weights()
    gpu(model, capacity, error)
    with pytest.raises(raised, match=message):
        find_batch_size(model, X, Y)
    np.testing.assert_equal(model.get_weights(), before)
    assert not model.optimizer.built


def test_a_limit_below_one_sample():
    with pytest.raises(MemoryError, match=r"Not even one sample fits: .* of 10 MiB allowed"):
        find_batch_size(small_model(), X, Y, memory_limit_mb=10)


def test_a_sample_that_would_kill_the_process_is_not_tried(monkeypatch):
    stack = [layers.UpSampling1D(2**40), layers.Dense(1), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((5, 1)), *stack])
    model.compile("sgd", loss="mse")
    monkeypatch.setattr("keras_fastnorm.tools.trial._build", lambda *_: None)
    monkeypatch.setattr(type(model), "train_on_batch", lambda *_: pytest.fail("it took a step"))
    with pytest.raises(MemoryError, match="needs at least"):
        find_batch_size(model, X[..., None], Y[:, :1], memory_limit_mb=2**20)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "resnet"}, TypeError, "keras.Model.*Received: str"),
        ({"model": keras.Sequential()}, ValueError, "compiled model"),
        ({"x": iter([X])}, TypeError, "`fit` takes.*Received: list_iterator"),
        ({"x": 1.0}, TypeError, "Received: float"),
        ({"x": None}, ValueError, "at least one sample"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "at least one sample"),
        ({"y": Y[:2]}, ValueError, r"\[3, 2\] samples"),
        ({"memory_limit_mb": "1GB"}, TypeError, "memory_limit_mb='1GB'"),
        ({"memory_limit_mb": math.nan}, ValueError, "memory_limit_mb=nan"),
        ({"max_batch_size": 0}, ValueError, "max_batch_size=0"),
        ({"max_batch_size": 2.5}, TypeError, "max_batch_size=2.5"),
        ({"max_batch_size": True}, TypeError, "max_batch_size=True"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        find_batch_size(**{"model": small_model(), "x": X, "y": Y, **change})


@on_tensorflow
def test_under_a_strategy_the_size_is_global():
    from tf_support import two_replicas

    with two_replicas().scope():
        model = small_model()
    before = model.get_weights()
    assert find_batch_size(model, X, Y, max_batch_size=3) == 2
    np.testing.assert_equal(model.get_weights(), before)
    model.fit(X[:2], Y[:2], verbose=0)
    assert model.optimizer.iterations.numpy() == 1


@on_tensorflow
def test_a_train_step_that_keeps_its_own_trace():
    import tensorflow as tf

    class Traced(keras.Model):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    searched, untouched = small_model("adam", Traced), small_model("adam", Traced)
    find_batch_size(searched, X, Y, max_batch_size=1)
    for model in (searched, untouched):
        model.train_on_batch(X[:1], Y[:1])
    np.testing.assert_equal(state_of(searched), state_of(untouched))


GROWTH = {
    "linear": lambda n: 900 + 7 * n,
    "with a large fixed cost": lambda n: 3500 + n,
    "hidden by a fixed cost": lambda n: max(2000, 500 + 20 * n),
    "square": lambda n: 600 + 0.1 * n + 0.01 * n * n,
    "in steps": lambda n: 600 + 256 * math.ceil(n / 40),
    "noisy": lambda n: 900 + 3 * n + random.Random(n).uniform(0, 60),
}


@pytest.mark.parametrize("growth", GROWTH)
def test_measuring_never_passes_the_limit(growth):
    peaks = []

    def peak_at(size):
        peaks.append(GROWTH[growth](size))
        return peaks[-1]

    size = size_search.by_measuring(
        peak_at, 10**9, base=peak_at(1), limit=4000, idle=500, fatal=4000
    )
    assert max(peaks) <= 4000
    assert 0.7 * 4000 <= peak_at(size) < 4000


def test_measuring_steps_back_from_a_failed_allocation():
    size = size_search.by_measuring(
        lambda n: n if n <= 100 else math.inf, 10**9, base=1, limit=4000, idle=0, fatal=4000
    )
    assert 85 <= size <= 90


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 5}, 800),
        ("0::/a/b", {"a/memory.max": 500, "a/memory.current": 300}, 200),
        ("0::/", {"memory.high": 500, "memory.current": 300, "memory.stat": "inactive_file"}, 250),
        (
            "4:memory:/seen/from/the/host\n0::/",
            {
                "memory/memory.limit_in_bytes": 400,
                "memory/memory.usage_in_bytes": 100,
                "memory/memory.stat": "total_inactive_file",
            },
            350,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, expected):
    texts = {"self/cgroup": groups}
    machine = SimpleNamespace(available=800 * memory.MB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: machine)
    for name, value in files.items():
        text = str(value * memory.MB) if isinstance(value, int) else value
        texts[name] = f"{text} {50 * memory.MB}" if name.endswith("stat") else text
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert memory.available_mb() == expected


@on_linux
def test_a_peak_below_an_earlier_one_is_seen():
    np.ones(200 * memory.MB, "uint8")
    held, start = [], memory.resident_mb()
    peak = memory.peak_during(lambda: held.append(np.ones(64 * memory.MB, "uint8")))
    assert start + 60 < peak < memory.peak_mb() - 100


CONV_NET = """
    import os, sys
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        sys.modules["tensorflow"] = None
    import keras, numpy as np
    from keras import layers
    from keras_fastnorm import find_batch_size
    from keras_fastnorm.tools.batch_size import memory

    model = keras.Sequential([
        keras.Input((96, 96, 1)), layers.Conv2D(32, 1), layers.BatchNormalization(),
        layers.ReLU(), layers.GlobalAveragePooling2D(), layers.Dense(2),
    ])
    model.compile("sgd", loss="mse")
    def data(count):
        return np.ones((count, 96, 96, 1), "float32"), np.ones((count, 2), "float32")
"""


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("room_mb", [700] * (BACKEND == "tensorflow") + [2000])
def test_the_answer_trains_within_the_limit_and_uses_most_of_it(room_mb):
    search = """
    limit = memory.resident_mb() + int(sys.argv[1])
    print(limit, find_batch_size(model, *data(2), memory_limit_mb=limit), memory.peak_mb())
    """
    train = """
    size = int(sys.argv[1])
    model.fit(*data(2 * size + 1), batch_size=size, verbose=0)
    print(memory.peak_mb())
    """
    printed = run_python(CONV_NET + search, room_mb, KERAS_BACKEND=BACKEND)
    limit, size, search_peak = map(float, printed.split())
    peak = float(run_python(CONV_NET + train, int(size), KERAS_BACKEND=BACKEND))
    print(f"size {size:.0f}, limit {limit:.0f}, search {search_peak:.0f}, training {peak:.0f}")
    assert search_peak <= limit
    assert 0.7 * limit <= peak <= limit


@pytest.mark.skipif(BACKEND != "jax", reason="a habit of JAX")
def test_exhaustion_raised_as_a_value_error(gpu):
    model = small_model()
    gpu(model, 100, lambda: ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes."))
    assert 80 <= find_batch_size(model, X, Y) <= 100


@pytest.mark.skipif(BACKEND != "jax", reason="Keras distributes this way only there")
def test_data_parallel():
    script = """
        import keras, numpy as np
        from keras_fastnorm import find_batch_size
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        size = find_batch_size(model, np.ones((1, 5)), np.ones((1, 2)), max_batch_size=11)
        model.train_on_batch(np.ones((size, 5)), np.ones((size, 2)))
        print(size)
    """
    assert run_python(script, XLA_FLAGS="--xla_force_host_platform_device_count=3").split() == ["9"]


def test_on_a_gpu_no_tensor_passes_2_to_the_31(gpu):
    wide = keras.Sequential([layers.RepeatVector(2**18), layers.GlobalMaxPooling1D()])
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4), wide, layers.Dense(2)])
    model.compile("sgd", "mse")
    sizes = gpu(model, math.inf)
    assert find_batch_size(model, X, Y) > 1500
    assert max(sizes) * 2**20 < 2**31
