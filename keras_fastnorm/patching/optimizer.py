"""The hooks through which one optimizer's step reaches our kernels.

Each hook selects its kernel in every step, since the user can change the optimizer at any time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.kernels import Context, Route, Withdrawn
from keras_fastnorm.ops.update import LossScale, Step, UpdateKernel, overridden
from keras_fastnorm.patching import trust, undo_log

_FUSED = "fused"
_Hooks = dict[str, Callable[..., Any]]


def fuse(optimizer: keras.Optimizer, lasting: bool) -> bool:
    """Installs the hooks; `revert` keeps `lasting` ones. Returns whether anything changed."""
    if optimizer_api.is_composite(optimizer):
        return _fuse_each(optimizer, lasting)
    scales = isinstance(optimizer, LossScaleOptimizer)
    inner = optimizer.inner_optimizer if scales else optimizer
    changed = scales and fuse(inner, lasting)
    if is_fused(optimizer) or (scales and not is_fused(inner)):
        return changed
    if trust.is_unseen() and not _agrees(optimizer):
        _note(optimizer, Route("stock", trust.difference(f"{type(optimizer).__name__}'s step")))
        return changed
    _install(optimizer, lasting)
    return True


def _fuse_each(composite: keras.Optimizer, lasting: bool) -> bool:
    def build(*args: Any, **kwargs: Any) -> None:
        # A function that maps variables to optimizers reveals them only during `build`.
        undo_log.stock(composite, "build")(*args, **kwargs)
        _fuse_each(composite, lasting)

    changed = [fuse(inner, lasting) for inner in composite.optimizers]
    if not is_fused(composite):
        undo_log.note_change(composite, _FUSED, lambda: None, lasting)
    return undo_log.patch(composite, "build", build, lasting) or any(changed)


def _install(optimizer: keras.Optimizer, lasting: bool) -> None:
    scales = isinstance(optimizer, LossScaleOptimizer)
    undo_log.note_change(optimizer, _FUSED, lambda: None, lasting)
    hooks = {} if scales else _where_stock(optimizer, _update_hook(optimizer))
    if BACKEND.all_finite is not None:
        hooks |= _scaler_hooks(optimizer, BACKEND.all_finite) if scales else _step_hooks(optimizer)
    for name, hook in hooks.items():
        undo_log.patch(optimizer, name, hook, lasting)


def _agrees(optimizer: keras.Optimizer) -> bool:
    """Whether our hooks match the stock step under the user's settings, even unknown ones."""
    scales = isinstance(optimizer, LossScaleOptimizer)
    if scales and BACKEND.all_finite is None:  # then it gets no hooks
        return True
    inner = optimizer.inner_optimizer if scales else optimizer
    names = optimizer_api.arguments(type(inner)) - {"name", "learning_rate"}
    settings = {name: getattr(inner, name) for name in sorted(names) if hasattr(inner, name)}
    run = functools.partial(_probe, type(inner), settings, scales)
    return trust.agrees((type(inner), repr(settings), scales), run)


def _probe(cls: type, settings: dict[str, Any], scales: bool, fused: bool) -> list[Any]:
    """A few steps, on gradients from far below any epsilon to far above any clipping."""
    inner = cls(learning_rate=0.1, **settings)
    optimizer = LossScaleOptimizer(inner, 2.0, 2) if scales else inner
    for each in {inner, optimizer} if fused else ():
        _install(each, lasting=False)
    variables = [keras.Variable(np.cos(np.arange(12, dtype="float32")).reshape(3, 4))]
    for step in range(2 + (inner.gradient_accumulation_steps or 1)):
        gradient = np.logspace(-9, 1, 12) * np.sin(np.arange(12) * (step + 2) + 1)
        optimizer.apply([keras.ops.array(gradient.reshape(3, 4), "float32")], variables)
    return [*variables, *optimizer.variables]


def is_fused(optimizer: keras.Optimizer) -> bool:
    return undo_log.is_changed(optimizer, _FUSED)


def choose(step: Step, context: Context | None = None) -> tuple[UpdateKernel, Route]:
    context = context or BACKEND.context(step.variables[:1] or [None], True)
    kernel, route = kernels.select(BACKEND.updates, step, context)
    assert kernel is not None, "each table ends on the reference"
    return kernel, route


def _note(optimizer: keras.Optimizer, route: Route) -> None:
    if not BACKEND.is_compiling():
        undo_log.note_route(optimizer, route)


