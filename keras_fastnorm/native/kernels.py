"""The native route's kernel for each op, and what it supports. Every backend uses these."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_fastnorm.graph.types import Node
from keras_fastnorm.native import trials
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.attention import Attention
from keras_fastnorm.ops.base import Op, Run
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv, is_depthwise
from keras_fastnorm.ops.dropout import Dropout
from keras_fastnorm.ops.gate import Gate
from keras_fastnorm.ops.head import Head
from keras_fastnorm.ops.kernels import Context, Kernel
from keras_fastnorm.ops.mean import Mean
from keras_fastnorm.ops.pool import Pool
from keras_fastnorm.ops.recurrent import Recurrent
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.ops.tensors import usual

# Launches an op on its inputs under the backend's autograd, and gives its outputs.
Apply = Callable[..., Sequence[Any]]
_FEW_ROWS = "the framework's product is faster for so few rows"
_TOO_SMALL = "PyTorch's own product is faster for so small a layer"
_MOST_TAPS = 256  # a byte tells which one was the maximum


def table(
    apply: Apply, run: Run, isa: Callable[[], str], rival: str, **options: Any
) -> dict[type, tuple[Kernel, ...]]:
    """The native kernels by op. `rival` names the framework, if its convolutions are oneDNN's."""
    own = options.pop("unsupported", lambda node, context: "")

    def unsupported(node: Node, context: Context) -> str:
        if reason := own(node, context) or unsupported_dtype(node) or _shape_reason(node):
            return reason
        is_product = isinstance(node.op, Attention | Conv | Head | Recurrent)
        if not is_product or (isinstance(node.op, Conv) and is_depthwise(node)):
            return ""
        return (
            trials.float32_reason(isa()) if context.frozen else slower_product(node, isa(), rival)
        )

    def applies(node: Node, context: Context) -> bool:
        """Checks the device, since even a forced route must not give CPU kernels GPU memory."""
        wanted = not isinstance(node.op, Activate) or node.op.after_convolution or context.frozen
        return wanted and context.device == "cpu"

    def row(forward: Apply) -> Kernel:
        return Kernel("native", forward, applies, unsupported, **options)

    plain = Activate, Attention, Conv, Dropout, Gate, Head, Mean, Pool, Recurrent, SampleNorm
    rows: dict[type, tuple[Kernel, ...]] = dict.fromkeys(plain, (row(apply),))
    return rows | {BatchNorm: (row(functools.partial(batch_norm, apply, run)),)}


def batch_norm(apply: Apply, run: Run, op: Op, x: Any, *others: Any) -> Sequence[Any]:
    """Launches the statistics and the norm apart, so that a trace can prune an unused norm."""
    assert isinstance(op, BatchNorm)
    if others[0] is not None:
        return apply(op, x, *others)
    statistics = run(op.statistics(ops.stop_gradient(x), others[2]))
    return *apply(op, x, *statistics, *others[2:]), *statistics


def unsupported_dtype(node: Node) -> str:
    halves = ("float16", "bfloat16") if isinstance(node.op, BatchNorm | SampleNorm) else ()
    dtype = node.inputs[0].dtype
    return "" if dtype in ("float32", *halves) else f"no kernel for {dtype}"


def _shape_reason(node: Node) -> str:
    op, x = node.op, node.inputs[0]
    if isinstance(op, Pool) and math.prod(axis.kernel for axis in op.axes) > _MOST_TAPS:
        return f"its window has over {_MOST_TAPS} elements"
    if isinstance(op, Dropout) and len(x.shape) < 2:
        return "no kernel for a vector"
    axes = op.axes if isinstance(op, Conv) else ()
    if any(a.stride > 1 for a in axes) and any(a.dilation > 1 for a in axes):
        return "no kernel for a stride with a dilation"
    return ""


def slower_product(node: Node, isa: str, rival: str) -> str:
    """Why the framework's matrix product would beat ours for this node; or ""."""
    if reason := trials.float32_reason(isa):
        return reason
    op, x = node.op, node.inputs[0]
    sizes = usual(x.shape)
    # We pack the keys, or the weights, in each call, which pays only with enough rows.
    if isinstance(op, Attention):
        return "the framework's attention is faster for so few queries" if sizes[1] < 8 else ""
    rows, is_large = math.prod(sizes[:-1]), math.prod(node.inputs[1].shape) >= 2**20
    if isinstance(op, Recurrent):
        return _FEW_ROWS if rows < 8 and is_large else ""
    if isinstance(op, Head) or op.layout == "matrix":
        if rows < (8 if is_large else 96):
            return _FEW_ROWS
        is_brief = isinstance(op, Conv) and _is_brief(rows, *node.inputs[1].shape)
        return _TOO_SMALL if rival == "PyTorch" and is_brief else ""
    # We copy each input once for every tap, which pays only with enough filters. With one
    # group and a stride of 1, a convolution with few filters runs as a transposed one instead.
    *size, channels, filters = node.inputs[1].shape
    groups = 1 if op.layout == "transposed" else x.shape[-1] // channels
    copies = groups > 1 or (op.layout != "transposed" and any(a.stride > 1 for a in op.axes))
    is_slower = rival and copies and filters // groups < 16 and math.prod(size) > 1
    return f"{rival}'s kernels are faster for this shape" if is_slower else ""


def _is_brief(rows: int, inputs: int, outputs: int) -> bool:
    """Whether a dense layer ends too soon for our kernels to make up for their eager launches."""
    return rows * inputs * outputs < 2**26 and rows * (inputs + outputs) < 2**19
