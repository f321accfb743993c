"""The steps that `gpu.py` times, and who takes part in each."""

import contextlib
import functools
import gc
import itertools
import logging
import os
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers

import keras_fastnorm as fastnorm
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.ops.kernels import VARIABLE
from keras_fastnorm.tools.timing import pairing

Step = Callable[[], object]
Makers = dict[str, Callable[[], Step]]  # the first is what the others are compared with

HEADER = ["case", "contender", "a step", "speed", "peak MiB, with all loaded"]
_NAME = keras.backend.backend()
_POLICIES = ("mixed_float16", "float32")
_MODES = {"tensorflow": ["graph", "xla", "eager"], "jax": ["xla", "eager"], "torch": ["eager"]}
_AUTO, _FRAMEWORK, _PLAIN = (
    "ours, with the precision on auto",
    "ours, on `framework`",
    "plain PyTorch",
)

logging.getLogger("keras_fastnorm").setLevel(logging.WARNING)


def cases(everything: bool, cpu: bool, compiles: bool) -> Iterator[tuple[str, Makers]]:
    """The quickest first. Compiling a whole model is what takes the time."""
    shape, sizes = ((2, 4, 4, 8), (2,)) if cpu else ((256, 56, 56, 64), (32, 256))
    modes = _MODES[_NAME][: 1 if cpu or not everything else None]
    network = functools.partial(_block, (1, 8, 8, 4)) if cpu else _resnet
    sides = ["stock", "ours", *[_FRAMEWORK] * (_NAME == "torch")]

    def training(make: Any, size: int, mode: str, policy: str, who: list[str]) -> Makers:
        return {side: functools.partial(_training, make, size, mode, policy, side) for side in who}

    for policy in _POLICIES if _NAME != "torch" else ():  # which times its kernels by themselves
        block = functools.partial(_block, shape)
        makers = training(block, shape[0], modes[0], policy, sides)
        yield f"norm + add + ReLU, {shape}, {policy}", makers
    if everything:
        yield "Adam", {side: functools.partial(_adam, network, side) for side in sides}
    title = "small net" if cpu else "ResNet50"
    for mode, policy, size in itertools.product(modes, _POLICIES, sizes):
        who = sides + [_PLAIN] * (_NAME == "torch") + [_AUTO] * (policy == "float32")
        yield f"{title}, batch {size}, {policy}, {mode}", training(network, size, mode, policy, who)
    if _NAME == "torch" and compiles:
        makers = training(network, sizes[-1], "eager", _POLICIES[0], ["stock"])
        compiled = training(network, sizes[-1], "xla", _POLICIES[0], ["ours", _PLAIN])
        makers |= {f"{side}, compiled": make for side, make in compiled.items()}
        yield f"{title}, batch {sizes[-1]}, {_POLICIES[0]}", makers


def compare(makers: Makers, cpu: bool) -> list[list[str]]:
    steps = {}
    try:
        for side, make in makers.items():
            steps[side] = make()
            for _ in range(2):  # the first has the trials, and PyTorch compiles Keras twice
                steps[side]()
        timers = {side: pairing.timer(step, 0.05) for side, step in steps.items()}
        times = pairing.alternate(timers, 1 if cpu else 5)
        peaks = {side: "" if cpu else f"{_peak(step):.0f}" for side, step in steps.items()}
    except Exception as error:
        if not BACKEND.devices.is_exhaustion(error):
            raise
        return [["out of memory"]]
    finally:
        steps.clear()
        keras.backend.clear_session()
        gc.collect()
        BACKEND.devices.release()
    first = next(iter(times.values()))
    return [
        [
            side,
            f"{1000 * statistics.median(own):.2f} ms",
            str(pairing.ratio(first, own)),
            peaks[side],
        ]
        for side, own in times.items()
    ]


def _peak(step: Step) -> float:
    if _NAME != "jax":
        return BACKEND.devices.peak_during(step)
    # JAX's own mark can't be reset. It takes a program's memory at launch, so polling sees it.
    import jax

    device, thread, highest = jax.local_devices()[0], threading.Thread(target=step), 0
    thread.start()
    while thread.is_alive():
        highest = max(highest, (device.memory_stats() or {}).get("bytes_in_use", 0))
    return highest / 2**20


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def _resnet() -> keras.Model:
    return keras.applications.ResNet50(weights=None)


def _block(shape: tuple[int, ...]) -> keras.Model:
    """Behind a 1x1 convolution, without which cuDNN's kernels are not merged."""
    inputs = keras.Input(shape[1:])
    x = layers.Conv2D(shape[-1], 1, use_bias=False)(inputs)
    x = layers.ReLU()(layers.Add()([layers.BatchNormalization()(x), x]))
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def _on_its_route(step: Step, side: str) -> Step:
    if side != _FRAMEWORK:
        return step

    def forced() -> object:
        before = os.environ.get(VARIABLE, "auto")
        os.environ[VARIABLE] = "framework"
        try:
            return step()
        finally:
            os.environ[VARIABLE] = before

    return forced


def _training(make: Callable[[], Any], size: int, mode: str, policy: str, side: str) -> Step:
    """On a batch that is already on the device. Reading the loss waits for it."""
    with _policy(policy):
        model = make()
    x = keras.random.uniform((size, *model.input_shape[1:]))
    y = keras.ops.zeros((size,), "int32")
    if side == _PLAIN:
        import peers

        return peers.plain_step(model, x, y.long(), policy != "float32", mode == "xla")
    options = {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}
    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    if side != "stock":
        fastnorm.FastNormCallback("auto" if side == _AUTO else None).set_model(model)
    return _on_its_route(lambda: model.train_on_batch(x, y), side)


def _adam(make: Callable[[], Any], side: str) -> Step:
    variables, optimizer = make().trainable_variables, keras.optimizers.Adam()
    if side != "stock":
        fastnorm.FusedOptimizer(optimizer)
    optimizer.build(variables)
    gradients = [keras.random.normal(v.shape) for v in variables]
    if _NAME == "jax":
        import jax

        state, values = ([v.value for v in group] for group in (optimizer.variables, variables))
        compiled = jax.jit(optimizer.stateless_apply)
        return lambda: jax.block_until_ready(compiled(state, gradients, values))

    def apply(gradients: list[Any]) -> Any:
        return optimizer.apply(gradients, variables)

    if _NAME == "tensorflow":
        import tensorflow as tf

        apply = tf.function(apply)
    # Reading the last variable waits for the device.
    return _on_its_route(lambda: (apply(gradients), variables[-1].numpy()), side)
