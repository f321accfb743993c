"""Every layer that we convert gives the installed Keras' own result, on seeded settings.

`make test-releases` runs this on each release that we name.
"""

import keras
import numpy as np
import pytest
from keras import layers
from models import Norm, twins
from support import BACKEND, assert_close, forward_backward, normal

from keras_fastnorm import convert, report
from keras_fastnorm.graph import reading
from keras_fastnorm.ops import windows

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(10)]
CHANNELS = 4


def with_windows(rank, rng):
    def sizes(most):
        return tuple(map(int, rng.integers(1, most + 1, rank)))

    def of_rank(name):
        return getattr(layers, name.format(rank))

    def convolution(name, *filters):
        padding, strides = str(rng.choice(["same", "valid"])), sizes(2)
        if "Depthwise" in name or "Separable" in name:
            strides = strides[:1] * rank
        options = {"strides": strides, "padding": padding, "bias_initializer": "ones"}
        return of_rank(name)(*filters, sizes(4), **options)

    found = [convolution("Conv{}D", 3), convolution("Conv{}DTranspose", 3)]
    if rank < 3:
        found += [convolution("DepthwiseConv{}D"), convolution("SeparableConv{}D", 3)]
    for name in ("MaxPooling{}D", "AveragePooling{}D"):
        found.append(of_rank(name)(sizes(3), sizes(2), str(rng.choice(["same", "valid"]))))
    # Releases have differed in how they pad these.
    found += [
        of_rank("Conv{}DTranspose")(2, 3, 2, "same"),
        of_rank("AveragePooling{}D")(3, 2, "same"),
    ]
    padded = of_rank("ZeroPadding{}D")(), of_rank("Conv{}D")(2, 2)
    return [*found, keras.Sequential(padded), of_rank("GlobalAveragePooling{}D")()]


class Merged(layers.Layer):
    def __init__(self, merge):
        super().__init__()
        self.norm, self.merge, self.conv = Norm(), merge, layers.Conv1D(2, 1)

    def call(self, x):
        return self.conv(self.merge([self.norm(x), x]))


class Attending(layers.Layer):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


def without_windows(rng):
    activations = [layers.ReLU(), layers.ReLU(6.0), layers.LeakyReLU(float(rng.random()))]
    activations += map(layers.Activation, ("relu6", "silu", "hard_silu", "gelu"))
    activations += [layers.PReLU("ones"), layers.ELU(), layers.Softmax()]
    return [
        *(layers.Dense(3, "gelu"), layers.EinsumDense("abc,cde->abde", (None, 2, 3), None, "de")),
        *(layers.LayerNormalization(), layers.RMSNormalization(), layers.GroupNormalization(2)),
        *(keras.Sequential([Norm(), activation]) for activation in activations),
        *map(Merged, (layers.Add(), layers.Multiply(), layers.Concatenate())),
        *(layers.LSTM(3, return_sequences=True), layers.Bidirectional(layers.GRU(2))),
        *map(Attending, (layers.MultiHeadAttention(2, 3), layers.GroupQueryAttention(3, 4, 2))),
    ]


def side_by_side(rank, seed):
    rng = np.random.default_rng(seed)
    x = keras.Input((6, *map(int, rng.integers(4, 8, max(rank - 1, 0))), CHANNELS))
    own = with_windows(rank, rng) if rank else without_windows(rng)
    return keras.Model(x, [layer(x) for layer in own])


def test_the_sweep_leaves_no_layer_out():
    swept = {type(x) for rank in range(4) for x in side_by_side(rank, 0)._flatten_layers()}
    stock = {cls for cls in reading.READERS if cls.__module__.startswith("keras.src.layers")}
    assert stock <= swept


@pytest.mark.filterwarnings("ignore:You might experience inconsistencies")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", range(4))
def test_outputs_gradients_and_state(rank, seed):
    model, stock = twins(lambda: side_by_side(rank, seed))
    x, options = normal((2, *model.input_shape[1:]), seed), {"traced": BACKEND == "jax"}
    try:
        expected = forward_backward(stock, [x], training=True, **options)
    except ValueError as refusal:
        with pytest.raises(ValueError, match="Torch output_padding"):
            forward_backward(convert(model), [x], training=True, **options)
        assert "Torch output_padding" in str(refusal)
        return
    assert_close(forward_backward(convert(model), [x], training=True, **options), expected, 2e-5)
    with_kernels = {layer.name for layer in model._flatten_layers() if reading.has_kernel(layer)}
    rows = [row for row in report(model).layers if row.layer in with_kernels]
    assert all(row.route == "native" or row.reason == windows.UNEVEN for row in rows)
