"""Each Triton kernel's share of the memory's bandwidth, and the whole norm against PyTorch's."""

import functools
import os
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import page
import torch

import keras_fastnorm as fastnorm
from keras_fastnorm.backends.torch.triton import launch
from keras_fastnorm.ops.kernels import VARIABLE
from keras_fastnorm.tools.timing import pairing

Work = Callable[[], object]
_ADAMS_PASSES = 7  # it reads the gradient, and reads and writes the weights and two moments


def table(cpu: bool) -> str:
    if problem := launch.unavailable():
        return f"{problem}, so no kernel of ours was timed."
    # ResNet50's largest norm with an add, and one of its smallest.
    shapes = [(2, 2, 2, 8)] if cpu else [(256, 56, 56, 256), (32, 7, 7, 2048)]
    count = 100 if cpu else 2**26
    source, target = keras.ops.ones((count,)), keras.ops.ones((count,))
    copy = functools.partial(target.copy_, source)
    rows = []
    with mock.patch.dict(os.environ, {VARIABLE: "triton"}):
        for shape in shapes:
            for dtype in ("float16", "float32"):
                case = f"norm + add + ReLU, {shape}, {dtype}"
                rows += [[case, *row] for row in _norm(shape, dtype, copy, 8 * count, cpu)]
        optimizer, variables = fastnorm.FusedOptimizer("adam"), [keras.Variable(source)]
        for name, work, _ in _launches(lambda: optimizer.apply([target], variables)):
            cells = _share(work, _ADAMS_PASSES * 4 * count, copy, 8 * count, cpu)
            rows.append([f"Adam, {count:,} weights", f"`{name}`", *cells, ""])
    header = ["case", "kernel", "µs", "GB/s", "share of a copy's GB/s", "speed over PyTorch's own"]
    return page.table(header, rows)


def _times(works: dict[str, Work], cpu: bool) -> dict[str, list[float]]:
    """Many calls to one wait, so that the device's queue stays full."""
    repeats = 1 if cpu else 20

    def burst(work: Work) -> None:
        for _ in range(repeats):
            work()
        if not cpu:
            torch.cuda.synchronize()

    timers = {n: pairing.timer(functools.partial(burst, work), 0.02) for n, work in works.items()}
    times = pairing.alternate(timers, 1 if cpu else 5)
    return {name: [t / repeats for t in own] for name, own in times.items()}


def _share(work: Work, moved: int, copy: Work, copied: int, cpu: bool) -> list[str]:
    times = _times({"work": work, "copy": copy}, cpu)
    share = pairing.ratio([t / copied for t in times["copy"]], [t / moved for t in times["work"]])
    seconds = statistics.median(times["work"])
    return [f"{seconds * 1e6:.0f}", f"{moved / seconds / 1e9:.0f}", str(share)]


def _launches(work: Work) -> list[tuple[str, Work, tuple[Any, ...]]]:
    """Each launch that it makes: its name, how to repeat it, and its arguments."""
    work()  # the trial's launches come first
    with mock.patch.object(launch, "launch", wraps=launch.launch) as spy:
        work()
    calls = [call.args for call in spy.call_args_list]
    return [(c[0].fn.__name__, functools.partial(launch.launch, *c), c[2]) for c in calls]


def _norm(
    shape: tuple[int, ...], dtype: str, copy: Work, copied: int, cpu: bool
) -> list[list[str]]:
    x, residual, dy = (keras.random.normal(shape, dtype=dtype).requires_grad_() for _ in range(3))
    policy = dtype if dtype == "float32" else f"mixed_{dtype}"
    layer = fastnorm.FusedBatchNormalization(activation="relu", dtype=policy)
    plain = torch.nn.BatchNorm2d(shape[-1], device=x.device)

    def ours() -> object:
        y = layer(x, residual=residual, training=True)
        return torch.autograd.grad(y, [x, residual, layer.gamma.value, layer.beta.value], dy)

    def theirs() -> object:
        y = plain(x.movedim(3, 1)).add_(residual.movedim(3, 1)).relu_()
        return torch.autograd.grad(y, [x, residual, *plain.parameters()], dy.movedim(3, 1))

    rows, total = [], 0
    for name, work, arguments in _launches(ours):
        moved = x.nbytes * sum(getattr(each, "shape", None) == x.shape for each in arguments)
        rows.append([f"`{name}`", *_share(work, moved, copy, copied, cpu), ""])
        total += moved
    times = _times({"ours": ours, "theirs": theirs}, cpu)
    speed = str(pairing.ratio(times["theirs"], times["ours"]))
    return [
        *rows,
        ["the layer's call and gradient", *_share(ours, total, copy, copied, cpu), speed],
    ]
