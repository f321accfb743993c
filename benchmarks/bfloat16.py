"""`precision="auto"` on a CPU with bfloat16 instructions, against both alternatives to it."""

from collections.abc import Callable

import keras
import numpy as np
import page
import transformer_models
from estimates import application
from settings import better, on_and_off, over_fastest
from steps import ms, race

from keras_fastnorm import FastNormCallback, hardware
from keras_fastnorm.tools.cli.contenders import Contender

_MODELS = ("ResNet50", "MobileNetV2", "ConvNeXtTiny", "encoder")
_SIDES = ("stock in bfloat16", "ours in float32", 'ours with "auto"')


def step(name: str, side: str) -> Callable[[], float]:
    keras.utils.set_random_seed(0)
    if side == _SIDES[0]:
        keras.config.set_dtype_policy("mixed_bfloat16")
    task = transformer_models.encoder() if name == "encoder" else application(name, 8)
    train = transformer_models.training(task, fused=False)
    if side != _SIDES[0]:
        FastNormCallback("auto" if side == _SIDES[2] else None).set_model(task[0])
    return train


def table() -> str:
    if hardware.best_precision() != "mixed_bfloat16":
        return "Not measured: this machine's CPU has no bfloat16 instructions."
    rows = []
    for name in _MODELS:
        sides = {side: Contender("bfloat16:step", {"name": name, "side": side}) for side in _SIDES}
        # Without oneDNN, stock emulates bfloat16, and is many times slower.
        found = race({_SIDES[0]: sides.pop(_SIDES[0]), **on_and_off(sides)}, 5)
        *others, auto = results = [found[better(found, side)] for side in _SIDES]
        np.testing.assert_allclose([r.first_loss for r in others], auto.first_loss, 0.05)
        gain = over_fastest((other.seconds for other in others), auto.seconds)
        rows.append([name, *map(ms, results), gain])
    header = ["model", *(f"{side}, ms" for side in _SIDES), '"auto" over the faster of the others']
    return page.table(header, rows)
