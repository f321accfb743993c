"""Dense and depthwise 2D convolutions by our CPU kernels, under autograd and the compiler."""

from typing import Any

import torch
from torch import Tensor

from keras_fastnorm.backends.torch import binding, compat, conv, norm_fused
from keras_fastnorm.compat import keras_api
from keras_fastnorm.native.requests import Convolution, Request, conv_obstacle
from keras_fastnorm.ops.conv import Conv, Window
from keras_fastnorm.ops.kernels import Context


def obstacle(spec: Conv, here: Context) -> str:
    if compat.is_autocasting():
        return "torch.autocast is on"
    return conv_obstacle(spec, binding.isa(), "PyTorch") or conv.obstacle(spec, here)


def forward(spec: Conv) -> Tensor:
    kernel, bias = keras_api.values_of((spec.kernel, spec.bias))
    kernel, bias = kernel.float(), None if bias is None else bias.float()
    inside, after = (None, bias) if spec.depthwise else (bias, None)
    geometry = [*spec.rows, *spec.columns, int(spec.depthwise)]
    if compat.is_under_dynamo():
        y = _convolve(spec.x, kernel, inside, geometry)
    else:
        y = _Convolve.apply(spec.x, kernel, inside, geometry, spec.recipe)
    return y if after is None else y + after


def _op(geometry: list[int]) -> Convolution:
    """A custom op can carry only its numbers."""
    return Convolution(Window(*geometry[:5]), Window(*geometry[5:10]), bool(geometry[10]))


def _request(name: str, operands: list[Any], geometry: list[int]) -> Request:
    request: Request = getattr(_op(geometry), name)(*(x for x in operands if x is not None))
    return request


def _run(name: str, operands: list[Tensor | None], geometry: list[int]) -> list[Tensor]:
    return binding.run(_request(name, operands, geometry))


class _Convolve(torch.autograd.Function):
    """Given its `origin`, it keeps what that norm keeps anyway, and not x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Any, geometry: Any, origin: Any) -> Any:
        _save(ctx, x, kernel, geometry, origin)
        return _run("forward", [x, kernel, bias], geometry)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return (*_backward(ctx, dy, compat.is_under_dynamo()), None, None)


def _save(ctx: Any, x: Tensor, kernel: Tensor, geometry: Any, origin: Any) -> None:
    ctx.geometry, ctx.shape = geometry, x.shape
    ctx.settings, inputs = origin or (None, [x])
    ctx.save_for_backward(kernel, *(inputs if any(ctx.needs_input_grad[1:3]) else ()))


def _backward(ctx: Any, dy: Tensor, as_ops: bool) -> list[Any]:
    (kernel, *inputs), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
    plainly = torch.is_grad_enabled() or not compat.has_storage(dy)
    if inputs and ctx.settings:
        inputs = [norm_fused.remake(inputs, ctx.settings, plainly or as_ops)]
    if plainly:
        return _plain_gradients(ctx, dy, kernel, inputs)
    run, dy = _pass if as_ops else _run, dy.contiguous()
    found = run("weight_gradient", [inputs[0], dy], ctx.geometry) if inputs else []
    if not needed[0]:
        dx = None
    elif inputs and ctx.settings and not as_ops:  # the x that was made again is ours alone
        (dx,) = binding.run(_request("input_gradient", [dy, kernel], ctx.geometry), inputs[0])
        setattr(dx, binding.SPARE, True)
    else:
        (dx,) = run("input_gradient", [dy, kernel], ctx.geometry)
    return [g if need else None for g, need in zip([dx, *found, None, None], needed, strict=False)]


def _plain_gradients(ctx: Any, dy: Tensor, kernel: Tensor, inputs: list[Tensor]) -> list[Any]:
    """By ops that can be differentiated again, or mapped over a batch of `dy`s."""
    again, op, needed = torch.is_grad_enabled(), _op(ctx.geometry), ctx.needs_input_grad
    with torch.enable_grad():
        # Views, so that no gradient counts a path from one to the other.
        x = inputs[0] if inputs else kernel.new_zeros(ctx.shape)
        sources = [t.view_as(t).requires_grad_() for t in (x, kernel)]
        y = conv.forward(
            Conv(sources[0], sources[1], None, op.rows, op.columns, op.depthwise, None)
        )
    found = [*torch.autograd.grad(y, sources, dy, create_graph=again), dy.sum((0, 1, 2))]
    return [gradient if need else None for gradient, need in zip(found, needed, strict=False)]


# What a compiler gets.

_pass = torch.library.custom_op("keras_fastnorm::conv_pass", _run, mutates_args=())


@_pass.register_fake
def _(name: str, operands: list[Any], geometry: list[int]) -> list[Tensor]:
    return [operands[0].new_empty(o.shape) for o in _request(name, operands, geometry).outputs]


@torch.library.custom_op("keras_fastnorm::conv", mutates_args=())
def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, geometry: list[int]) -> Tensor:
    return _run("forward", [x, kernel, bias], geometry)[0]


@_convolve.register_fake
def _(x: Tensor, kernel: Tensor, bias: Any, geometry: list[int]) -> Tensor:
    return x.new_empty(_request("forward", [x, kernel], geometry).outputs[0].shape)


_convolve.register_autograd(
    lambda ctx, dy: (*_backward(ctx, dy, True), None),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], inputs[3], None),
)
