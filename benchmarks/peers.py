"""The same training step in Keras 2 and in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from keras import layers
from torch import nn

from keras_fastnorm.compat import graph_api
from keras_fastnorm.tools.cli import workloads


def _batch(workload: workloads.Workload) -> tuple[np.ndarray, np.ndarray]:
    rng, size = np.random.default_rng(0), workload.image_size or 224
    images = rng.random((workload.batch_size, size, size, 3), np.float32)
    return images, rng.integers(0, 1000, workload.batch_size)


def tf_keras_step(**fields: Any) -> Callable[[], float]:
    import tf_keras

    workload = workloads.Workload(**fields)
    x, y = _batch(workload)
    model = getattr(tf_keras.applications, workload.model)(weights=None, input_shape=x.shape[1:])
    model.compile(tf_keras.optimizers.SGD(1e-4, 0.9), "sparse_categorical_crossentropy")
    return lambda: float(model.train_on_batch(x, y))


def torch_step(**fields: Any) -> Callable[[], float]:
    workload = workloads.Workload(**fields)
    x, y = map(torch.from_numpy, _batch(workload))
    return plain_step(workloads.load(workload, fused=False), x, y, compiled=workload.mode == "xla")


def plain_step(
    source: Any, x: Any, y: Any, half: bool = False, compiled: bool = False
) -> Callable[[], float]:
    """Channels last, with the fused optimizer; in float16, with autocast and loss scaling."""
    model = Translated(source).to(x.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True)
    scaler = torch.amp.GradScaler(x.device.type, enabled=half)
    forward = torch.compile(model) if compiled else model

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16, enabled=half):
            loss = nn.functional.cross_entropy(forward(x.permute(0, 3, 1, 2)), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return float(loss.detach())

    return step


class Translated(nn.Module):
    """A `keras.applications` architecture, as a PyTorch user would write it.

    That is: padding inside the convolution, no bias before a norm, and ReLU in place.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.steps, self.first = [], id(model.input)
        for node in graph_api.nodes_of(model):
            function = _translate(node.operation, node.input_tensors[0], node.outputs[0])
            if isinstance(function, nn.Module):
                self.add_module(node.operation.name, function)
            self.steps.append((function, [id(x) for x in node.input_tensors], id(node.outputs[0])))
        self.last_use = {key: out for _, keys, out in self.steps for key in keys}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = {self.first: x}
        for function, keys, out in self.steps:
            x = values[out] = function(*(values[key] for key in keys))
            for key in keys:
                if self.last_use[key] == out:
                    del values[key]
        return x


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "relu": lambda: nn.ReLU(inplace=True),
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
}
_PLAIN: dict[type, Callable[..., Any]] = {
    layers.Add: torch.add,
    layers.Multiply: torch.mul,
    layers.Concatenate: lambda *xs: torch.cat(xs, 1),
    layers.GlobalAveragePooling2D: lambda x: nn.functional.adaptive_avg_pool2d(x, 1),
    **dict.fromkeys(
        (layers.ZeroPadding2D, layers.Reshape, layers.Rescaling, layers.Normalization), lambda x: x
    ),
}


def _translate(layer: Any, x: Any, y: Any) -> Callable[..., Any]:
    inputs, outputs = x.shape[-1], y.shape[-1]
    if isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D):
        size, activation = layer.kernel_size[0], layer.activation.__name__
        groups = inputs if isinstance(layer, layers.DepthwiseConv2D) else 1
        bias = activation != "linear"
        conv = nn.Conv2d(inputs, outputs, size, layer.strides, size // 2, groups=groups, bias=bias)
        return nn.Sequential(conv, _ACTIVATIONS[activation]())
    if isinstance(layer, layers.BatchNormalization):
        return nn.BatchNorm2d(inputs, layer.epsilon)
    if isinstance(layer, layers.Activation):
        return _ACTIVATIONS[layer.activation.__name__]()
    if isinstance(layer, layers.ReLU):
        return nn.ReLU6(inplace=True) if layer.max_value else nn.ReLU(inplace=True)
    if isinstance(layer, layers.MaxPooling2D):
        return nn.MaxPool2d(layer.pool_size, layer.strides, layer.pool_size[0] // 2)
    if isinstance(layer, layers.AveragePooling2D):
        return nn.AvgPool2d(layer.pool_size, layer.strides)
    if isinstance(layer, layers.Dropout):
        keep = 1 - layer.rate
        return lambda x: x * x.new_empty((len(x), 1, 1, 1)).bernoulli_(keep).div_(keep)
    if isinstance(layer, layers.Dense):
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
    return _PLAIN[type(layer)]
