"""What `report` and the callback's line tell a user."""

import re

import keras
import numpy as np
import pytest
from keras import layers
from models import KINDS, Norm, functional, residual
from support import BACKEND, BEST_ROUTE, normal, printed

from keras_fastnorm import FastNormCallback, convert, report


def assert_fits_a_screen(found):
    lines = str(found).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def fitted(stack, x, **options):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
    model.compile("adam", "mse", jit_compile=BACKEND == "jax")
    y = np.zeros((len(x), *model.output_shape[1:]), "float32")
    options |= {"validation_data": (x, y)} if options.pop("validates", False) else {}
    model.fit(x, y, batch_size=len(x), verbose=0, callbacks=[FastNormCallback()], **options)
    return model


def line_of(capsys):
    (line,) = [x for x in capsys.readouterr().err.splitlines() if x.startswith("keras_fastnorm")]
    return line


@pytest.mark.parametrize("make", KINDS)
def test_every_computing_layer_has_one_row(make):
    model = convert(make())
    found = report(model)
    computing = [
        layer.name
        for layer in model._flatten_layers()
        if not isinstance(layer, keras.Model | layers.InputLayer)
    ]
    assert sorted(row.layer for row in found) == sorted(computing)
    assert list(found) == found.layers and found[0] == found.layers[0]
    assert all(row.reason for row in found if row.route == "stock")


def test_a_merged_layer_names_the_norm_that_runs_it():
    rows = {row.layer: row[1:] for row in report(convert(residual()))}
    assert rows["act"] == (BEST_ROUTE, ("stem",), "")
    assert rows["sum"] == (BEST_ROUTE, ("last",), "")


def test_a_model_that_is_not_converted_or_not_built():
    found = report(residual())
    assert {row.route for row in found} == {"stock"} and found.share == 0
    assert "not converted. Pass `FastNormCallback()` to `fit`" in printed(found)
    found = report(keras.Sequential([layers.Dense(1)]))
    assert found.share is None and "unknown until the model is built" in printed(found)


@pytest.mark.slow_on("jax", "torch")
def test_mobilenet_fits_one_screen():
    model = keras.applications.MobileNetV2((96, 96, 3), 0.35, weights=None)
    found = report(convert(model))
    assert len(found) == len(model.layers) - 1
    assert_fits_a_screen(found)
    assert re.search(f"52 BatchNormalization +{BEST_ROUTE}", str(found))
    assert found.share > 0.9 and "the next step" in printed(found)
    assert "little gain" not in printed(found)


def test_a_recommenders_share_is_its_optimizer(capsys):
    stack = [layers.Embedding(50_000, 32), layers.Flatten(), layers.Dense(1)]
    found = report(fitted(stack, np.arange(8, dtype="int32")[:, None]))
    assert {row.route for row in found} == {"stock"}
    assert (found.share > 0.7) == (BACKEND != "jax")  # which updates with its own ops
    assert re.search(r"[789]\d%  optimizer", str(found))
    assert line_of(capsys).endswith(printed(found).partition(" This describes")[0])


def test_a_model_of_matrix_products_is_told_that_it_gains_little(capsys):
    model = fitted([layers.Dense(1024), layers.Dense(1024)], normal((1024, 1024)))
    found, line = report(model), line_of(capsys)
    assert found.share > 0.75 and "dense layers 2 native" in line
    for text in (printed(found), line):
        assert re.search(r"[678]\d% of the work is matrix products.* Expect little gain", text)


@pytest.mark.parametrize(("kind", "gains"), [(layers.LSTM, True), (layers.SimpleRNN, False)])
def test_the_line_tells_what_a_recurrent_model_gains(kind, gains, capsys):
    found, line = report(fitted([kind(4)], normal((2, 40, 3)))), line_of(capsys)
    assert f"recurrent layers 1 {'native' if gains else 'stock'}" in line
    assert f"about {found.share:.0%} of" in line
    assert (found.share > 0.5, "little gain" not in line) == (gains, gains)
    assert ("`LSTM` and `GRU` layers have kernels" in printed(found)) != gains


def test_containers_and_layers_that_never_run_add_no_work():
    def share(wrapped):
        stack = [layers.Conv2D(16, 3), layers.BatchNormalization()]
        stack = [keras.Sequential([x]) for x in stack] if wrapped else stack
        model = keras.Sequential([keras.Input((32, 32, 3)), *stack])
        model.unused = [layers.Identity() for _ in range(9 * wrapped)]
        return report(convert(model)).share

    assert share(True) == pytest.approx(share(False))


@pytest.mark.parametrize("validates", [False, True])
def test_it_says_which_pass_it_describes(validates):
    stack = [layers.Conv2D(16, 3), layers.BatchNormalization()]
    text = printed(report(fitted(stack, normal((2, 8, 8, 3)), validates=validates)))
    assert ("work of a prediction" in text, "work of a training step" in text) == (
        validates,
        not validates,
    )
    assert ("for inference, as in validation" in text) == validates
    assert ("In a training step the share is about" in text) == validates
    assert "the last call" in text and "estimated from shapes, at batch 2;" in text


def test_a_layer_that_was_quantized_after_its_last_call(native_for_any_shape):
    model = fitted([layers.Dense(8), layers.Dense(8)], x := normal((4, 8)))
    assert {row.route for row in report(model)} == {"native"}
    model.quantize("int8")
    model(x)
    assert {row[1:] for row in report(model)} == {("stock", (), "it is quantized to int8")}
    assert report(model).share < 0.2


class Own(layers.Layer):
    def call(self, x):
        return keras.ops.sin(x)


class Derived(layers.Conv2D):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (layers.PReLU, "no kernel"),
        (layers.UnitNormalization, "we have no kernel for UnitNormalization layers"),
        (layers.UpSampling2D, "only moves data"),
        (layers.ReLU, "only inside the kernel of a layer next to it"),
        (Own, "not one of Keras' layers"),
        (lambda: Derived(4, 1), "a subclass (Derived). Hold Keras' layer"),
        (lambda: layers.Dense(4), "so few rows. A larger batch"),
        (lambda: layers.MaxPooling2D(dtype="float64"), "float64. Use float32"),
        (lambda: layers.GlobalAveragePooling2D("channels_first"), 'Use `data_format="channels_l'),
    ],
)
def test_a_stock_row_gives_the_cause_and_what_would_help(make, words):
    layer = make()
    model = convert(keras.Sequential([keras.Input((2, 2, 3), dtype=layer.compute_dtype), layer]))
    if isinstance(layer, layers.Dense):  # before a call, a batch is taken to have 32 samples
        model(normal((1, 2, 2, 3)))
    (row,) = report(model)
    assert row.route == "stock" and words in row.reason


def many_reasons():
    def body(x):
        for name in ("tanh", "celu", "elu", "selu", "mish", "softplus", "softsign", "sigmoid") * 2:
            x = layers.Activation(name, name=f"<b>{name}{id(x)}")(Norm()(x))
        return x

    return report(convert(functional(body)))


def test_many_reasons_fit_one_screen_and_no_word_is_cut():
    found = many_reasons()
    assert_fits_a_screen(found)
    assert max(map(len, str(found.layers).splitlines())) <= 80
    for row in found:
        assert row.reason in printed(found.layers)


def test_a_notebook_gets_tables_in_which_names_stay_text():
    found = many_reasons()
    assert found._repr_html_().startswith("<p>Our kernels run about")
    assert found._repr_html_().count("<table>") == 2
    rows = found.layers._repr_html_()
    assert rows.count("<tr>") == len(found) + 1
    assert "&lt;b&gt;tanh" in rows and "<b>" not in rows
