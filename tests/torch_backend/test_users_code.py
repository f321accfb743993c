"""What users do with PyTorch around a converted model works as in stock."""

import keras
import pytest
import torch
from keras import layers
from models import Norm, twins
from support import assert_close, forward_backward, normal, route_of, run_python
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from keras_fastnorm import FastNormCallback, convert, hardware, report

X = torch.as_tensor(normal((2, 6, 16)))
pytestmark = pytest.mark.usefixtures("native_for_any_shape")


def network():
    stack = layers.Conv1D(16, 3), Norm(), layers.ReLU(), layers.LayerNormalization()
    return keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Dense(4)])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(pre_dispatch):
    model, stock = twins(network)
    convert(model)(X)
    traced = make_fx(lambda x: model(x), pre_dispatch=pre_dispatch)(X)
    assert_close(traced(2 * X + 1), stock(2 * X + 1))
    assert all(row.route != "native" for row in report(model).layers)


def test_counting_flops():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(X, training=True).sum().backward()
        return counter.get_total_flops()

    model, stock = twins(network)
    assert flops(convert(model)) == flops(stock) > 0


def after_the_layer(layer, x):
    y = layer(x)
    y += x
    return y


def around_the_layer(layer, x):
    x = x * 1
    x += layer(x)
    return x


class Changing(layers.Layer):
    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.change = layer, change
        self.layer.build(X.shape)
        self.built = True

    def call(self, x):
        return self.change(self.layer, x)


LAYERS = {
    "leaky": lambda: layers.Conv1D(16, 1, activation="leaky_relu"),
    "relu6": lambda: layers.Conv1D(16, 3, padding="same", activation="relu6"),
    "gelu": lambda: layers.Dense(16, "gelu"),
    "depthwise": lambda: layers.DepthwiseConv1D(2, padding="same"),
    "transposed": lambda: layers.Conv1DTranspose(16, 1),
    "pool": lambda: layers.MaxPooling1D(2, 1, "same"),
    "norm": Norm,
    "layer norm": layers.LayerNormalization,
    "rms norm": layers.RMSNormalization,
    "group norm": lambda: layers.GroupNormalization(2),
}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("change", [after_the_layer, around_the_layer])
@pytest.mark.parametrize("case", LAYERS)
def test_whatever_stock_may_change_in_place_a_user_still_may(case, change, captured):
    def run(model):
        call = (lambda x: model(x, training=True)) if captured else lambda x: change(model.layer, x)
        return forward_backward(model, [X], call)

    model, stock = twins(lambda: Changing(LAYERS[case](), change))
    try:
        expected = run(stock)
    except RuntimeError as error:
        assert "inplace" in str(error)
        pytest.skip("stock refuses it too")
    assert_close(run(convert(model)), expected, 2e-5)
    assert route_of(model.layer) == "native"


def test_a_card_that_cuda_cannot_use(monkeypatch):
    def unusable(*args):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("get_device_capability", "get_device_name", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, unusable)
    model = network()
    model.compile("sgd", "mse")
    model.fit(X, X[:, :4, :4], verbose=0, callbacks=[FastNormCallback("auto")])
    assert (hardware.has_gpu(), route_of(model.layers[1])) == (False, "native")


def test_our_kernels_keep_their_threads_when_openmp_binds_its_own():
    script = """
        import os
        cores = len(os.sched_getaffinity(0))
        import keras, numpy as np, torch
        import keras_fastnorm
        from keras_fastnorm.native import library
        keras_fastnorm.FusedBatchNormalization()(np.ones((4096, 64), "float32"), training=True)
        masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
        print(library.require().threads == torch.get_num_threads())
        print(len(set().union(*masks)) == cores)
    """
    assert run_python(script, OMP_PROC_BIND="close", OMP_NUM_THREADS="2").split() == ["True"] * 2
