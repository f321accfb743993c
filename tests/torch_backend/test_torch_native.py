"""The native kernels under all that PyTorch does with a model."""

import keras
import pytest
import torch
from keras import layers
from models import Norm, every_kernel, twins
from support import assert_close, forward_backward, norm_rows, normal, run_python
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils.checkpoint import checkpoint

from keras_fastnorm import convert
from keras_fastnorm.backends.torch import NATIVE_RUNS
from keras_fastnorm.ops.activations import RELU
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.windows import Axis

pytestmark = [
    pytest.mark.usefixtures("native_for_any_shape"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="Keras would use the GPU"),
]
X = normal((2, 4, 4, 2))


def network():
    inputs = keras.Input(X.shape[1:])
    x = layers.Activation("silu")(Norm()(inputs))
    x = layers.DepthwiseConv2D(3, padding="same", bias_initializer="ones")(x)
    x = layers.ReLU()(layers.Add()([Norm(trainable=False)(x), inputs]))
    return keras.Model(inputs, layers.Conv2D(3, 2, 2)(x))


def gradients(y, sources, **options):
    return torch.autograd.grad(y.sin().sum(), sources, materialize_grads=True, **options)


def twice(f, x, sources):
    first = gradients(f(x), sources, create_graph=True)
    return gradients(torch.cat([g.flatten() for g in first]), sources)


def strided(f, x, sources):
    y = f(x.transpose(1, 2))
    return torch.autograd.grad(y, sources, y.detach().transpose(1, 2))


def without_gradients(f, x, sources):
    with torch.no_grad():
        first = f(x)
    with torch.inference_mode():
        return first, f(x)


WAYS = {
    "double backward": twice,
    "strided": strided,
    "no_grad": without_gradients,
    "batched": lambda f, x, _: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "checkpoint": lambda f, x, sources: gradients(checkpoint(f, x, use_reentrant=False), sources),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    ("make", "training"), [(network, True), (network, False), (every_kernel, True)]
)
def test_autograd(way, make, training):
    (model, stock), results = twins(make), []
    for each in (convert(model), stock):
        x = torch.tensor(X, requires_grad=True)
        sources = [x, *(w.value for w in each.trainable_weights)]
        results.append(way(lambda x, each=each: each(x, training=training), x, sources))
    assert_close(*results, 1e-4 if way is twice else 1e-5)
    assert {row.route for row in norm_rows(model)} == {"native"}


@pytest.mark.parametrize("transform", ["grad", "jacfwd", "vmap"])
def test_torch_func(transform):
    (model, stock), x = twins(network), torch.tensor(X)
    convert(model)(x)
    x = torch.stack([x, x * x]) if transform == "vmap" else x
    run = getattr(torch.func, transform)
    assert_close(*(run(lambda x, m=m: m(x).sin().sum())(x) for m in (model, stock)))
    assert all("torch.func" in row.reason for row in norm_rows(model))


@pytest.mark.parametrize(("make", "count"), [(network, 5), (every_kernel, 11)])
def test_torch_compile_keeps_the_kernels_in_one_graph(make, count):
    torch.compiler.reset()
    (model, stock), backend = twins(make), AotEagerAndRecordGraphs()
    convert(model)(X)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for x in (X, X + 1):
        ours = forward_backward(model, [x], lambda x: compiled(x, training=True))
        assert_close(ours, forward_backward(stock, [x], training=True))
    (graph,) = backend.fw_graphs
    targets = [str(node.target) for node in graph.graph.nodes]
    assert targets.count("keras_fastnorm.native.default") == count


@pytest.mark.parametrize("way", ["export", "trace"])
@pytest.mark.parametrize("route", ["native", "triton"], indirect=True)
def test_exports_hold_no_op_of_ours(route, way):
    (model, stock), x = twins(network), torch.tensor(X)
    convert(model)(x)
    if way == "export":
        program = torch.export.export(model, (x,)).module()
    else:
        program = torch.jit.trace(model, x, check_trace=False)
    graph = str(program.graph if way == "export" else program.inlined_graph)
    assert not any(sign in graph for sign in ("keras_fastnorm::", "ops.keras_fastnorm", "^_"))
    assert_close(program(x + 1), stock(x + 1))


