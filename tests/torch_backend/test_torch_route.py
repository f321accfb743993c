"""What runs on PyTorch, and its own transformations."""

import collections
import functools

import keras
import pytest
import torch
from models import Norm, conv, functional, residual, twins
from optimizer_table import Twins, adam
from support import (
    LOSS,
    NormPair,
    assert_close,
    assert_no_less_accurate,
    exact_pass,
    images,
    norm_rows,
    normal,
    residual_network,
    route_of,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from keras_fastnorm import FastNormCallback, convert, optimizers
from keras_fastnorm.backends.torch import compat


class Recorder(TorchDispatchMode):
    """Counts ops: all of them, and those that write a tensor of at least `size` elements."""

    def __init__(self, size=0):
        super().__init__()
        self.size, self.ops, self.passes = size, collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name, first = function.overloadpacket.__name__, keras.tree.flatten(result)[:1]
        self.ops[name] += 1
        shares = function.is_view or name == "_lazy_clone"
        if not shares and any(getattr(x, "numel", int)() >= self.size for x in first):
            self.passes[name] += 1
        return result


@pytest.fixture
def unseen_modes(monkeypatch):
    """Else a recorder would itself send every layer to Keras' own code."""
    monkeypatch.setattr(compat, "has_modes", lambda: False)


@pytest.mark.usefixtures("unseen_modes")
@pytest.mark.parametrize("shape", [(4, 6, 6, 8), (16, 9, 8), (2, 3, 4, 5, 8)])
@pytest.mark.parametrize(
    ("dtype", "passes"),
    [
        ("bfloat16", ["native_batch_norm", "native_batch_norm_backward"]),  # as on a GPU
        ("float32", ["addcmul", "addcmul", "addcmul_"]),
    ],
)
def test_a_channels_last_input_is_never_copied(framework_route, shape, dtype, passes):
    layer = NormPair(shape, "relu", dtype=dtype if dtype == "float32" else f"mixed_{dtype}").fused
    x, shortcut = (keras.ops.cast(normal(shape, i), dtype).requires_grad_() for i in range(2))
    with Recorder(x.numel()) as recorder:
        y = layer(x, residual=shortcut, training=True)
        (dx,) = torch.autograd.grad(y, x, shortcut.detach())
    assert y.is_contiguous() and dx.is_contiguous()
    assert recorder.passes == collections.Counter([*passes, "add_", "relu_", "threshold_backward"])


@pytest.mark.parametrize("route", ["native", "framework"], indirect=True)
def test_a_long_batch_is_no_less_accurate_than_stock(route):
    x = normal((4, 112, 112, 16), mean=1)
    pair = NormPair(x.shape)
    exact = exact_pass(pair.fused, x)
    assert_no_less_accurate(*pair.passes(x), exact)


def test_forward_mode():
    pair, results = NormPair((4, 5, 3), "silu"), []
    x, dx = (torch.tensor(normal((4, 5, 3), i)) for i in range(2))
    for call in (pair.call_fused, pair.call_stock):
        with forward_ad.dual_level():
            results.append(forward_ad.unpack_dual(call(forward_ad.make_dual(x, dx))).tangent)
    assert_close(*results)


def test_gradient_penalty(route):
    pair, results = NormPair((4, 5, 3), "silu"), []
    for layer, call in ((pair.fused, pair.call_fused), (pair.stock, pair.call_stock)):
        x = torch.tensor(normal((4, 5, 3)), requires_grad=True)
        (dx,) = torch.autograd.grad(call(x, x * x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), [x, layer.gamma.value]))
    assert_close(*results)
    assert route_of(pair.fused) == route


def test_adam_is_one_fused_op(framework_route, unseen_modes):
    optimizer, variables = Twins(adam()).run(1).sides[0]
    with Recorder() as recorder:
        optimizer.apply([torch.ones(v.shape) for v in variables], variables)
    assert [op for op in recorder.ops if op.startswith("_f")] == ["_fused_adam_"]


def test_other_dtypes_go_to_keras_own_code_and_say_so():
    def variable(value, name):
        return keras.Variable(value, dtype="bfloat16", name=name)

    twins = Twins(adam(), [(5,)], variable).run(2)
    twins.check("framework", 0)
    assert "float32" in optimizers.route_of(twins.fused).reason


def test_a_forward_hook_still_sees_its_layer():
    seen = []
    for model in map(lambda f, m: f(m), (convert, lambda m: m), twins(residual)):
        for name in ("stem", "sum"):
            model.get_layer(name).register_forward_hook(lambda _, args, y: seen.append(y))
        model(normal((2, 8, 8, 3)), training=True)
    assert_close(seen[:2], seen[2:])


def test_torch_compile(framework_route):
    """Traced as `jit_compile=True` does it, but run without generating code."""
    model, stock = twins(residual)
    x = torch.tensor(normal((2, 8, 8, 3)))
    compiled = torch.compile(convert(model), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, training=True), stock(x, training=True))
    assert_close(model.weights, stock.weights)


class Branching(keras.Layer):
    def call(self, x):
        return x * 2 if x.sum() > 0 else x * 2.0

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    "route",
    ["native", *(pytest.param(r, marks=pytest.mark.slow) for r in ("triton", "framework"))],
    indirect=True,
)
@pytest.mark.parametrize(
    "breaks_in", [pytest.param("a layer", marks=pytest.mark.slow), "the scaler"]
)
def test_a_compiled_step_with_a_graph_break(route, breaks_in, monkeypatch):
    def make():
        middle = Branching() if breaks_in == "a layer" else keras.layers.Identity()
        return functional(lambda x: Norm()(conv()(middle(keras.layers.ReLU()(Norm()(x))))))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, stock = twins(make)
    for each in (model, stock):
        optimizer = keras.optimizers.Adam(epsilon=0.01)
        if breaks_in == "the scaler":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        each.compile(optimizer, "mse", jit_compile=each is model)
        data = normal((4, 8, 8, 3)), normal((4, 8, 8, 4), 1)
        callbacks = [FastNormCallback("float32")] * (each is model)
        each.fit(*data, batch_size=2, shuffle=False, verbose=0, callbacks=callbacks)
    assert_close(model.weights, stock.weights)


@pytest.mark.slow
def test_fit_with_jit_compile():
    results = []
    for callbacks in ([], [FastNormCallback("float32")]):
        model = residual_network(fused=False)
        model.compile(keras.optimizers.Adam(epsilon=0.01), LOSS, jit_compile=True)
        model.fit(*images(), batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
        results.append(model.get_weights())
    assert_close(*results)
    assert {row.route for row in norm_rows(model)} == {"native"}
