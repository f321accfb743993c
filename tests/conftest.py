import gc
import os
import shutil
from collections import defaultdict
from importlib import metadata

from startup import sitecustomize

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.getenv("PYTHONPATH")])
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if os.environ.get("KERAS_BACKEND") == "jax":
    # These tests compile thousands of tiny programs. This leaves XLA's own passes on.
    flags = "--xla_backend_optimization_level=0"
    if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

if os.environ.get("KERAS_BACKEND") == "torch" and not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

import float64
import keras
import pytest

from keras_fastnorm import cudnn, hardware
from keras_fastnorm.native import kernels as native
from keras_fastnorm.native import trials as tiles
from keras_fastnorm.ops import kernels

BACKEND = keras.backend.backend()
ROUTES = {
    "tensorflow": ["native", "framework", "portable"],
    "torch": ["native", "triton", "framework", "portable"],
    "jax": ["native", "portable"],
}[BACKEND]

if BACKEND == "tensorflow":
    import tensorflow as tf

    collect_ignore = ["jax_backend", "torch_backend"]
    # Two logical CPUs for the tests of tf.distribute; it must be set before anything runs.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
else:
    collect_ignore = ["tensorflow_backend", "examples", "benchmarks"]
    collect_ignore.append("torch_backend" if BACKEND == "jax" else "jax_backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `crossed` test, enough cases stay quick to use each value once. The rest are slow."""
    tests = defaultdict(dict)
    for item in items:
        if any(BACKEND in marker.args for marker in item.iter_markers("slow_on")):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("crossed") and not item.get_closest_marker("slow"):
            tests[item.function][item] = {(k, id(v)) for k, v in item.callspec.params.items()}
    for cases in tests.values():
        unused = set().union(*cases.values())
        while unused:
            gains = {item: len(values & unused) for item, values in cases.items()}
            unused -= cases.pop(max(gains, key=gains.get))
        for item in cases:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def clean_process(monkeypatch):
    """Each test starts with no settings, and leaves none."""
    # Earlier tests' dead models slow TensorFlow down. Freezing the rest keeps collections quick.
    gc.collect()
    gc.freeze()
    for name in (kernels.VARIABLE, cudnn.PERSISTENT, cudnn.WORKSPACE):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr(cudnn, "_ours", {})
    monkeypatch.setattr(cudnn, "_asked_for", set())
    monkeypatch.setattr(cudnn, "_at_first_use", {})
    monkeypatch.setattr(hardware, "cpu_flags", set)  # so that "auto" is float32 on every CPU
    monkeypatch.setattr(tiles, "bfloat16_tile", str)
    keras.utils.set_random_seed(0)
    with float64.changes:
        yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def native_for_any_shape(monkeypatch):
    """Also on a CPU, or for a shape, where the framework's convolution would be chosen."""
    monkeypatch.setattr(native, "slower_product", lambda *_: "")


@pytest.fixture
def old_tensor_cores(monkeypatch):
    """Hardware on which "auto" is float16."""
    monkeypatch.setattr(hardware, "best_precision", lambda model=None: "mixed_float16")


@pytest.fixture
def framework_route(monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, "framework")


@pytest.fixture
def triton_route(monkeypatch):
    """Forces it, with guard values around each buffer. Its trials have tests of their own."""
    pytest.importorskip("triton")
    from triton_support import guarded

    from keras_fastnorm.backends.torch.triton import launch, trials

    monkeypatch.setenv(kernels.VARIABLE, "triton")
    monkeypatch.setattr(launch, "launch", guarded(launch.launch))
    monkeypatch.setattr(launch, "failure", "")
    monkeypatch.setattr(trials, "verdict", lambda *_: launch.failure)
    yield
    assert not launch.failure


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)
    if request.param == "triton":
        request.getfixturevalue("triton_route")
    return request.param
