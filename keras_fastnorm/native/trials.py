"""Checks and times, at first use, the product's tiles whose speed differs much between CPUs."""

import functools
import statistics
import timeit
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from keras_fastnorm.native import library
from keras_fastnorm.ops.base import Launch, with_prologue
from keras_fastnorm.ops.conv import NO_EPILOGUE, Conv

# The rows, depth and columns of two products.
_CHECKED = 395, 301, 530  # several blocks each, and a tail
_TIMED = 3072, 512, 256  # whole blocks, and enough of them to outweigh a call's fixed cost
_LEAST_GAIN = 1.2  # of bfloat16 over our float32
_LEAST_SHARE = 0.9  # of NumPy's speed, whose BLAS stands for the framework's


@functools.cache
def bfloat16_tile() -> str:
    """The name of the first bfloat16 tile that is correct and beats float32; or ""."""
    core = library.load()
    tiles = [] if isinstance(core, str) else core.supported_tiles
    real = [tile for tile in tiles if not tile.endswith("stand_in")]
    return next((tile for tile in real if is_right(tile) and _gain(tile) > _LEAST_GAIN), "")


def _gain(tile: str) -> float:
    """The median of paired ratios, so that a busy moment doesn't change a model's precision."""
    return statistics.median(seconds("") / seconds(tile) for _ in range(7))


@functools.cache
def float32_reason(isa: str) -> str:
    """Why the framework's float32 products beat ours with this instruction set; or ""."""
    if isa in ("avx2", "avx512"):
        return ""
    if isa != "neon":
        return "our kernels are for AVX2, AVX-512 and NEON"
    if not is_right(""):
        return "our product failed its check on this CPU"
    x, kernel, _ = _operands(_TIMED, np.ones)
    theirs = min(timeit.repeat(lambda: x @ kernel, number=1, repeat=4))
    return "" if theirs > _LEAST_SHARE * seconds("") else "our product is the slower on this CPU"


def is_right(tile: str) -> bool:
    """Checks a tile against NumPy, also in the weight gradient, whose transposed read differs."""
    op = Conv(layout="matrix", tile=tile)
    x, kernel, dy = _operands(_CHECKED, np.random.default_rng(0).standard_normal)
    y, dkernel = np.empty_like(dy), np.empty_like(kernel)
    run_on_arrays(op.forward(x, kernel, None, *NO_EPILOGUE), [y])
    run_on_arrays(with_prologue(op, "conv_weight_gradient", (x, dy)), [dkernel])
    dtype = ml_dtypes.bfloat16 if tile else np.float32
    x, kernel, dy = (array.astype(dtype).astype(np.float64) for array in (x, kernel, dy))
    return np.allclose(y, x @ kernel, 0, 1e-3) and np.allclose(dkernel, x.T @ dy, 0, 1e-3)


def seconds(tile: str) -> float:
    x, kernel, y = _operands(_TIMED, np.ones)
    launch = Conv(layout="matrix", tile=tile).forward(x, kernel, None, *NO_EPILOGUE)
    return min(timeit.repeat(lambda: run_on_arrays(launch, [y]), number=1, repeat=4))


def run_on_arrays(launch: Launch, outputs: Sequence[np.ndarray]) -> None:
    """Runs a launch on NumPy arrays, which must be contiguous and float32."""
    inputs, results = (
        ([x.ctypes.data for x in arrays], [x.shape for x in arrays], [0] * len(arrays))
        for arrays in (launch.tensors, outputs)
    )
    library.require().call(launch.name, inputs, results, launch.attributes, launch.absent)


def _operands(sizes: tuple[int, int, int], fill: Callable[..., np.ndarray]) -> list[np.ndarray]:
    rows, depth, columns = sizes
    return [fill(shape, np.float32) for shape in ((rows, depth), (depth, columns), (rows, columns))]