def _update_hook(optimizer: keras.Optimizer) -> _Hooks:
    def update(gradients: Sequence[Any], variables: Sequence[Any], learning_rate: Any) -> None:
        step = Step(optimizer, gradients, variables, learning_rate)
        kernel, route = choose(step)
        if kernel.whole_step:
            route = route.noting("the passes around the update are Keras' own")
        try:
            _note(optimizer, route.noting(kernel.forward(step)))
        except Withdrawn:
            update(gradients, variables, learning_rate)

    return {optimizer_api.UPDATE: update}


class _Scaled:
    """A gradient on its way through Keras' `apply`, which the kernel will unscale."""

    def __init__(self, gradient: Any, scale: LossScale | None = None) -> None:
        self.gradient, self.scale = gradient, scale

    def __truediv__(self, factor: Any) -> "_Scaled":
        gradient = self.gradient if self.scale is None else self.scale.unscale(self.gradient)
        return _Scaled(gradient, LossScale(factor, lambda g: g / factor))


def _may_defer(optimizer: keras.Optimizer) -> bool:
    """Whether only Keras' `apply` and our hook would see a `_Scaled`."""
    hooked = optimizer_api.WHOLE_STEP in vars(optimizer)
    return hooked and not overridden(optimizer, ("apply", optimizer_api.WHOLE_STEP))


def _defer(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Any, scale: LossScale | None
) -> list[Any]:
    variables = optimizer_api.built_variables(optimizer) if variables is None else list(variables)
    if len(variables) != len(gradients):
        return list(gradients)  # Keras has an error for this
    return [
        g if g is None or optimizer_api.is_overwritten(optimizer, v) else _Scaled(g, scale)
        for g, v in zip(gradients, variables, strict=True)
    ]


def _step_hooks(optimizer: keras.Optimizer) -> _Hooks:
    def whole_step(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        scale = None
        if isinstance(gradients[0], _Scaled):
            scale, gradients = gradients[0].scale, [scaled.gradient for scaled in gradients]
        step = Step(optimizer, gradients, variables, loss_scale=scale)
        kernel, route = choose(step)
        if kernel.whole_step and not overridden(optimizer, optimizer_api.PASS_METHODS):
            try:
                if (note := kernel.whole_step(step)) is not None:
                    return _note(optimizer, route.noting(note))
            except Withdrawn:
                pass
        gradients = gradients if scale is None else [scale.unscale(g) for g in gradients]
        undo_log.stock(optimizer, optimizer_api.WHOLE_STEP)(gradients, variables)

    def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        if optimizer.loss_scale_factor is not None and _may_defer(optimizer):
            grads = _defer(optimizer, grads, trainable_variables, None)
        undo_log.stock(optimizer, "apply")(grads, trainable_variables)

    def build(*args: Any, **kwargs: Any) -> None:
        # `compile` may have put a loss scaler around us, which needs its hooks too.
        if scaler := optimizer_api.scaler_building(optimizer):
            fuse(scaler, undo_log.is_lasting(optimizer, _FUSED))
        undo_log.stock(optimizer, "build")(*args, **kwargs)

    hooks: _Hooks = {optimizer_api.WHOLE_STEP: whole_step, "apply": apply}
    return _where_stock(optimizer, hooks) | {"build": build}


def _scaler_hooks(scaler: LossScaleOptimizer, all_finite: Callable[..., Any]) -> _Hooks:
    def finite_step(gradients: Sequence[Any], variables: Any) -> None:
        inner = scaler.inner_optimizer
        if not _may_defer(inner) or inner.loss_scale_factor is not None:
            undo_log.stock(scaler, optimizer_api.FINITE_STEP)(gradients, variables)
            return
        value = keras.ops.convert_to_tensor(scaler.dynamic_scale) + 0.0
        scale = LossScale(value, lambda g: keras.ops.divide(g, value))
        inner.apply(_defer(inner, gradients, variables, scale), variables)
        grows = keras.ops.equal(scaler.step_counter, scaler.dynamic_growth_steps - 1)
        scaler.step_counter.assign(keras.ops.where(grows, 0, scaler.step_counter + 1))
        scaler.dynamic_scale.assign(keras.ops.where(grows, value * 2.0, value))

    def check_finite(grads: Sequence[Any]) -> Any:
        return all_finite(grads, undo_log.stock(scaler, "check_finite"))

    hooks: _Hooks = {optimizer_api.FINITE_STEP: finite_step, "check_finite": check_finite}
    return _where_stock(scaler, hooks)


def _where_stock(optimizer: keras.Optimizer, hooks: _Hooks) -> _Hooks:
    """The hooks whose methods aren't overridden, since an override may have another signature."""
    return {name: hook for name, hook in hooks.items() if not overridden(optimizer, [name])}
