"""Our matrix product on one core, against oneDNN's and LIBXSMM's. `make bench` installs that."""

import ctypes
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import page
import torch
from settings import over_fastest

from keras_fastnorm.native import library, trials
from keras_fastnorm.ops.conv import NO_EPILOGUE, Conv
from keras_fastnorm.tools.timing import pairing

_LIBXSMM = Path(__file__).resolve().parents[1] / "build" / "libxsmm" / "lib"
# Rows, depth and columns: the 1x1 convolutions at batch 16, and the dense layers.
_SHAPES = {
    "ResNet50": [(50176, 64, 256), (50176, 256, 64), (12544, 512, 128), (3136, 256, 1024)],
    "ResNet50, last stage": [(784, 2048, 512), (784, 512, 2048)],
    "encoder": [(2048, 256, 768), (2048, 256, 1024), (2048, 1024, 256)],
}
_BLOCK = 192, 256, 96


def _libxsmm(x: np.ndarray, kernel: np.ndarray, y: np.ndarray) -> Callable[[], None]:
    """Its kernels take blocks that fit the cache. Their weights are packed once, and not timed."""
    ctypes.CDLL(str(_LIBXSMM / "libxsmmnoblas.so"), ctypes.RTLD_GLOBAL)
    dispatch, calls = ctypes.CDLL(str(_LIBXSMM / "libxsmm.so")).libxsmm_smmdispatch, []
    dispatch.restype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    rows, depths, columns = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip((*x.shape, y.shape[1]), _BLOCK, strict=True)
    )
    panels = {(k.start, j.start): kernel[k, j].copy() for k in depths for j in columns}

    for i, k, j in itertools.product(rows, depths, columns):  # it goes by columns: y.T = w.T x.T
        a, b, c = panels[k.start, j.start], x[i, k], y[i, j]
        strides = [ctypes.c_int(array.strides[0] // 4) for array in (a, b, c)]
        settings: Any = (
            *strides,
            ctypes.c_float(1),
            ctypes.c_float(k.start > 0),
            *[ctypes.c_int(0)] * 2,
        )
        block = dispatch(c.shape[1], c.shape[0], a.shape[0], *map(ctypes.byref, settings))
        calls.append((block, [array.ctypes.data_as(ctypes.c_void_p) for array in (a, b, c)]))

    def multiply() -> None:
        for block, operands in calls:
            block(*operands)

    return multiply


def _row(rows: int, depth: int, columns: int) -> list[str]:
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(n, np.float32) for n in ((rows, depth), (depth, columns)))
    ours, theirs = np.empty((2, rows, columns), np.float32)
    launch = Conv(layout="matrix").forward(x, kernel, None, *NO_EPILOGUE)
    given: Any = torch.from_numpy(x), torch.from_numpy(kernel.T.copy()), None, "none", [], ""
    steps: dict[str, Callable[[], object]] = {
        "ours": lambda: trials.run_on_arrays(launch, [ours]),
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(*given),
        "LIBXSMM": _libxsmm(x, kernel, theirs),
    }
    times = pairing.alternate({name: pairing.timer(step, 0.1) for name, step in steps.items()}, 7)
    np.testing.assert_allclose(ours, theirs, 0, 1e-2)
    rates = [2e-9 * rows * depth * columns / statistics.median(own) for own in times.values()]
    gain = over_fastest([times["oneDNN"], times["LIBXSMM"]], times["ours"])
    return [*(f"{rate:.0f}" for rate in rates), gain]


def rivals() -> str:
    torch.set_num_threads(1)
    library.require().set_threads(1)
    rows = [
        [model, " × ".join(f"{n:,}" for n in shape), *_row(*shape)]  # noqa: RUF001
        for model, shapes in _SHAPES.items()
        for shape in shapes
    ]
    header = ["model", "rows, depth, columns", "ours, GFLOP/s", "oneDNN", "LIBXSMM"]
    return page.table([*header, "ours over the faster"], rows)
