"""Reads a layer with no state, as it is at this moment, into its op's spec.

Each reader gives a reason in place of a spec that can't be. What Keras has an error for is left to
it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras import layers

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.fusion import roles
from keras_fastnorm.fusion.patterns import Block
from keras_fastnorm.fusion.roles import Kind
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.conv import Conv, Layout
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.ops.producer import Gate, Mean, Pool, Producer, ProducerKernel, SampleNorm
from keras_fastnorm.ops.tensors import dtype_of, is_dense, is_number, static_shape
from keras_fastnorm.ops.windows import Axis

_UNUSUAL = "it has unusual settings"
_FIRST = "no kernel for channels first"
_Shape = tuple[Any, ...]


def choose(
    block: Block, x: Any, context: Context, **fields: Any
) -> tuple[ProducerKernel | None, Any, Route]:
    """The producer's kernel, or None for Keras' own code; and its spec, with `fields` set."""
    spec = _spec_of(block, x)
    if isinstance(spec, str):
        return None, None, Route("stock", spec)
    for name, value in fields.items():
        setattr(spec, name, value)
    kernel, route = kernels.select(BACKEND.producers.get(type(spec), ()), spec, context)
    if kernel is None and not route.reason:
        route = route.noting("our kernels for it run on CPUs")
    return kernel, spec, route


def _spec_of(block: Block, x: Any) -> Producer | str:
    assert block.producer is not None
    layer, shape = block.producer.operation, static_shape(x) or ()
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return _FIRST
    if len(shape) < 2 or not shape[-1] or not is_dense(x):
        return "its input is sparse, or its channels are unknown while tracing"
    if dtype_of(x) != layer.compute_dtype:
        return f"no kernel from {dtype_of(x)} to {layer.compute_dtype}"
    padded = block.lead is not None and block.lead.role.kind is Kind.PADDING
    zeros = block.lead.operation.padding if block.lead and padded else ((0, 0),) * (len(shape) - 2)
    zeros = (zeros,) if len(shape) == 3 and padded else zeros
    return _READERS[block.producer.role.kind](layer, x, shape, zeros)


def _are_sizes(value: Any, count: int, least: int) -> bool:
    sized = isinstance(value, tuple | list) and len(value) == count
    return sized and all(isinstance(n, int) and n >= least for n in value)


def _axes(
    sizes: Sequence[int], strides: Any, dilations: Any, zeros: Any
) -> tuple[Axis, ...] | None:
    count = len(sizes)
    strides, dilations = ((n,) * count if isinstance(n, int) else n for n in (strides, dilations))
    if not all(_are_sizes(each, count, 1) for each in (sizes, strides, dilations)):
        return None
    if len(zeros) != count or not all(_are_sizes(pair, 2, 0) for pair in zeros):
        return None
    return tuple([Axis(*n, *z) for *n, z in zip(sizes, strides, dilations, zeros, strict=True)])


def _has_outputs(axes: Sequence[Axis], shape: _Shape, same: bool) -> bool:
    pairs = zip(axes, shape[1:-1], strict=True)
    return all(n is None or (n > 0 and axis.outputs(n, same) > 0) for axis, n in pairs)


def _convolution(layer: Any, x: Any, shape: _Shape, zeros: Any) -> Conv | str:
    # Keras, too, goes by the kernel and not by `kernel_size` or `groups`.
    separable = type(layer) in roles.SEPARABLE
    kernel = layer.depthwise_kernel if separable else layer.kernel
    *sizes, channels, filters = kernel.shape
    depthwise = separable or type(layer) in roles.DEPTHWISE
    padding, same = layer.padding, layer.padding == "same"
    if padding == "causal" and type(layer) is layers.Conv1D and len(zeros) == 1:
        padding, late = "valid", layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        zeros = [(zeros[0][0] + late, zeros[0][1])]
    axes = _axes(sizes, layer.strides, layer.dilation_rate, zeros)
    groups = 1 if depthwise else shape[-1] // channels
    fits = groups * channels == shape[-1] and filters % groups == 0
    if axes is None or padding not in ("same", "valid") or not fits:
        return _UNUSUAL
    if not _has_outputs(axes, shape, same):
        return "its kernel is larger than its input"
    layout, bias = Layout.DEPTHWISE if depthwise else Layout.PLAIN, layer.bias
    conv = Conv(x=x, kernel=kernel, bias=bias if layer.use_bias else None, layout=layout)
    conv.axes, conv.same = axes, same
    if separable:
        conv.pointwise = layer.pointwise_kernel
    elif len(axes) == 2 and all(shape[1:]) and (filters if depthwise else groups) == 1:  # noqa: SIM102
        if axes[0].dilation == axes[1].dilation == 1:
            conv.windows = axes[0].window(shape[1], same), axes[1].window(shape[2], same)
    return conv


def _product(layer: Any, x: Any, shape: _Shape, zeros: Any) -> Conv | str:
    if type(layer) not in (layers.Dense, layers.EinsumDense):
        return _transposed(layer, x, shape, zeros)
    kernel, bias, count = layer.kernel, layer.bias, 1
    if type(layer) is layers.EinsumDense:
        count = _contracted(layer.equation, len(shape))
    sizes = tuple(kernel.shape)
    if not 0 < count < len(shape) or sizes[:count] != shape[-count:] or not all(sizes):
        return "no kernel for this equation"
    if bias is not None and tuple(bias.shape) != sizes[count:]:
        return "its bias broadcasts"
    return Conv(x=x, kernel=kernel, bias=bias, layout=Layout.MATRIX, contracted=count)


def _contracted(equation: str, rank: int) -> int:
    """How many axes, if it is a matrix product of x's last ones and the kernel's first. Else 0."""
    x, kernel, y = equation.replace("->", ",").split(",")
    count = len([letter for letter in kernel if letter in x])
    letters = list(x.removeprefix("...") + kernel[count:])
    is_product = x.endswith(kernel[:count]) and y == x[: len(x) - count] + kernel[count:]
    has_rank = len(x) == rank or x.startswith("...")
    fits = is_product and has_rank and len(set(letters)) == len(letters)
    return count if fits and count < len(kernel) else 0


def _transposed(layer: Any, x: Any, shape: _Shape, zeros: Any) -> Conv | str:
    kernel = layer.kernel
    axes = _axes(tuple(kernel.shape)[:-2], layer.strides, layer.dilation_rate, zeros)
    extra, same = layer.output_padding, layer.padding == "same"
    usual = layer.padding in ("same", "valid") and kernel.shape[-1] == shape[-1] and 0 not in shape
    if axes is None or not usual or not (extra is None or _are_sizes(extra, len(axes), 0)):
        return _UNUSUAL
    if extra is None:
        growth = [axis.stride if same else max(axis.span, axis.stride) for axis in axes]
    else:
        growth = [(a.span % 2 if same else a.span) + n for a, n in zip(axes, extra, strict=True)]
    # Otherwise it is no convolution's transpose, and the backends differ.
    if any(a.outputs(n, same) != 1 for a, n in zip(axes, growth, strict=True)):
        return _UNUSUAL
    conv = Conv(
        x=x, kernel=kernel, bias=layer.bias if layer.use_bias else None, layout=Layout.TRANSPOSED
    )
    conv.axes, conv.same, conv.growth = axes, same, tuple(growth)
    return conv


def _pool(layer: Any, x: Any, shape: _Shape, zeros: Any) -> Pool | str:
    sizes, same = layer.pool_size, layer.padding == "same"
    axes = _axes(sizes, layer.strides, 1, zeros) if _are_sizes(sizes, len(shape) - 2, 1) else None
    if axes is None or layer.padding not in ("same", "valid"):
        return _UNUSUAL
    if layer.pool_mode not in ("max", "average"):
        return _UNUSUAL
    if not _has_outputs(axes, shape, same):
        return "its window is larger than its input"
    return Pool(x=x, axes=axes, same=same, is_max=layer.pool_mode == "max")


def _mean(layer: Any, x: Any, shape: _Shape, zeros: Any) -> Mean | str:
    fits = len(shape) == layer.input_spec.ndim
    return Mean(x=x, keepdims=bool(layer.keepdims)) if fits else _UNUSUAL


def _sample_norm(layer: Any, x: Any, shape: _Shape, zeros: Any) -> SampleNorm | str:
    axes = layer.axis if isinstance(layer.axis, list | tuple) else [layer.axis]
    rank, groups, centered = len(shape), 0, type(layer) is not layers.RMSNormalization
    if not axes or sorted([a + rank * (a < 0) for a in axes]) != list(
        range(rank - len(axes), rank)
    ):
        return "no kernel for axes other than the last"
    own = tuple(shape[-len(axes) :])
    if type(layer) is layers.GroupNormalization:
        groups = layer.groups
        gamma, beta = layer.gamma if layer.scale else None, layer.beta if layer.center else None
        if not isinstance(groups, int) or groups < 1 or shape[-1] % groups:
            return _UNUSUAL
    else:
        gamma, beta = (layer.gamma, layer.beta) if centered else (layer.scale, None)
    if getattr(layer, "rms_scaling", False) or not is_number(layer.epsilon) or not all(own):
        return _UNUSUAL
    if any(weight is not None and tuple(weight.shape) != own for weight in (gamma, beta)):
        return _UNUSUAL
    options = {"groups": groups, "centered": centered, "epsilon": float(layer.epsilon)}
    return SampleNorm(x=x, gamma=gamma, beta=beta, shape=own, **options)  # type: ignore[arg-type]


_READERS: dict[Kind, Callable[[Any, Any, _Shape, Any], Producer | str]] = {
    Kind.CONVOLUTION: _convolution,
    Kind.PRODUCT: _product,
    Kind.POOL: _pool,
    Kind.MEAN: _mean,
    Kind.GATE: lambda layer, x, shape, zeros: Gate(x=x),
    Kind.SAMPLE_NORM: _sample_norm,
}