def test_two_processes_and_forked_workers(tmp_path):
    """A forked worker has none of the threads that its parent's kernels ran on."""
    script = """
        import os, sys, torch, keras_fastnorm as fastnorm
        from support import LOSS, assert_close, images, normal, residual_network

        def collate(batch):
            torch.set_num_threads(2)
            x = torch.from_numpy(normal((16, 64, 64, 8)))
            with torch.no_grad():  # or PyTorch would copy x, on threads that a fork has lost
                norm(x, training=True)
            return fastnorm.report(norm)[0].route

        rank = int(os.fork() == 0)
        torch.set_num_threads(2)
        norm = fastnorm.FusedBatchNormalization()
        collate(None)
        loader = torch.utils.data.DataLoader(
            [0], collate_fn=collate, num_workers=1, timeout=120, multiprocessing_context="fork"
        )
        assert list(loader) == ["native"]

        store = f"file://{sys.argv[1]}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        x, y = (torch.tensor(a[rank::2]) for a in images())
        results = []
        for prepare in (fastnorm.convert, lambda model: model):
            model = prepare(residual_network(False))
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            for _ in range(3):
                LOSS(y, parallel(x, training=True)).backward()
            results.append([w.value.grad for w in model.trainable_weights] + model.weights)
            from support import norm_rows
            routes = {row.route for row in norm_rows(model)}
            assert routes == ({"native"} if len(results) == 1 else {"stock"})
        assert_close(*results)
        torch.distributed.destroy_process_group()
        print("worker" if rank else os.wait()[1], flush=True)
    """
    printed = run_python(script, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert printed.split() == ["worker", "0"]


NORM, ONES = BatchNorm(axis=1, epsilon=1e-3, activation=RELU, training=True), [torch.ones(3)] * 4
CONV = Conv(layout="plain", axes=(Axis(3),) * 2, same=True)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (
            NORM.forward(torch.ones(2, 3), *ONES, torch.ones(2, 4)),
            r"`residual`.*\(2, 3\).*\(2, 4\)",
        ),
        (NORM.forward(torch.ones(2, 5), *ONES), r"`mean`.*\(5,\).*\(3,\)"),
        (NORM.statistics(torch.ones(2, 3, dtype=torch.int8), ONES[0]), "`x` to be float32"),
        (NORM.statistics(torch.ones(2, 3, device="meta"), ONES[0]), "on the CPU.*meta"),
        (NORM.forward(torch.ones(2, 3), *ONES[:2]), "at least 4 inputs"),
        (
            CONV.forward(torch.ones(1, 4, 4, 3), torch.ones(3, 3, 2, 1), *[None] * 6),
            r"\(1, 4, 4, 3\)",
        ),
        (
            CONV.forward(torch.ones(1, 4, 4, 2), torch.ones(3, 3, 2, 1).half(), *[None] * 6),
            "float16",
        ),
    ],
)
def test_bad_operands_are_named(launch, words):
    with pytest.raises(ValueError, match=words):
        NATIVE_RUNS[0](launch)


def test_bad_operands_of_the_ops_are_named():
    with pytest.raises(ValueError, match=r"`y`.*\(3,\).*\(4,\)"):
        attributes = repr(RELU.attributes())
        torch.ops.keras_fastnorm.native("activate", [torch.ones(3)], attributes, [4], [1], "own")
    with pytest.raises(ValueError, match=r"`gradient`.*\(3,\).*\(4,\)"):
        operands = [torch.ones(4)], [torch.ones(3)], [], [], torch.ones(6), [False]
        torch.ops.keras_fastnorm.update(*operands, "sgd", "none", True)
