"""What is particular to the Triton route. The contract tests run on it too."""

import keras
import numpy as np
import pytest
import torch
from models import residual, twins
from optimizer_table import EVERYTHING, RULES, Twins, adam
from support import (
    LOSS,
    NormPair,
    assert_close,
    assert_no_less_accurate,
    exact_pass,
    forward_backward,
    images,
    norm_rows,
    normal,
    residual_network,
    route_of,
)
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils.checkpoint import checkpoint
from triton_support import guard

from keras_fastnorm import FastNormCallback, convert, optimizers
from keras_fastnorm.backends.torch.triton import norm_launches, sample_norm_launches

pytestmark = pytest.mark.usefixtures("triton_route")
tensor = keras.ops.convert_to_tensor
UNACCUMULATED = {**EVERYTHING, "gradient_accumulation_steps": None}


@pytest.mark.parametrize("shape", [(1100, 40), (513, 33), (9000, 2)])
def test_several_chunks_merge(shape):
    assert norm_launches.tiling(shape).chunks > 1
    x = normal(shape, mean=3) + np.linspace(0, 50, shape[0], dtype="float32")[:, None]
    pair = NormPair(shape)
    exact = exact_pass(pair.fused, x)
    fused, stock = pair.passes(x)
    assert_close(fused, exact)
    assert_no_less_accurate(fused.outputs, stock.outputs, exact.outputs)
    again = forward_backward(pair.fused, [x], training=True)
    assert_close(again[:3], fused[:3], 0)


@pytest.mark.parametrize("shape", [(1, 1), (2**31 + 5, 3), (256, 112, 112, 2048), (7, 2**20 + 1)])
def test_a_tiling_covers_its_rows_with_no_empty_chunk(shape):
    chunks, blocks, (rows, groups, span), (align, width, height) = norm_launches.tiling(shape)
    assert (chunks - 1) * span < rows <= chunks * span and span % height == 0
    assert chunks <= height and groups * align == shape[-1] <= blocks * width


def test_inputs_that_are_strided_or_misaligned():
    pair, whole = NormPair((6, 5, 8), "silu"), tensor(normal((1 + 6 * 5 * 8,)))
    pair.check(whole[1:].view(6, 5, 8), whole[1:].view(8, 5, 6).permute(2, 1, 0))
    assert route_of(pair.fused) == "triton"


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("way", ["twice", "batched", "checkpoint", "stateless"])
def test_other_ways_to_differentiate(activation, training, way):
    pair, results = NormPair((4, 3), activation), []
    for layer, call in ((pair.fused, pair.call_fused), (pair.stock, pair.call_stock)):

        def f(x, call=call):
            return call(x, x * x, training=training).sin()

        x = tensor(normal((4, 3))).requires_grad_()
        sources = [x, layer.gamma.value, layer.beta.value]
        if way == "twice":
            first = torch.autograd.grad(f(x).sum(), sources, create_graph=True)
            results.append(torch.autograd.grad(sum(g.square().sum() for g in first), sources))
        elif way == "batched":
            results.append(torch.autograd.functional.jacobian(f, x, vectorize=True))
        elif way == "checkpoint":
            y = checkpoint(f, x, use_reentrant=False)
            results.append(torch.autograd.grad(y.sum(), sources))
        else:
            with keras.StatelessScope():
                results.append(torch.autograd.grad(f(x).sum(), x))
    assert_close(*results)
    assert route_of(pair.fused) == "triton"


def test_torch_func_takes_another_route_and_says_so():
    pair, x = NormPair((4, 3), "silu"), tensor(normal((2, 4, 3)))
    calls = pair.call_fused, pair.call_stock
    assert_close(*(torch.vmap(lambda x, f=f: f(x, training=False))(x) for f in calls))
    assert "torch.func" in norm_rows(pair.fused)[0].reason


@RULES
def test_each_rule_with_all_passes_inside(make):
    pair = Twins(lambda: make(**UNACCUMULATED)).run(4)
    pair.check("triton")
    assert "Keras" not in optimizers.route_of(pair.fused).reason


