"""What JAX is doing around a call."""

from collections.abc import Sequence
from typing import Any

import jax
import keras

from keras_fastnorm.compat import attention_api, keras_api
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.dropout import Generator
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import Shape, known

_THREEFRY = Generator(
    "threefry",
    lambda layer, shape: attention_api.next_seed(layer),
    lambda seed, rate, shape: jax.random.bernoulli(seed, 1.0 - rate, shape),
)


def context(inputs: Sequence[Any], training: bool) -> Context:
    """The platform is a guess, since only lowering knows it. A wrong guess costs only speed."""
    chosen = jax.config.jax_default_device or jax.default_backend()
    spread = keras.distribution.distribution() or not jax.sharding.get_abstract_mesh().empty
    return Context(
        on_cpu=getattr(chosen, "platform", chosen) == "cpu",
        differentiated=training or any(learning(inputs)),
        prunes=True,
        recomputes=True,
        unusual="it is distributed over several devices" if spread else "",
        generator=_THREEFRY if _has_usual_generator() else None,
    )


def _has_usual_generator() -> bool:
    config = jax.config
    by_index = getattr(config, "jax_threefry_partitionable", True)
    return config.jax_default_prng_impl == "threefry2x32" and by_index and not config.jax_enable_x64


def learning(inputs: Sequence[Any]) -> tuple[bool, ...]:
    """Which inputs are being differentiated. Inside a `jit`, it can't see an outer `grad`."""
    kinds = (type(x).__name__ for x in keras_api.values_of(inputs))
    return tuple(kind in ("JVPTracer", "LinearizeTracer") for kind in kinds)


def stand_in(shape: Shape, dtype: str) -> Any:
    return None if None in shape else jax.ShapeDtypeStruct(shape, dtype)


def unsupported(node: Node, context: Context) -> str:
    shape = known(node.inputs[0].shape)
    if getattr(node.op, "synchronized", False):
        return "synchronized across replicas"
    if None in shape:
        return "a size is symbolic, as in an export"
    return "an empty batch" if 0 in shape else context.unusual
