"""Checks and times the package on each backend that finds a GPU, in under ten minutes.

python benchmarks/gpu.py [--backends tensorflow jax torch] [--minutes 9.5] [--cpu]

It needs only this checkout, Keras and one backend: no install and no compiled library. Each
backend is first checked against float64. Cases that the time doesn't allow are named as skipped.
`--cpu` runs tiny cases on the CPU, to test this script; its figures mean nothing.
"""

import argparse
import contextlib
import functools
import gc
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

BACKENDS = ("tensorflow", "jax", "torch")
_PERSISTENT = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
_NO_GPU = 3

Step = Callable[[], object]
Case = tuple[str, Callable[[bool], Step]]  # its name, and what makes the fused or the stock step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--worker", choices=("all", "persistent"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker == "all", options.cpu, time.time() + 60 * options.minutes)

    # TensorFlow reads the persistent mode once, so turning it off takes a second process.
    runs = [(b, "1") for b in options.backends if importlib.util.find_spec(b)]
    runs[:0] = [("tensorflow", "0")] * (("tensorflow", "1") in runs)
    weights = [4 if persistent == "1" else 1 for _, persistent in runs]
    deadline, statuses = time.time() + 60 * options.minutes, []
    for index, (backend, persistent) in enumerate(runs):
        seconds = (deadline - time.time()) * weights[index] / sum(weights[index:])
        command = [sys.executable, __file__, f"--minutes={seconds / 60}", *["--cpu"] * options.cpu]
        command.append(f"--worker={'all' if persistent == '1' else 'persistent'}")
        settings = {"KERAS_BACKEND": backend, _PERSISTENT: persistent, "TF_CPP_MIN_LOG_LEVEL": "3"}
        if options.cpu:
            settings |= {"CUDA_VISIBLE_DEVICES": "", "KERAS_FASTNORM_ROUTE": "framework"}
        try:
            statuses.append(
                subprocess.run(command, env=os.environ | settings, timeout=seconds).returncode
            )
        except subprocess.TimeoutExpired:
            print(f"{backend}: out of time; the case under way and those after it are skipped")
    if not runs or statuses == [_NO_GPU] * len(runs):
        print("No backend found a GPU.", file=sys.stderr)
        return 1
    return int(any(status not in (0, _NO_GPU) for status in statuses))


def work(everything: bool, cpu: bool, deadline: float) -> int:
    import keras

    from keras_fastnorm import hardware
    from keras_fastnorm.cli import doctor, self_test

    backend = keras.backend.backend()
    if not cpu and not hardware.has_gpu():
        print(f"{backend}: no GPU", flush=True)
        return _NO_GPU
    facts = doctor.environment()
    if backend == "tensorflow":
        facts["persistent mode"] = "on" if everything else "off"
    print(f"\n{'; '.join(f'{name}: {value}' for name, value in facts.items())}", flush=True)
    for policy, jit in itertools.product(("float32", "mixed_float16"), (False, True)):
        if jit and (backend != "tensorflow" or not everything):
            continue  # JAX always compiles it, and torch.compile gets stock's own ops
        outcome = self_test.run(policy, jit)
        verdict = "ok" if outcome.passed else "FAILED"
        print(f"check {policy}, {outcome.norm}: error {outcome.error:.1e}, {verdict}", flush=True)
        if not outcome.passed:
            return 1
    for name, make in cases(everything, cpu):
        late = time.time() > deadline - 10
        print(f"{name}: {'skipped, out of time' if late else compare(make, cpu)}", flush=True)
    return 0


def cases(everything: bool, cpu: bool) -> Iterator[Case]:
    """The quickest first. Compiling a whole model is what takes the time."""
    import keras

    backend, policies = keras.backend.backend(), ("mixed_float16", "float32")
    shape, sizes = ((2, 4, 4, 8), (2,)) if cpu else ((256, 56, 56, 64), (32, 256))
    for policy in policies:
        yield f"norm + add + ReLU, {shape}, {policy}", functools.partial(layer_step, shape, policy)
    if everything:
        yield "Adam", functools.partial(optimizer_step, cpu)
    modes = {
        "tensorflow": ["graph", "xla", "eager"],
        "jax": ["xla", "eager"],
        "torch": ["eager", "xla"],
    }
    chosen = modes[backend][: 1 if cpu or not everything else None]
    for mode, policy, size in itertools.product(chosen, policies, sizes):
        name = f"{'small net' if cpu else 'ResNet50'}, batch {size}, {policy}, "
        name += "compiled" if mode == "xla" else mode
        yield name, functools.partial(model_step, size, mode, policy, cpu)


