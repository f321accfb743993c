"""Batch normalization with its epilogue by our own kernels, under autograd and the compiler."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_fastnorm.backends.torch import compat, context, native_passes, triton_norm
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import norm_moments
from keras_fastnorm.ops.epilogue import Activation
from keras_fastnorm.ops.kernels import Context, Withdrawn
from keras_fastnorm.ops.norm import Norm, Normalized, replicas_obstacle
from keras_fastnorm.ops.tensors import is_number

_PASSES: dict[bool, Any] = {True: native_passes, False: triton_norm}


class Settings(NamedTuple):
    native: bool  # else Triton's
    training: bool
    axis: int
    activation: str
    momentum: float
    epsilon: float
    parameter: float


def obstacle(norm: Norm, here: Context) -> str:
    if reason := replicas_obstacle(norm, here):
        return reason
    if not is_number(norm.momentum):
        return "its momentum is not a number"
    if 0 in norm.x.shape:
        return "an empty batch"
    weights = norm.moving_mean, norm.moving_variance, norm.gamma, norm.beta, norm.bias
    return context.obstacle([norm.x, norm.epilogue.residual, *weights])


def by_triton(norm: Norm) -> Normalized:
    if norm.axis == norm.rank - 1:
        return Normalized(_forward(norm, norm.x, norm.epilogue.residual, norm.axis, False).y)
    x, residual = (t if t is None else t.movedim(norm.axis, -1) for t in (norm.x, norm.epilogue[0]))
    return Normalized(_forward(norm, x, residual, norm.rank - 1, False).y.movedim(-1, norm.axis))


def natively(norm: Norm) -> Normalized:
    return _forward(norm, norm.x, norm.epilogue.residual, norm.axis, True)


def _forward(norm: Norm, x: Tensor, residual: Any, axis: int, native: bool) -> Normalized:
    variables, activation = (norm.moving_mean, norm.moving_variance), norm.epilogue.activation
    weights = keras_api.values_of((norm.gamma, norm.beta, norm.bias, *variables))
    numbers = float(norm.momentum), float(norm.epsilon), float(activation.parameter)
    settings = Settings(native, norm.batch_statistics, axis, activation.name, *numbers)
    # A backlog shows that neither of these can hold.
    if norm.backlog is None and (compat.is_under_dynamo() or keras_api.in_stateless_scope()):
        y, statistics = _pure(x, residual, *weights, *settings)
        if norm.batch_statistics:
            for variable, new in zip(variables, statistics.detach()[3:], strict=True):
                variable.assign(new)
        return Normalized(y)
    moments, remade = (norm.moments, norm.epilogue.remade) if native else (None, False)
    y = _in_place(x, residual, *weights, settings, moments, remade)
    if not native or y.grad_fn is None:
        return Normalized(y)
    vectors = native_passes.vectors_of(y.grad_fn.statistics, *weights[:3], settings)  # type: ignore[call-arg]
    return Normalized(y, recipe=norm.recipe(vectors, norm.batch_statistics))


def _plain(x: Any, gamma: Any, beta: Any, bias: Any, statistics: Any, settings: Settings) -> Tensor:
    """The norm without its epilogue, in float32."""
    z = x.float().movedim(settings.axis, -1)
    z = z if bias is None else z + bias
    if settings.training:
        batch = norm_moments.moments(z, z.ndim, z.ndim - 1)
        z = norm_moments.normalize(batch, 1.0, 0.0, settings.epsilon, z.ndim, z.ndim - 1)
    else:
        z = (z - statistics[0]) * statistics[2]
    z = z if gamma is None else z * gamma
    return (z if beta is None else z + beta).movedim(-1, settings.axis)


def _save(ctx: Any, inputs: Any, y: Tensor | None, statistics: Tensor, settings: Settings) -> None:
    """`y` is None if the next layer won't keep it."""
    x, residual, gamma, beta, bias = inputs
    ctx.settings, ctx.adds = settings, residual is not None
    # ReLU's output tells its slope.
    by_output = ctx.adds and settings.activation == "relu" and y is not None
    if by_output or settings.activation == "linear":
        residual = None
    ctx.save_for_backward(x, residual, y if by_output else None, gamma, beta, bias, statistics)


