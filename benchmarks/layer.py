"""Norm + ReLU, forward and backward, against its peers and the memory's bandwidth."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import keras
import page
import settings
import tensorflow as tf
import tf_keras
import torch

from keras_fastnorm import FusedBatchNormalization
from keras_fastnorm.tools.timing import pairing

SHAPES = ((32, 56, 56, 256), (32, 28, 28, 128), (32, 7, 7, 2048))
# Forward: read x twice and write y. Backward: read x and dy twice and write dx.
_PASSES = 8
_PEERS = ("stock Keras 3", "tf_keras", "FusedBatchNormV3", "PyTorch")

Step = Callable[[], object]


def _traced(forward: Callable[[Any], Any], weights: Callable[[], Any], x: Any, dy: Any) -> Step:
    @tf.function
    def both(x: Any, dy: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = forward(x)
        return y, tape.gradient(y, [x, weights()], dy)

    forward(x)
    return lambda: both(x, dy)


def _steps(shape: tuple[int, ...]) -> tuple[dict[str, Step], None]:
    x, dy = tf.random.normal(shape), tf.random.normal(shape)

    def of(norm: Any, after: Callable[[Any], Any] = tf.nn.relu) -> Step:
        return _traced(
            lambda x: after(norm(x, training=True)), lambda: norm.trainable_weights, x, dy
        )

    affine = [tf.Variable(tf.ones(shape[-1])) for _ in range(2)]

    def raw(x: Any) -> Any:
        return tf.nn.relu(tf.compat.v1.nn.fused_batch_norm(x, *affine)[0])

    torch_x, torch_dy = (torch.tensor(t.numpy()).permute(0, 3, 1, 2) for t in (x, dy))
    module, out = torch.nn.BatchNorm2d(shape[-1]), torch.empty_like(torch_dy)
    sources, plain = [torch_x.requires_grad_(), *module.parameters()], torch_x.detach()
    return {
        "fused": of(FusedBatchNormalization(activation="relu"), lambda y: y),
        "stock Keras 3": of(keras.layers.BatchNormalization()),
        "tf_keras": of(tf_keras.layers.BatchNormalization()),
        "FusedBatchNormV3": _traced(raw, lambda: affine, x, dy),
        "PyTorch": lambda: torch.autograd.grad(module(torch_x).relu_(), sources, torch_dy),
        "c = a + b": lambda: torch.add(plain, torch_dy, out=out),
    }, None


def table() -> str:
    rows, note = [], ""
    for shape in SHAPES:
        times, _ = settings.small_steps(functools.partial(_steps, shape), 7)
        ms = {name: 1000 * statistics.median(values) for name, values in times.items()}
        cells = [f"{ms[p]:.1f} ms; {pairing.ratio(times[p], times['fused'])}" for p in _PEERS]
        rows.append(["x".join(map(str, shape)), f"**{ms['fused']:.1f} ms**", *cells])
        if shape == SHAPES[0]:
            size = 4 * math.prod(shape) / 1e6
            share = pairing.ratio([t / 3 * _PASSES for t in times["c = a + b"]], times["fused"])
            note = (
                f"On the largest shape the fused layer's {_PASSES} passes over the tensor move "
                f"{_PASSES * size / ms['fused']:.0f} GB/s. That is {share} the memory's bandwidth, "
                f"measured as PyTorch's `c = a + b` into a reused buffer "
                f"({3 * size / ms['c = a + b']:.0f} GB/s)."
            )
    return f"{page.table(['shape', 'fused', *_PEERS], rows)}\n\n{note}"