def compare(make: Callable[[bool], Step], cpu: bool) -> str:
    import keras

    from keras_fastnorm.backends import BACKEND
    from keras_fastnorm.cli import pairing

    steps, peaks = {}, {}
    try:
        for side in ("fused", "stock"):
            steps[side] = make(side == "fused")
            steps[side]()
        times = pairing.alternate({s: pairing.timer(f, 0.05) for s, f in steps.items()}, 5)
        for side, step in steps.items():
            peaks[side] = None if cpu else _peak(step)
    except Exception as error:
        if not BACKEND.devices.is_exhaustion(error):
            raise
        return "out of memory"
    finally:
        steps.clear()
        keras.backend.clear_session()
        gc.collect()
        BACKEND.devices.release()
    stock, fused = (1000 * statistics.median(times[side]) for side in ("stock", "fused"))
    speedup = pairing.ratio(times["stock"], times["fused"])
    text = f"stock {stock:.2f} ms, fused {fused:.2f} ms, {speedup}"
    if peaks["stock"] is not None:
        text += f"; peak MiB, with both models loaded: {peaks['stock']:.0f}, {peaks['fused']:.0f}"
    return text


def _peak(step: Step) -> float | None:
    import keras

    from keras_fastnorm.backends import BACKEND

    if keras.backend.backend() != "jax":
        return BACKEND.devices.peak_during(step)
    # JAX's own mark can't be reset. It takes a program's memory at launch, so polling sees it.
    import threading

    import jax

    device, thread, highest = jax.local_devices()[0], threading.Thread(target=step), 0
    thread.start()
    while thread.is_alive():
        highest = max(highest, (device.memory_stats() or {}).get("bytes_in_use", 0))
    return highest / 2**20


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    import keras

    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def _block(shape: tuple[int, ...]) -> Any:
    import keras
    from keras import layers

    inputs = keras.Input(shape[1:])
    x = layers.Conv2D(shape[-1], 1, use_bias=False)(inputs)
    x = layers.ReLU()(layers.Add()([layers.BatchNormalization()(x), x]))
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def _training(model: Any, batch_size: int, mode: str, fused: bool) -> Step:
    """On a batch that is already on the device."""
    import keras

    import keras_fastnorm as fastnorm

    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
    options = {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    if fused:
        fastnorm.FusedOptimizer(fastnorm.convert(model).optimizer)
    x = keras.random.normal((batch_size, *model.input_shape[1:]))
    y = keras.ops.zeros((batch_size,), "int32")
    return lambda: model.train_on_batch(x, y)


def layer_step(shape: tuple[int, ...], policy: str, fused: bool) -> Step:
    """Behind a 1x1 convolution, without which cuDNN's kernels are not merged."""
    import keras

    mode = {"tensorflow": "graph", "jax": "xla", "torch": "eager"}[keras.backend.backend()]
    with _policy(policy):
        return _training(_block(shape), shape[0], mode, fused)


def model_step(batch_size: int, mode: str, policy: str, cpu: bool, fused: bool) -> Step:
    import keras

    with _policy(policy):
        model = _block((1, 8, 8, 4)) if cpu else keras.applications.ResNet50(weights=None)
        return _training(model, batch_size, mode, fused)


def optimizer_step(cpu: bool, fused: bool) -> Step:
    """Over ResNet-50's variables."""
    import keras

    import keras_fastnorm as fastnorm

    model = _block((1, 8, 8, 4)) if cpu else keras.applications.ResNet50(weights=None)
    variables, optimizer = model.trainable_variables, keras.optimizers.Adam()
    if fused:
        fastnorm.FusedOptimizer(optimizer)
    optimizer.build(variables)
    gradients = [keras.random.normal(v.shape) for v in variables]
    if keras.backend.backend() == "jax":
        import jax

        state, values = ([v.value for v in group] for group in (optimizer.variables, variables))
        compiled = jax.jit(optimizer.stateless_apply)
        return lambda: jax.block_until_ready(compiled(state, gradients, values))

    def apply(gradients: list[Any]) -> Any:
        return optimizer.apply(gradients, variables)

    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        apply = tf.function(apply)
    # Reading the last variable waits for the device.
    return lambda: (apply(gradients), variables[-1].numpy())


if __name__ == "__main__":
    sys.exit(main())
