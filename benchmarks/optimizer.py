"""One optimizer step over ResNet-50's variables."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import page
import settings
import tensorflow as tf
import torch

from keras_fastnorm import FusedOptimizer
from keras_fastnorm.tools.batch_size import memory
from keras_fastnorm.tools.timing import pairing

_ = functools.partial
_CASES: dict[str, tuple[Callable[[], Any], Callable[..., Any] | None]] = {
    "SGD with momentum": (_(keras.optimizers.SGD, momentum=0.9), _(torch.optim.SGD, momentum=0.9)),
    "Adam": (keras.optimizers.Adam, torch.optim.Adam),
    "AdamW, global_clipnorm, EMA": (
        _(keras.optimizers.AdamW, global_clipnorm=1.0, use_ema=True),
        None,
    ),
}
_WRAPS = (lambda optimizer: optimizer, FusedOptimizer)


class _Side:
    def __init__(self, optimizer: Any, gradients: list[tf.Tensor]) -> None:
        variables = [keras.Variable(g * 2) for g in gradients]
        optimizer.build(variables)
        self.eager = lambda: optimizer.apply(gradients, variables)
        function = tf.function(lambda g: optimizer.apply(g, variables))
        start = time.perf_counter()
        function.get_concrete_function(gradients)
        self.tracing = time.perf_counter() - start
        self.graph = lambda: function(gradients)
        memory.release()
        before = memory.resident_mb()
        self.extra_mb = memory.peak_during(lambda: [self.graph() for _ in range(3)]) - before


def _torch_step(make: Callable[..., Any], gradients: list[tf.Tensor]) -> Callable[[], object]:
    weights = [torch.nn.Parameter(torch.tensor(g.numpy()) * 2) for g in gradients]
    for weight in weights:
        weight.grad = weight.detach() / 2
    return make(weights, fused=True).step


def _call_ms(gradients: list[tf.Tensor]) -> float:
    idle = tf.function(lambda _: None)
    idle(gradients)
    return 1000 * pairing.timer(lambda: idle(gradients))()


def _gpu_route_ops(optimizer: Any, gradients: list[tf.Tensor]) -> int:
    """The ops that would each launch a kernel, in the graph that a GPU gets."""
    variables = [keras.Variable(g) for g in gradients]
    optimizer.build(variables)
    with mock.patch.dict(os.environ, KERAS_FASTNORM_ROUTE="framework"):
        step = tf.function(lambda g: optimizer.apply(g, variables)).get_concrete_function(gradients)
    free = ("Placeholder", "Const", "Identity", "NoOp", "ReadVariableOp", "AssignVariableOp")
    return sum(op.type not in free for op in step.graph.get_operations())


def _gpu_route_table(gradients: list[tf.Tensor]) -> str:
    rows = [
        [name, *(_gpu_route_ops(wrap(keras.optimizers.get(name)), gradients) for wrap in _WRAPS)]
        for name in ("Adam", "AdamW", "RMSprop")
    ]
    return page.table(["optimizer", "stock", "fused"], rows)


def _gradients() -> list[tf.Tensor]:
    weights = keras.applications.ResNet50(weights=None).trainable_weights
    return [tf.random.normal(weight.shape) for weight in weights]


def _steps(name: str) -> tuple[settings.Steps, list[str]]:
    (make, make_torch), gradients = _CASES[name], _gradients()
    _Side(FusedOptimizer("adam"), gradients[:2])  # the first trace loads libraries
    fused, stock = _Side(FusedOptimizer(make()), gradients), _Side(make(), gradients)
    steps = {"fused": fused.graph, "stock": stock.graph}
    steps |= {"fused eager": fused.eager, "stock eager": stock.eager}
    if make_torch:
        steps["torch"] = _torch_step(make_torch, gradients)
    return steps, [f"{stock.tracing:.2f} → {fused.tracing:.2f}", f"{fused.extra_mb:.0f}"]


def table() -> str:
    rows, gradients = [], _gradients()
    for name in _CASES:
        times, facts = settings.small_steps(functools.partial(_steps, name), 5)
        cell = functools.partial(_cell, times)
        peer = cell("torch", "fused") if "torch" in times else "no such option"
        rows.append(
            [name, cell("stock", "fused"), cell("stock eager", "fused eager"), peer, *facts]
        )
    header = ["optimizer", "graph, ms", "eager, ms", "PyTorch `fused=True` → our graph, ms"]
    return "\n\n".join(
        [
            page.table([*header, "tracing, s", "our steps' extra memory, MiB"], rows),
            f"Each graph time includes {_call_ms(gradients):.1f} ms that `tf.function` takes to "
            "pass the gradients in, which a step that computes them itself doesn't pay.",
            "Ops that compute, as traced for the `framework` route that a GPU takes without XLA:",
            _gpu_route_table(gradients),
        ]
    )


def _embedding_steps() -> tuple[settings.Steps, None]:
    """Steps of a model that is little else than its table, so that they time its update."""

    def step(wrap: Callable[[Any], Any]) -> Callable[[], object]:
        stack = [keras.layers.Embedding(100_000, 64), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((20,), dtype="int32"), *stack])
        model.compile(wrap(keras.optimizers.Adam()), "mse")
        return lambda: model.train_on_batch(tokens, targets)

    tokens, targets = tf.random.uniform((256, 20), 0, 100_000, tf.int32), tf.zeros((256, 1))
    return dict(zip(("stock", "fused"), map(step, _WRAPS), strict=True)), None


def embedding() -> str:
    cell = _cell(settings.small_steps(_embedding_steps, 11)[0], "stock", "fused")
    return page.table(["optimizer", "table", "step, ms"], [["Adam", "100,000 x 64", cell]])


def _cell(times: dict[str, list[float]], peer: str, ours: str) -> str:
    a, b = (1000 * statistics.median(times[name]) for name in (peer, ours))
    return f"{a:.1f} → {b:.1f}; **{pairing.ratio(times[peer], times[ours])}**"
