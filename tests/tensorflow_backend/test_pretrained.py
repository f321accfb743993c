"""Real weights: timm's ResNet-18, which has negative scales and variances near zero."""

import keras
import numpy as np
import pytest
from keras import layers
from real_models import (
    assert_as_accurate_as_stock,
    assert_every_norm_is_native,
    training_pass,
)
from support import assert_close, norm_rows, normal

from keras_fastnorm import FusedOptimizer, Predictor, convert, fold, report

pytestmark = pytest.mark.slow  # it downloads 47 MB


@pytest.fixture(scope="module")
def tensors():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def resnet18(tensors):
    def unit(x, conv_name, norm_name, stride):
        kernel = tensors[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        conv = layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False)
        norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        y = norm(conv(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        conv.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([tensors[f"{norm_name}.{part}"] for part in parts])
        return y

    inputs = keras.Input((128, 128, 3))
    x = layers.ReLU()(unit(inputs, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in tensors
        y = layers.ReLU()(unit(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1))
        y = unit(y, f"{name}.conv2", f"{name}.bn2", 1)
        shortcut = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = layers.ReLU()(y + shortcut)
    head = layers.Dense(1000)
    model = keras.Model(inputs, head(layers.GlobalAveragePooling2D()(x)))
    head.set_weights([tensors["fc.weight"].T, tensors["fc.bias"]])
    return model


def test_the_weights_are_hard_ones(tensors):
    assert min(v.min() for k, v in tensors.items() if k.endswith("weight") and v.ndim == 1) < 0
    assert min(v.min() for k, v in tensors.items() if k.endswith("running_var")) < 1e-5


def test_logits_converted_and_folded(tensors):
    stock, x = resnet18(tensors), normal((4, 128, 128, 3))
    model, folded = convert(resnet18(tensors)), fold(stock)
    assert not any(isinstance(layer, layers.BatchNormalization) for layer in folded.layers)
    expected = stock.predict_on_batch(x)
    for each in (model, folded, convert(fold(stock))):
        assert_close(each.predict_on_batch(x), expected)
    predictor = Predictor(stock)
    assert_close([predictor(x), predictor(x[::-1])[::-1]], [expected] * 2)
    assert "1 native and 0" in report(predictor).notes[0]
    assert all("convolution" in row.fused_with for row in norm_rows(model))


@pytest.mark.parametrize("frozen", [False, True])
def test_logits_and_a_fine_tuning_step(tensors, frozen):
    x = normal((4, 128, 128, 3))

    def fine_tune(model, fused):
        for layer in model.layers:
            layer.trainable = not (frozen and isinstance(layer, layers.BatchNormalization))
        before = np.array(model(x))
        results, gates = training_pass(model, x)
        optimizer = keras.optimizers.SGD(1e-3, 0.9)
        optimizer = FusedOptimizer(optimizer) if fused else optimizer
        optimizer.apply(results["gradients"], model.trainable_weights)
        return results | {
            "before": before,
            "weights": model.get_weights(),
            "after": model(x),
        }, gates

    assert_every_norm_is_native(assert_as_accurate_as_stock(lambda: resnet18(tensors), fine_tune))
