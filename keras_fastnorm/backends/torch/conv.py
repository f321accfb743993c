"""A 2D convolution by the same PyTorch ops as Keras, with fewer copies and little Python."""

from typing import Any

import torch
from torch.nn import functional

from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context


def applies(node: Node, _: Context) -> bool:
    bare = node.op.is_bare(node.inputs) and node.op.prologue is None
    return bare and node.op.windows(*node.inputs[:2]) is not None


def forward(op: Conv, x: Any, kernel: Any, bias: Any, *_: Any) -> list[Any]:
    y = _convolved(op, x, kernel, bias)
    return [y if op.activation.name == "linear" else op.activation(y)]


def _convolved(op: Conv, x: Any, kernel: Any, bias: Any) -> Any:
    (count, height, width, _), depthwise = x.shape, op.layout == "depthwise"
    rows, columns = op.axes[0].window(height, op.same), op.axes[1].window(width, op.same)
    if bias is not None:
        bias = bias.to(x.dtype)
    unpadded = not (rows.before or columns.before or rows.after or columns.after)
    if rows.kernel == columns.kernel == 1 and not depthwise and unpadded:
        # As a matrix, the kernel needs no transposing.
        if rows.stride > 1 or columns.stride > 1:
            x = x[:, :: rows.stride, :: columns.stride]
        x, kernel = x.contiguous().view(-1, x.shape[3]), kernel.to(x.dtype).squeeze((0, 1))
        y = x @ kernel if bias is None else torch.addmm(bias, x, kernel)
        return y.view(count, rows.outputs, columns.outputs, kernel.shape[1])
    padding = (rows.before, columns.before)
    if not (rows.is_symmetric and columns.is_symmetric):
        x = functional.pad(x, (0, 0, columns.before, columns.after, rows.before, rows.after))
        padding = (0, 0)
    kernel = _Arranged.apply(kernel, depthwise, x.dtype)
    strides, groups = (rows.stride, columns.stride), x.shape[3] if depthwise else 1
    y = torch.conv2d(x.contiguous().permute(0, 3, 1, 2), kernel, bias, strides, padding, 1, groups)
    return y.permute(0, 2, 3, 1)


class _Arranged(torch.autograd.Function):
    """Casts and transposes a kernel in one copy each way. Autograd's backward would take two."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, depthwise: bool, dtype: torch.dtype) -> Any:
        ctx.dtype, ctx.back = kernel.dtype, (2, 3, 0, 1) if depthwise else (2, 3, 1, 0)
        order = (2, 3, 0, 1) if depthwise else (3, 2, 0, 1)
        return kernel.permute(order).to(dtype, copy=True, memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        stored = gradient.permute(ctx.back)
        return stored.to(ctx.dtype, copy=True, memory_format=torch.contiguous_format), None, None
