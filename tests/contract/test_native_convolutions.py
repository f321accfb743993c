"""The native convolutions give stock's results on every backend, and keep less."""

import keras
import pytest
from keras import layers
from models import Norm, chain_of_sums, twins
from support import BACKEND, assert_close, forward_backward, normal, route_of, run_python

from keras_fastnorm import convert, report
from keras_fastnorm.native import library

pytestmark = [
    pytest.mark.usefixtures("native_for_any_shape"),
    pytest.mark.skipif(BACKEND == "tensorflow", reason="it has tests of its own"),
]


@pytest.mark.parametrize("kind", [layers.Conv2D, layers.DepthwiseConv2D])
@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [(1, 1, "valid"), (1, 2, "same"), (3, 1, "same"), (3, 2, "same"), ((2, 5), 3, "valid")],
)
def test_shapes(kind, size, strides, padding):
    def make():
        options = {"strides": strides, "padding": padding, "bias_initializer": "ones"}
        inputs = keras.Input((7, 8, 3))
        layer = kind(*[5] * (kind is layers.Conv2D), size, name="conv", **options)
        normalized = layers.Activation("silu")(Norm()(inputs))
        return keras.Model(inputs, [layer(layers.ZeroPadding2D((1, 2))(inputs)), layer(normalized)])

    (model, stock), x = twins(make), normal((2, 7, 8, 3))
    passes = (forward_backward(m, [x], traced=True, training=True) for m in (convert(model), stock))
    assert_close(*passes)
    assert route_of(model.get_layer("conv")) == "native"


def chain():
    # With a small epsilon, stock's variance on JAX is the less accurate here, against float64.
    stack = [layers.Conv2D(8, 1, use_bias=False), Norm(), layers.ReLU(6.0)]
    stack += [layers.DepthwiseConv2D(3, padding="same", use_bias=False)]
    stack += [Norm(epsilon=0.5), layers.ReLU()]
    return keras.Sequential([keras.Input((8, 8, 8)), *stack, layers.Conv2D(8, 3, padding="same")])


def kept_for_the_backward_pass(model, x):
    """How many tensors of x's size."""
    if BACKEND == "jax":
        import jax

        state = [v.value for v in model.non_trainable_variables]
        weights = [v.value for v in model.trainable_variables]
        backward = jax.vjp(lambda w: model.stateless_call(w, state, x, training=True)[0], weights)[
            1
        ]
        return len({id(leaf) for leaf in jax.tree.leaves(backward) if leaf.size == x.size})
    import torch

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(x, training=True)
    return len({t.data_ptr() for t in kept if t.numel() == x.numel()})


def test_a_norms_output_is_not_kept_for_the_convolution_after_it():
    model, x = convert(chain()), keras.ops.convert_to_tensor(normal((3, 8, 8, 8)))
    for _ in range(3):  # also once the program is cached
        assert kept_for_the_backward_pass(model, x) == 3  # the input, and each norm's
    assert {row.route for row in report(model).layers} == {"native"}


def test_every_second_sum_is_not_kept():
    (model, stock), x = twins(chain_of_sums), keras.ops.convert_to_tensor(normal((3, 8, 8, 3)))
    convert(model)
    for _ in range(3):
        assert kept_for_the_backward_pass(model, x) == 11  # the input, each norm's, and two sums
    for training in (False, True):
        stock.set_weights(model.get_weights())
        passes = (forward_backward(m, [x], traced=True, training=training) for m in (model, stock))
        assert_close(*passes)


@pytest.mark.parametrize("frozen", range(1, 4))
def test_frozen_layers(frozen):
    (model, stock), x = twins(chain), normal((3, 8, 8, 8))
    for each in (convert(model), stock):
        for layer in each.layers[frozen::3]:
            layer.trainable = False
    assert_close(*(forward_backward(m, [x], traced=True, training=True) for m in (model, stock)))


def test_without_the_compiled_library():
    script = """
        import warnings, keras_fastnorm as fastnorm
        from keras_fastnorm.native import library
        from support import LOSS, assert_close, images, residual_network
        library._find = lambda: None
        models = residual_network(False), residual_network(False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for model, callbacks in zip(models, ([fastnorm.FastNormCallback(None)], [])):
                model.compile("sgd", LOSS)
                model.fit(*images(), shuffle=False, verbose=0, callbacks=callbacks)
        assert_close(*(model.weights for model in models))
        print(sum("library is missing" in str(w.message) for w in caught))
        from support import norm_rows
        print(*norm_rows(models[0])[0][1::2], sep=": ")
    """
    route = "framework" if BACKEND == "torch" else "portable"
    warnings, row = run_python(script).splitlines()
    assert (warnings, row) == ("1", f"{route}: the compiled library is missing. {library.REMEDY}")
