"""A seeded sweep of single layers, thin ones among them, forward and backward against stock."""

import itertools
import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import page
import settings
from steps import ALL_BACKENDS

from keras_fastnorm import convert, report
from keras_fastnorm.tools.timing import pairing

COUNT = 200
_MOST_PRODUCTS, _MOST_ELEMENTS = 3e8, 3e6
_NOISE = 0.9  # two runs of one step differ by this much
_SHORT = 1e-3  # seconds; below this, most of a call is Python's and the framework's


class Case(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    options: dict[str, Any]

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"`{self.kind}({options})` on {self.shape}"


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    while True:
        kind = pick("Dense", "Conv{}D", "Conv{}D", "Conv{}DTranspose", "DepthwiseConv{}D")
        rank = pick(1, 2, 2, 2, 2 if "Depthwise" in kind else 3)
        channels, filters = (pick(1, 3, 8, 16, 24, 64, 128, 256, 512) for _ in "ab")
        side = pick(*[(16, 128, 1024, 8192), (1, 2, 4, 7, 14, 32, 56, 128), (1, 4, 16)][rank - 1])
        size, stride = pick((1, 1), (3, 1), (3, 1), (3, 2), (4, 2), (5, 1), (7, 2))
        size, stride = pick((size, stride), (64, 16)) if rank == 1 else (size, stride)
        padding = pick("same", "valid") if side >= size or "Transpose" in kind else "same"
        shape = (pick(1, 4, 16, 64), *[side] * rank, channels)
        options = {"kernel_size": size, "strides": stride, "padding": padding}
        if kind == "Dense":
            options, size, stride = {"units": filters}, 1, 1
        elif "Depthwise" in kind:
            filters = 1
        else:
            options["filters"] = filters
        if kind == "Conv{}D" and channels % 8 + filters % 8 == 0:
            options["groups"] = pick(1, 1, 8)
        pixels, grows = math.prod(shape[:-1]), stride**rank if "Transpose" in kind else 1
        fits = pixels * max(channels, grows * filters) < _MOST_ELEMENTS
        if fits and pixels * channels * filters * size**rank < _MOST_PRODUCTS:
            yield Case(kind.format(rank), shape, options)


def _both_passes(layer: keras.Layer, x: Any, dy: Any) -> Callable[[], object]:
    """With the gradients of the input and of the weights."""
    backend, weights = keras.backend.backend(), [w.value for w in layer.trainable_weights]
    if backend == "torch":
        import torch

        x = x.detach().requires_grad_()
        return lambda: torch.autograd.grad(layer(x), [x, *weights], dy)
    if backend == "jax":
        import jax

        @jax.jit
        def compiled(x: Any, weights: Any, dy: Any) -> Any:
            y, back = jax.vjp(lambda x, w: layer.stateless_call(w, [], x)[0], x, weights)
            return y, back(dy)

        return lambda: jax.block_until_ready(compiled(x, weights, dy))
    import tensorflow as tf

    @tf.function(autograph=False)
    def traced(x: Any, dy: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, weights], dy)

    return lambda: traced(x, dy)


def _times(case: Case) -> tuple[list[float], list[float]] | None:
    """Stock's and ours. None where we leave the layer to the framework."""
    both = [getattr(keras.layers, case.kind)(**case.options) for _ in range(2)]
    for layer in both:
        layer.build(case.shape)
    rng, shapes = np.random.default_rng(0), (case.shape, both[0].compute_output_shape(case.shape))
    x, dy = (keras.ops.convert_to_tensor(rng.standard_normal(n, np.float32)) for n in shapes)
    stock, ours = _both_passes(both[0], x, dy), _both_passes(convert(both[1]), x, dy)
    ours()
    if report(both[1]).layers[0].route != "native":
        return None
    timers = {"stock": pairing.timer(stock, 0.01), "ours": pairing.timer(ours, 0.01)}
    times = pairing.alternate(timers, 3)
    if pairing.ratio(times["stock"], times["ours"]).median < 1:  # a closer look
        times = pairing.alternate(timers, 15)
    return times["stock"], times["ours"]


def _all_times(count: int) -> list[Any]:
    return list(map(_times, itertools.islice(cases(), count)))


def _in_a_process(count: int, **environment: str) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_all_times, count).result()


def sweep(backends: Iterable[str] = ALL_BACKENDS, count: int = COUNT) -> str:
    rows = []
    for backend in backends:
        flags = "10" if backend == "tensorflow" else "1"
        runs = [
            _in_a_process(count, KERAS_BACKEND=backend, **{settings.VARIABLE: n}) for n in flags
        ]
        gains = []
        for case, *found in zip(cases(), *runs, strict=False):
            if found[0]:
                stock, ours = (min(map(statistics.median, own)) for own in zip(*found, strict=True))
                gains.append((stock / ours, stock, str(case)))
        gains.sort()
        print(*gains[:25], sep="\n", file=sys.stderr)
        rows.append([ALL_BACKENDS[backend], len(gains), f"{gains[len(gains) // 2][0]:.2f}x"])
        for is_short in (False, True):
            own = [gain for gain, stock, _ in gains if (stock < _SHORT) == is_short]
            slower = sum(gain < _NOISE for gain in own)
            rows[-1].append(f"{slower} of {len(own)}; the lowest {min(own):.2f}x")
    header = ["backend", "on our kernels", "their median speed-up"]
    return page.table([*header, f"below {_NOISE}x, of 1 ms or more", "of less than 1 ms"], rows)
