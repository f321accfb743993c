"""The fused apply step, hooked into one optimizer instance."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm import patches
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.ops import routes, update_rules
from keras_fastnorm.ops.routes import Route

# Kept off the optimizers, where Keras would track and save them.
_hooks: weakref.WeakKeyDictionary[keras.Optimizer, list[str]] = weakref.WeakKeyDictionary()
_last_route: weakref.WeakKeyDictionary[keras.Optimizer, Route] = weakref.WeakKeyDictionary()


def FusedOptimizer(optimizer: keras.Optimizer | str) -> keras.Optimizer:
    """Makes an optimizer update all its variables at once, and returns it.

    The result is the same object: an instance of the stock class, with the same variables, that
    saves and loads without this package. SGD, Adam, AdamW, RMSprop, Adagrad, Lion and Lamb have
    kernels. Any other rule, and a subclass that overrides `update_step`, runs its own code.

    Args:
        optimizer: A Keras optimizer, its name, or a `LossScaleOptimizer` around one.

    Example:
        >>> model.compile(FusedOptimizer(keras.optimizers.AdamW()), loss="mse")
    """
    if isinstance(optimizer, str | dict):
        optimizer = keras.optimizers.get(optimizer)
    if not isinstance(optimizer, keras.Optimizer):
        raise TypeError(
            "Expected a Keras optimizer or its name, such as `keras.optimizers.Adam()` or "
            f'"adam". Received: {optimizer!r}'
        )
    routes.forced()  # a bad value is better reported here than in the first step
    if isinstance(optimizer, LossScaleOptimizer):
        FusedOptimizer(optimizer.inner_optimizer)
    if optimizer not in _hooks:
        hooks = _hooks_for(optimizer)
        for name, hook in hooks.items():
            setattr(optimizer, name, keras_api.no_autograph(hook))
        _hooks[optimizer] = list(hooks)
    return optimizer


def is_fused(optimizer: keras.Optimizer) -> bool:
    return optimizer in _hooks


def unfuse(optimizer: keras.Optimizer) -> None:
    """Gives this one object its own methods back."""
    for name in _hooks.pop(optimizer, []):
        delattr(optimizer, name)
    _last_route.pop(optimizer, None)


def route_of(optimizer: keras.Optimizer) -> Route:
    """The route of a fused optimizer's last step, or the one it would take."""
    if isinstance(optimizer, LossScaleOptimizer):
        return route_of(optimizer.inner_optimizer)
    if reason := _obstacle(optimizer):
        return Route("portable", reason)
    return _last_route.get(optimizer) or routes.choose()


def _overrides(optimizer: keras.Optimizer, methods: Sequence[str]) -> str:
    """The first of these methods that is not Keras' own, nor one of our hooks."""
    for name in methods:
        on_instance = name in vars(optimizer) and name not in _hooks.get(optimizer, ())
        module = getattr(getattr(type(optimizer), name, None), "__module__", "keras.")
        if on_instance or not module.startswith("keras."):
            return name
    return ""


def _obstacle(optimizer: keras.Optimizer) -> str:
    """Why the optimizer must run its own update, or an empty string."""
    if keras.backend.backend() not in ("tensorflow", "torch"):
        return f"the {keras.backend.backend()} backend"
    if method := _overrides(optimizer, optimizer_api.UPDATE_METHODS):
        return f"{type(optimizer).__name__} has its own {method}"
    if not update_rules.has_rule(optimizer):
        return f"no kernel for {type(optimizer).__name__}"
    return ""


class _LossScale(NamedTuple):
    value: Any
    unscale: Callable[[Any], Any]  # as Keras would have done it


class _Scaled:
    """A gradient on its way through Keras' `apply`, which the kernel will unscale."""

    def __init__(self, gradient: Any, scale: _LossScale | None = None) -> None:
        self.gradient, self.scale = gradient, scale

    def __truediv__(self, factor: Any) -> "_Scaled":
        gradient = self.gradient if self.scale is None else self.scale.unscale(self.gradient)
        return _Scaled(gradient, _LossScale(factor, lambda g: g / factor))


