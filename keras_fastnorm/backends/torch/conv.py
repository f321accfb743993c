"""Keras' own choice of PyTorch's ops for a convolution, with fewer copies and little Python."""

from typing import Any

import torch
from torch.nn import functional

from keras_fastnorm.backends.torch import context
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Produced


def obstacle(conv: Conv, _: Context) -> str:
    return context.obstacle([conv.x, conv.kernel, conv.bias])


def applies(conv: Conv, _: Context) -> bool:
    return conv.windows is not None


def forward(conv: Conv) -> Produced:
    assert conv.windows is not None
    x, (rows, columns) = conv.x, conv.windows
    kernel, bias = keras_api.values_of((conv.kernel, conv.bias))
    if bias is not None:
        bias = bias.to(x.dtype)
    unpadded = not (rows.before or columns.before or rows.after or columns.after)
    if rows.kernel == columns.kernel == 1 and not conv.depthwise and unpadded:
        # As a matrix, the kernel needs no transposing.
        if rows.stride > 1 or columns.stride > 1:
            x = x[:, :: rows.stride, :: columns.stride]
        x, kernel = x.contiguous().view(-1, x.shape[3]), kernel.to(x.dtype).squeeze((0, 1))
        y = x @ kernel if bias is None else torch.addmm(bias, x, kernel)
        return Produced(y.view(conv.x.shape[0], rows.outputs, columns.outputs, kernel.shape[1]))
    padding = (rows.before, columns.before)
    if not (rows.is_symmetric and columns.is_symmetric):
        x = functional.pad(x, (0, 0, columns.before, columns.after, rows.before, rows.after))
        padding = (0, 0)
    kernel = _Arranged.apply(kernel, conv.depthwise, x.dtype)
    strides, groups = (rows.stride, columns.stride), x.shape[3] if conv.depthwise else 1
    y = torch.conv2d(x.contiguous().permute(0, 3, 1, 2), kernel, bias, strides, padding, 1, groups)
    return Produced(y.permute(0, 2, 3, 1))


class _Arranged(torch.autograd.Function):
    """Casts and transposes in one copy, each way. Autograd would take two on the way back."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, depthwise: bool, dtype: torch.dtype) -> Any:
        ctx.dtype, ctx.back = kernel.dtype, (2, 3, 0, 1) if depthwise else (2, 3, 1, 0)
        order = (2, 3, 0, 1) if depthwise else (3, 2, 0, 1)
        return kernel.permute(order).to(dtype, copy=True, memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        stored = gradient.permute(ctx.back)
        return stored.to(ctx.dtype, copy=True, memory_format=torch.contiguous_format), None, None
