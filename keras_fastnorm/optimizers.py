"""`FusedOptimizer`, which updates all of an optimizer's variables at once."""

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.ops.update import Step
from keras_fastnorm.patching import undo_log
from keras_fastnorm.patching.optimizer import choose, fuse
from keras_fastnorm.patching.optimizer import is_fused as is_fused


def FusedOptimizer(optimizer: keras.Optimizer | str) -> keras.Optimizer:
    """Makes an optimizer update all its variables at once, and returns it.

    The result is the same object: an instance of the stock class, with the same variables, that
    saves and loads without this package. SGD, Adam, AdamW, RMSprop, Adagrad, Lion and Lamb have
    kernels. Any other rule, and a subclass that overrides `update_step`, runs its own code.

    Args:
        optimizer: A Keras optimizer, its name, a `MultiOptimizer`, or a `LossScaleOptimizer`.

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
    kernels.forced()  # reports a bad KERAS_FASTNORM_ROUTE now, and not in the first step
    fuse(optimizer, lasting=True)
    return optimizer


def route_of(optimizer: keras.Optimizer, context: Context | None = None) -> Route:
    """The route of the optimizer's last step. With no step yet, or a `context`, of its next."""
    if isinstance(optimizer, LossScaleOptimizer):
        return route_of(optimizer.inner_optimizer, context)
    if optimizer_api.is_composite(optimizer):
        routes = [route_of(inner, context) for inner in optimizer.optimizers]
        names, reasons = (filter(None, dict.fromkeys(r[i] for r in routes)) for i in (0, 1))
        return Route(
            " and ".join(names) or "stock",
            "; ".join(reasons) if routes else "it has not been built",
        )
    last = None if context else undo_log.last(optimizer)
    return last if isinstance(last, Route) else choose(Step(optimizer), context)[1]