def _defer(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Any, scale: _LossScale | None
) -> list[Any]:
    variables = optimizer_api.built_variables(optimizer) if variables is None else list(variables)
    if len(variables) != len(gradients):
        return list(gradients)  # Keras has an error for this
    return [
        g if g is None or optimizer_api.is_overwritten(optimizer, v) else _Scaled(g, scale)
        for g, v in zip(gradients, variables, strict=True)
    ]


def _hooks_for(optimizer: keras.Optimizer) -> dict[str, Callable[..., Any]]:
    scales = isinstance(optimizer, LossScaleOptimizer)
    if keras.backend.backend() != "tensorflow":
        return {} if scales or _obstacle(optimizer) else _torch_hooks(optimizer)
    if scales:
        return _loss_scale_hooks(optimizer)

    def build(*args: Any, **kwargs: Any) -> None:
        # `compile` may have put a loss scaler around us, which needs its hooks too.
        if scaler := optimizer_api.scaler_building(optimizer):
            FusedOptimizer(scaler)
        patches.stock(optimizer, "build")(*args, **kwargs)

    hooks = {} if _obstacle(optimizer) else _step_hooks(optimizer)
    return hooks if "build" in vars(optimizer) else {**hooks, "build": build}


def _torch_hooks(optimizer: keras.Optimizer) -> dict[str, Callable[..., Any]]:
    from keras_fastnorm.ops import update_torch

    def update_step(gradients: Sequence[Any], variables: Sequence[Any], rate: Any) -> None:
        route = update_torch.update(optimizer, gradients, variables, rate)
        if not keras_api.in_torch_compile():
            _last_route[optimizer] = route

    return {optimizer_api.UPDATE: update_step}


def _step_hooks(optimizer: keras.Optimizer) -> dict[str, Callable[..., Any]]:
    from keras_fastnorm.ops import update

    def update_step(gradients: Sequence[Any], variables: Sequence[Any], rate: Any) -> None:
        _last_route[optimizer] = update.update(optimizer, gradients, variables, rate)

    def whole_step(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        scale = None
        if isinstance(gradients[0], _Scaled):
            scale, gradients = gradients[0].scale, [scaled.gradient for scaled in gradients]
        if route := update.whole_step(optimizer, gradients, variables, scale):
            _last_route[optimizer] = route
            return
        gradients = gradients if scale is None else [scale.unscale(g) for g in gradients]
        patches.stock(optimizer, optimizer_api.WHOLE_STEP)(gradients, variables)

    def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        if optimizer.loss_scale_factor is not None:
            grads = _defer(optimizer, grads, trainable_variables, None)
        patches.stock(optimizer, "apply")(grads, trainable_variables)

    hooks: dict[str, Callable[..., Any]] = {optimizer_api.UPDATE: update_step}
    if not _overrides(optimizer, optimizer_api.PASS_METHODS):
        hooks[optimizer_api.WHOLE_STEP] = whole_step
        if not _overrides(optimizer, ["apply"]):  # the user's would see our stand-ins
            hooks["apply"] = apply
    return hooks


def _loss_scale_hooks(scaler: LossScaleOptimizer) -> dict[str, Callable[..., Any]]:
    from keras_fastnorm.ops import update

    def finite_step(gradients: Sequence[Any], variables: Any) -> None:
        inner = scaler.inner_optimizer
        if "apply" not in _hooks.get(inner, ()) or inner.loss_scale_factor is not None:
            patches.stock(scaler, optimizer_api.FINITE_STEP)(gradients, variables)
            return
        value = keras.ops.convert_to_tensor(scaler.dynamic_scale) + 0.0
        scale = _LossScale(value, lambda g: keras.ops.divide(g, value))
        inner.apply(_defer(inner, gradients, variables, scale), variables)
        grows = keras.ops.equal(scaler.step_counter, scaler.dynamic_growth_steps - 1)
        scaler.step_counter.assign(keras.ops.where(grows, 0, scaler.step_counter + 1))
        scaler.dynamic_scale.assign(keras.ops.where(grows, value * 2.0, value))

    def check_finite(grads: Sequence[Any]) -> Any:
        return update.all_finite(scaler, grads)

    hooks: dict[str, Callable[..., Any]] = {
        optimizer_api.FINITE_STEP: finite_step,
        "check_finite": check_finite,
    }
    return {name: hook for name, hook in hooks.items() if not _overrides(scaler, [name])}
