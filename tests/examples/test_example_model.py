"""The model and the recipe."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from resnet50 import recipe
from resnet50.model import build_resnet50


def build(image_size, fastnorm):
    keras.utils.set_random_seed(3)
    return build_resnet50(1000, image_size, fastnorm=fastnorm, zero_last_scale=False)


@pytest.fixture(scope="module")
def stock():
    return build(32, fastnorm=False)


def test_it_has_resnet50s_size_on_small_images_too(stock):
    assert sum(np.prod(weight.shape) for weight in stock.trainable_weights) == 25_557_032


def test_the_stock_variant_holds_only_keras_layers(stock):
    assert all(type(layer).__module__.startswith("keras.") for layer in stock.layers)


def test_every_kernel_and_no_norm_is_regularized(stock):
    for weight in stock.weights:
        assert (weight.regularizer is not None) == (weight.name == "kernel"), weight.path


def test_a_new_model_sees_the_whole_of_a_small_image():
    keras.utils.set_random_seed(0)
    model = build_resnet50(10, 32, fastnorm=False)
    assert not model.get_layer("stage4_block3_norm3").gamma.numpy().any()
    images = np.zeros((2, 32, 32, 3), "float32")
    images[1, -4:, -4:] = 100
    blank, marked = ops.convert_to_numpy(model(images))
    assert np.abs(blank - marked).max() > 1e-4


def test_both_variants_are_the_same_network(stock):
    fused = build(32, fastnorm=True)
    assert not any(isinstance(layer, (layers.Add, layers.ReLU)) for layer in fused.layers)
    weights = {weight.path: weight for weight in stock.weights}
    assert {weight.path for weight in fused.weights} == weights.keys()
    for weight in fused.weights:
        np.testing.assert_array_equal(weight.numpy(), weights[weight.path].numpy())

    images = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype("float32")
    expected, found = (
        ops.convert_to_numpy(keras.Model(model.input, model.get_layer("logits").output)(images))
        for model in (stock, fused)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_label_smoothing_spreads_its_share_over_all_classes(smoothing):
    probabilities = np.array([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5]], "float32")
    targets = np.eye(3)[[0, 1]] * (1 - smoothing) + smoothing / 3
    found = recipe.cross_entropy(smoothing)(ops.array([0, 1]), ops.array(probabilities))
    np.testing.assert_allclose(found, -(targets * np.log(probabilities)).sum(1), rtol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop"])
def test_only_adamw_decays_and_only_kernels(name):
    optimizer = recipe.build_optimizer(256, 1, None, name)
    weights = [keras.Variable([1.0], name=name) for name in ("kernel", "gamma", "beta", "bias")]
    optimizer.apply([ops.zeros(1)] * 4, weights)
    assert type(optimizer).__name__.lower() == name
    kernel = 1 - 1e-3 * 0.05 if name == "adamw" else 1
    assert [weight.numpy()[0] for weight in weights] == pytest.approx([kernel, 1, 1, 1])


@pytest.mark.parametrize(
    ("epochs", "steps", "expected"),
    [(None, None, 225), (2, None, 5), (None, 999, 999), (2, 3, 3), (2, 999, 5)],
)
def test_the_length_of_a_run(epochs, steps, expected):
    assert recipe.count_steps(10, 4, epochs, steps, default_epochs=90) == expected


def test_the_schedule_keeps_the_recipes_proportions():
    schedule = recipe.WarmupThenCuts(peak=1.0, total_steps=900)
    expected = {0: 0.02, 24: 0.5, 49: 1, 299: 1, 300: 0.1, 599: 0.1, 600: 0.01, 800: 0.001}
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("loss_scale", "factor"), [(None, 1), (128.0, 128), ("dynamic", 2**15)])
def test_one_step_runs_at_the_peak_rate_whatever_the_loss_scale(loss_scale, factor):
    optimizer = recipe.build_optimizer(batch_size=64, total_steps=1, loss_scale=loss_scale)
    weight = keras.Variable(0.0)
    optimizer.build([weight])
    gradient = optimizer.scale_loss(ops.ones(()))
    optimizer.apply([gradient], [weight])
    assert float(gradient) == factor
    assert float(weight.numpy()) == pytest.approx(-0.025)
