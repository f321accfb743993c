"""The native route's rows in each backend's tables of producers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from keras_fastnorm.native import convolutions, norms, pools
from keras_fastnorm.native.requests import Binding
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Gate, Mean, Pool, Producer, ProducerKernel, SampleNorm
from keras_fastnorm.ops.tensors import dtype_of

_FORWARDS: dict[type, Callable[[Binding, Any], Any]] = {
    Conv: convolutions.convolve,
    Pool: pools.pool,
    Mean: pools.mean,
    Gate: pools.gate,
    SampleNorm: norms.normalize_samples,
}


def rows(
    binding: Binding,
    isa: Callable[[], str],
    rival: str,
    own_obstacle: Callable[[Any], str] = lambda spec: "",
    **options: Any,
) -> dict[type, tuple[ProducerKernel, ...]]:
    """By the type of spec. `rival` is as for `conv_obstacle`, and `options` are a `Kernel`'s."""

    def obstacle(spec: Producer, _: Context) -> str:
        return dtype_obstacle(spec) or own_obstacle(spec) or _shape_obstacle(spec, isa(), rival)

    def row(forward: Callable[[Binding, Any], Any]) -> ProducerKernel:
        bound = functools.partial(forward, binding)
        return ProducerKernel("native", bound, obstacle=obstacle, ends_blocks=True, **options)

    return {kind: (row(forward),) for kind, forward in _FORWARDS.items()}


def dtype_obstacle(spec: Producer) -> str:
    halves = ("float16", "bfloat16") if isinstance(spec, SampleNorm) else ()
    dtype = dtype_of(spec.x)
    return "" if dtype in ("float32", *halves) else f"no kernel for {dtype}"


def _shape_obstacle(spec: Producer, isa: str, rival: str) -> str:
    if isinstance(spec, Conv):
        return convolutions.conv_obstacle(spec, isa, rival)
    if isinstance(spec, Pool) and math.prod([a.kernel for a in spec.axes]) > pools.MOST_TAPS:
        return f"its window has over {pools.MOST_TAPS} elements"
    return ""
