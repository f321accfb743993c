"""A native kernel as a JAX primitive, which falls back to plain ops where the kernel can't run.

That is decided when it is lowered, so one trace serves every platform, sharding and export. Under
`vmap` and in higher derivatives it is plain ops too.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_fastnorm.native import library
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.base import Launch
from keras_fastnorm.ops.batch_norm import BatchNorm

TARGET = "keras_fastnorm"


def define(name: str, function: Callable[..., Sequence[Any]]) -> Primitive:
    """A primitive that runs, lowers and transforms as `function`. The caller adds its shapes."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
        return jax.jvp(lambda *xs: list(function(*xs, **params)), list(primals), tangents)

    def batch(operands: Any, axes: Any, **params: Any) -> Any:
        outputs = jax.vmap(lambda *xs: list(function(*xs, **params)), tuple(axes))(*operands)
        return outputs, [0] * len(outputs)

    primitive.def_impl(function)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


def run(launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
    """Runs a launch, once the arrays `after` have been computed."""
    return list(
        _call.bind(*launch.tensors, *after, launch=launch.without_tensors(), awaited=len(after))
    )


def pullback(function: Callable[..., Any], sources: Sequence[Any], dy: Any) -> Any:
    return jax.vjp(function, *sources)[1](dy)


run_plainly = functools.partial(launches.run_plainly, pullback)


def _plainly(*operands: Any, launch: Launch, awaited: int) -> list[Any]:
    return run_plainly(launch.with_tensors(operands))


_call = define("keras_fastnorm", _plainly)


@_call.def_abstract_eval
def _shapes(first: Any, *_: Any, launch: Launch, awaited: int) -> list[Any]:
    return [
        jax.core.ShapedArray(output.shape, np.dtype(output.dtype or first.dtype))
        for output in launch.outputs
    ]


@functools.partial(jax.jit, static_argnames=("launch", "awaited"))
def _compiled(*operands: Any, **params: Any) -> Any:
    return _call.bind(*operands, **params)


@_call.def_impl
def _eagerly(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _lower_for_a_cpu(context: Any, *operands: Any, launch: Launch, awaited: int) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", 0) != 1:
        return mlir.lower_fun(_plainly)(context, *operands, launch=launch, awaited=awaited)
    return jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(launch.given_overwrites))(
        *(context, *operands),
        kernel=launch.name,
        **{name: np.array(x) if isinstance(x, tuple) else x for name, x in launch.attributes},
        absent=np.int64(launch.absent),
        awaited=np.int64(awaited),
    )


mlir.register_lowering(_call, _lower_for_a_cpu, "cpu")


def problem() -> str:
    """Why there are no native kernels, or an empty string."""
    core = library.load()
    return library.notice(core if isinstance(core, str) else _register(core), "XLA's")


@functools.cache
def _register(core: library.Library) -> str:
    try:
        handler = ctypes.CDLL(str(core.path.with_stem("libfastnorm_xla"))).fastnorm_xla_call
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
        # A new thread is outside the user's trace.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_probe).result()
    except Exception as error:  # a release of JAX may differ anywhere on the way
        return f"the compiled library doesn't work with this JAX ({error})"
    return ""


def _probe() -> None:
    x = jax.device_put(np.array([[1], [5]], np.float32), jax.local_devices(backend="cpu")[0])
    launch = BatchNorm(axis=1, epsilon=0.0, training=True).statistics(x, np.ones(1))
    np.testing.assert_array_equal(run(launch), [[3], [4]])