@pytest.mark.parametrize("make", [keras.optimizers.Lamb, keras.optimizers.Adam])
def test_the_optimizer_stays_inside_its_tensors(make):
    """The kernel finds these by their addresses, where the fixture can't guard them."""
    pair = Twins(lambda: make(clipnorm=1.0, use_ema=True), [(2048,), (2049,), (3,), (4100,)])
    optimizer, variables = pair.sides[0]
    optimizer.build(variables)
    checks = []

    def guarded(x, offset):
        inside, check = guard(torch.cat([x.new_zeros(offset), x.detach()])[offset:])
        checks.append(check)
        return inside

    for index, variable in enumerate([*variables, *optimizer.variables[2:]]):
        variable.value.data = guarded(variable.value, int(index == 3))
    pair.run(2, lambda gradients, _: [guarded(g, 0) for g in gradients]).check("triton")
    for check in checks:
        check()


def test_a_variable_of_another_dtype_leaves_the_step_to_keras():
    def variable(value, name):
        return keras.Variable(value, dtype="bfloat16" if name == "v1" else "float32", name=name)

    pair = Twins(adam(weight_decay=0.1), [(5,), (4,), (3,)], variable).run(2)
    pair.check("framework", 0)
    assert "float32" in optimizers.route_of(pair.fused).reason


def test_state_of_the_wrong_size_is_refused():
    optimizer, variables = Twins(adam(), [(5,)]).run(1).sides[0]
    optimizer.variables[-1].value.data = tensor(normal((4,)))
    with pytest.raises(ValueError, match="its variable's size"):
        optimizer.apply([tensor(normal((5,)))], variables)


def test_autograd_notices_a_step_between_its_passes():
    optimizer, variables = Twins(adam(), [(5,)]).run(1).sides[0]
    loss = variables[0].value.square().sum()
    optimizer.apply([tensor(normal((5,)))], variables)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def targets(backend):
    return [str(node.target) for graph in backend.fw_graphs for node in graph.graph.nodes]


def test_torch_compile_keeps_the_kernels_and_the_merging():
    torch.compiler.reset()
    (model, stock), backend = twins(residual), AotEagerAndRecordGraphs()
    convert(model)(normal((2, 8, 8, 3)))  # Keras notes a first call, and would be compiled again
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for seed in range(2):
        x = normal((2, 8, 8, 3), seed)
        ours = forward_backward(model, [x], lambda x: compiled(x, training=True))
        assert_close(ours, forward_backward(stock, [x], training=True))
    assert len(backend.graphs) == 1
    assert targets(backend).count("keras_fastnorm.triton.default") == len(norm_rows(model))
    assert not any("relu" in target for target in targets(backend))

    for each in (model, stock):
        each.get_layer("act").activation = keras.activations.tanh
    assert_close(compiled(tensor(x), training=True), stock(x, training=True))


def test_a_compiled_training_step_is_one_graph(monkeypatch):
    torch.compiler.reset()
    backend, real, results = AotEagerAndRecordGraphs(), torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f: real(f, backend=backend, fullgraph=True))
    for callbacks in ([FastNormCallback("float32")], []):
        model = residual_network(fused=False, size=4)
        optimizer = keras.optimizers.Adam(epsilon=0.01, global_clipnorm=1.0)
        model.compile(optimizer, LOSS, jit_compile=bool(callbacks))
        model.fit(*images(8, 4), batch_size=4, shuffle=False, verbose=0, callbacks=callbacks)
        results.append((model.get_weights(), optimizer.variables))
    assert_close(*results)
    assert len(backend.graphs) == 1
    assert targets(backend).count("keras_fastnorm.triton.default") == 2 * 5  # both passes
    before_functionalizing = [str(node.target) for node in backend.graphs[0].graph.nodes]
    assert before_functionalizing.count("keras_fastnorm.update.default") == 1


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((70, 100), keras.layers.LayerNormalization),
        ((3, 2100), keras.layers.RMSNormalization),
        ((300, 18), lambda: keras.layers.GroupNormalization(2)),
    ],
)
def test_sample_norms_of_several_tiles_at_a_large_mean(shape, make, monkeypatch):
    monkeypatch.setattr(sample_norm_launches, "_MOST_PROGRAMS", 2)
    model, stock = twins(lambda: keras.Sequential([keras.Input(shape), make()]))
    x = normal((2, *shape), mean=10)
    ours = forward_backward(convert(model), [x])
    assert_close(ours, forward_backward(stock, [x]), 2e-5)
    assert_close(forward_backward(model, [x]), ours, 0)
    assert route_of(model.layers[0]) == "triton"
