"""What it costs to follow a subclassed `call`, and to compile a deep graph."""

from typing import Any

import keras
import page
from keras import layers, ops
from steps import ALL_BACKENDS, ms, race

from keras_fastnorm.tools.cli.contenders import Contender
from keras_fastnorm.tools.cli.workloads import Step, Workload
from keras_fastnorm.tools.timing.pairing import ratio

_WIDTH = 32


class InvertedResidual(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.expand = layers.Conv2D(6 * _WIDTH, 1, use_bias=False)
        self.depthwise = layers.DepthwiseConv2D(3, padding="same", use_bias=False)
        self.project = layers.Conv2D(_WIDTH, 1, use_bias=False)
        self.norms = [layers.BatchNormalization() for _ in range(3)]

    def call(self, x: Any) -> Any:
        y = ops.silu(self.norms[0](self.expand(x)))
        y = ops.silu(self.norms[1](self.depthwise(y)))
        return x + self.norms[2](self.project(y))


def _step(inputs: Any, x: Any, batch_size: int) -> Step:
    model = keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))
    return Step(model, Workload("own", batch_size), fused=True)


def blocks_step(form: str) -> Step:
    """The Functional twin is made by running each block's `call` on symbolic tensors."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((56, 56, _WIDTH))
    for block in (InvertedResidual() for _ in range(6)):
        x = block.call(x) if form == "functional" else block(x)
    return _step(inputs, x, 8)


def chain_step(count: int) -> Step:
    x = inputs = keras.Input((4, 4, 16))
    for _ in range(count // 4):
        y = layers.BatchNormalization()(layers.Conv2D(16, 1, use_bias=False)(x))
        x = layers.ReLU()(layers.Add()([x, y]))
    return _step(inputs, x, 2)


def subclassed() -> str:
    rows = []
    for backend, name in ALL_BACKENDS.items():
        entries = {
            form: Contender("capture:blocks_step", {"form": form}, {"KERAS_BACKEND": backend})
            for form in ("functional", "subclassed")
        }
        twin, own = race(entries, 15).values()
        rows.append([name, ms(twin), ms(own), f"**{ratio(twin.seconds, own.seconds)}**"])
    return page.table(["backend", "Functional, ms", "subclassed, ms", "relative speed"], rows)


def depth() -> str:
    counts, rows = (250, 500, 1000), []
    for backend, name in ALL_BACKENDS.items():
        entries = {
            str(n): Contender("capture:chain_step", {"count": n}, {"KERAS_BACKEND": backend})
            for n in counts
        }
        rows.append([name, *(f"{x.first_seconds:.1f}" for x in race(entries, 1).values())])
    return page.table(["first step, s", *(f"{n:,} layers" for n in counts)], rows)
