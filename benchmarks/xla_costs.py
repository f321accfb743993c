"""XLA's own counts for the gradient of conv + norm + ReLU blocks, on JAX."""

from typing import Any

import jax
import keras
import page
from keras import layers

from keras_fastnorm import convert
from keras_fastnorm.tools.timing import pairing

_SHAPE = (16, 56, 56, 64)


def _measure(blocks: int, fused: bool) -> tuple[list[float], pairing.Timer]:
    model = keras.Sequential([keras.Input(_SHAPE[1:])])
    for _ in range(blocks):
        model.add(layers.Conv2D(_SHAPE[-1], 1, use_bias=False))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
    if fused:
        convert(model)
    state = [v.value for v in model.non_trainable_variables]

    def loss(weights: Any, x: Any) -> Any:
        y, new_state = model.stateless_call(weights, state, x, training=True)
        return (y * y).sum(), new_state

    operands = [v.value for v in model.trainable_variables], keras.random.normal(_SHAPE)
    compiled = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*operands).compile()
    saved = jax.tree.leaves(jax.vjp(loss, *operands, has_aux=True)[1])
    counts = [
        compiled.cost_analysis()["bytes accessed"],
        compiled.memory_analysis().temp_size_in_bytes,
        sum(leaf.nbytes for leaf in saved),
    ]
    return counts, pairing.timer(lambda: jax.block_until_ready(compiled(*operands)))


def table() -> str:
    rows = []
    for blocks in (1, 4):
        (before, stock), (after, fused) = _measure(blocks, False), _measure(blocks, True)
        times = pairing.alternate({"stock": stock, "fused": fused}, 11)
        cells = [f"{a / 2**20:.0f} → {b / 2**20:.0f}" for a, b in zip(before, after, strict=True)]
        rows.append([blocks, *cells, pairing.ratio(times["stock"], times["fused"])])
    header = ["blocks", "accessed, MiB", "temporary, MiB", "saved by `jax.vjp`, MiB", "speed-up"]
    return page.table(header, rows)