class _InPlace(torch.autograd.Function):
    """The kernel itself moves the moving statistics."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, mean, variance, settings, moments, remade = arguments
        passes, known = _PASSES[settings.native], [moments] if moments else []
        y, ctx.statistics = passes.forward(inputs, (mean, variance), True, settings, *known)
        _save(ctx, inputs, None if remade else y, ctx.statistics, settings)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return (*_backward(ctx, dy, compat.is_under_dynamo()), None, None, None, None, None)


_in_place = compat.quick_apply(_InPlace)


def _backward(ctx: Any, dy: Tensor, as_an_op: bool) -> list[Any]:
    saved = ctx.saved_tensors  # once, as checkpointing demands
    if torch.is_grad_enabled() or not compat.has_storage(dy):
        return _plain_gradients(ctx, dy, saved)
    try:
        if as_an_op:
            dx, dz, dweights = _pure_backward(dy, list(saved), ctx.adds, *ctx.settings)
        else:
            dx, dz, dweights = _PASSES[ctx.settings.native].backward(
                dy, saved, ctx.adds, ctx.settings
            )
    except Withdrawn:
        return _plain_gradients(ctx, dy, saved)
    dresidual = dy if ctx.settings.activation == "linear" else dz
    found = zip((dx, dresidual, *dweights.unbind()), ctx.needs_input_grad, strict=False)
    return [gradient if needed else None for gradient, needed in found]


def _plain_gradients(ctx: Any, dy: Tensor, saved: tuple) -> list[Any]:
    """By ops that can be differentiated again, or mapped over a batch of `dy`s."""
    x, residual, y, gamma, beta, bias, statistics = saved
    settings, again = ctx.settings, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that no gradient counts a path from one of these to another.
        sources: list[Any] = [
            t if t is None else t.view_as(t) for t in (x, residual, gamma, beta, bias)
        ]
        x, residual, gamma, beta, bias = sources
        z = _plain(x, gamma, beta, bias, statistics, settings)
        if residual is not None or not ctx.adds:
            z = z if residual is None else z + residual
            z = Activation(settings.activation, settings.parameter)(z)
    dy = dy if y is None else dy * (y > 0)
    needed = ctx.needs_input_grad[:5]
    wanted = [t for t, need in zip(sources, needed, strict=True) if need and t is not None]
    found = iter(torch.autograd.grad(z, wanted, dy.float(), create_graph=again) if wanted else ())
    pairs = zip(sources, needed, strict=True)
    return [(dy if t is None else next(found)) if need else None for t, need in pairs]


# A compiler can't see into a launch, so it gets each direction as one op that changes nothing.


@torch.library.custom_op("keras_fastnorm::norm", mutates_args=())
def _pure(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    native: bool,
    training: bool,
    axis: int,
    activation: str,
    momentum: float,
    epsilon: float,
    parameter: float,
) -> tuple[Tensor, Tensor]:
    settings = Settings(native, training, axis, activation, momentum, epsilon, parameter)
    return _PASSES[native].forward(
        (x, residual, gamma, beta, bias), (mean, variance), False, settings
    )


@torch.library.custom_op("keras_fastnorm::norm_backward", mutates_args=())
def _pure_backward(
    dy: Tensor,
    saved: list[Tensor | None],
    adds: bool,
    native: bool,
    training: bool,
    axis: int,
    activation: str,
    momentum: float,
    epsilon: float,
    parameter: float,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = Settings(native, training, axis, activation, momentum, epsilon, parameter)
    dx, dz, dweights = _PASSES[native].backward(dy, tuple(saved), adds, settings)
    return dx, dx.new_empty(0) if dz is None else dz, dweights


@_pure.register_fake
def _(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    settings = Settings(*others[6:])
    shape = 5 if settings.training else 3, x.shape[settings.axis]
    return x.new_empty(x.shape), x.new_empty(shape, dtype=torch.float32)


@_pure_backward.register_fake
def _(dy: Tensor, saved: list[Any], adds: bool, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    own = adds and Settings(*settings).activation != "linear"
    dweights = dy.new_empty((3, dy.shape[Settings(*settings).axis]), dtype=torch.float32)
    return dy.new_empty(dy.shape), dy.new_empty(dy.shape if own else 0), dweights


def _set_up(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs[:5], *output, Settings(*inputs[7:]))


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Any, ...]:
    return (*_backward(ctx, dy, True), *[None] * (2 + len(ctx.settings)))


_pure.register_autograd(_differentiate, setup_context=_set_up)
