"""Prediction on live weights, and a step that trains only a head."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import page
import settings
import steps

from keras_fastnorm import convert
from keras_fastnorm.native import library
from keras_fastnorm.tools.cli import workloads
from keras_fastnorm.tools.cli.contenders import Contender
from keras_fastnorm.tools.timing.pairing import ratio

MODELS = ("ResNet50", "MobileNetV2", "EfficientNetB0")


def model_of(name: str) -> keras.Model:
    """With statistics that keep its values in range, and logits as its outputs."""
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.beta.assign(rng.normal(0, 0.1, layer.beta.shape))
    return model


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, 224, 224, 3), np.float32)


def keras_step(name: str, batch_size: int, fused: bool) -> Callable[[], float]:
    model, x = model_of(name), images(batch_size)
    if fused:
        convert(model)
    return lambda: float(np.abs(model.predict_on_batch(x)).mean())


def export(model: keras.Model, path: str, x: np.ndarray) -> None:
    # The exporter would take a `Normalization` layer's constants for further inputs.
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            vars(layer).update(mean=np.array(layer.mean), variance=np.array(layer.variance))
    model(x)
    model.export(path, format="onnx", verbose=False)


def _prediction_row(name: str, size: int) -> list[object]:
    own = {"name": name, "batch_size": size}
    sides = {
        s: Contender("inference:keras_step", own | {"fused": s == "fused"}) for s in steps.SIDES
    }
    entries = settings.on_and_off(sides)
    if size == 1 and library.require().isa == "avx2":  # there oneDNN takes minutes for one image
        del entries["stock on"]
    found = steps.race(entries, 5)
    stock, fused = (found[settings.better(found, side)] for side in steps.SIDES)
    np.testing.assert_allclose([r.first_loss for r in found.values()], stock.first_loss, 1e-3)
    both = steps.ms(found["fused on"], found["fused off"])
    return [name, size, steps.ms(stock), both, f"**{ratio(stock.seconds, fused.seconds)}**"]


def prediction() -> str:
    rows = [_prediction_row(name, size) for name in MODELS for size in (16, 1)]
    return page.table(["model", "batch", "stock, ms", "fused, ms, on / off", "speed-up"], rows)


def head_step(name: str, fused: bool) -> Callable[[], float]:
    keras.utils.set_random_seed(0)
    backbone = getattr(keras.applications, name)(weights=None, include_top=False, pooling="avg")
    backbone.trainable = False
    inputs = keras.Input((224, 224, 3))
    model = keras.Model(inputs, keras.layers.Dense(10, "softmax")(backbone(inputs, training=False)))
    return workloads.Step(model, workloads.Workload(name, 16), fused)


def head() -> str:
    rows = []
    for name in MODELS:
        side = functools.partial(Contender, "inference:head_step")
        sides = {s: side({"name": name, "fused": s == "fused"}) for s in steps.SIDES}
        rows.append([name, *steps.with_either_setting(sides)])
    return page.table(["model", *steps.EITHER_SETTING], rows)
