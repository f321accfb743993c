"""Whether our Triton kernels may run an optimizer's step."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_fastnorm.backends.torch import context, update_fused
from keras_fastnorm.backends.torch import update as framework
from keras_fastnorm.backends.torch.triton import trials
from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.update import Step, clipping_of, reference
from keras_fastnorm.patching import undo_log

_CHECKED = (1, 7, 4500)  # the last size spans whole chunks and a partial one
_TIMED = [4**power for power in range(3, 11)] * 4
_CLIPPINGS = {"norm": "clipnorm", "global_norm": "global_clipnorm", "value": "clipvalue"}
# The optimizer's settings that decide which kernel its rule takes.
_SETTINGS = ("momentum", "nesterov", "amsgrad", "centered")


def unsupported(step: Step, here: Context) -> str:
    optimizer = step.optimizer
    if (reason := update_fused.unsupported(step, here)) or not step.variables:
        return reason
    if not torch.compiler.is_compiling() and context.is_capturing():
        return "a CUDA graph is being captured"
    name = update_rules.stock_class(optimizer).__name__
    settings = [bool(getattr(optimizer, setting, False)) for setting in _SETTINGS]
    return _verdict(
        here.device, name, clipping_of(optimizer)[0], bool(optimizer.use_ema), *settings
    )


@torch.compiler.assume_constant_result
def _verdict(device: str, *variant: Any) -> str:
    contenders = functools.partial(_contenders, device, variant)
    return trials.verdict(
        device, variant, lambda: contenders(_CHECKED), None, lambda: contenders(_TIMED)
    )


def _contenders(device: str, variant: tuple, sizes: Sequence[int]) -> tuple[Any, Any]:
    return _run(True, device, variant, sizes), _run(False, device, variant, sizes)


def _run(ours: bool, device: str, variant: tuple, sizes: Sequence[int]) -> trials.Run:
    name, clipping, use_ema, *flags = variant
    options: dict[str, Any] = {
        key: True for key, flag in zip(_SETTINGS, flags, strict=True) if flag
    }
    if "momentum" in options:
        options["momentum"] = 0.5
    if clipping in _CLIPPINGS:
        options[_CLIPPINGS[clipping]] = 0.5
    cls, draw = getattr(keras.optimizers, name), trials.numbers(device)
    optimizer = cls(0.5, weight_decay=0.25, use_ema=use_ema, name="trial", **options)
    variables = [keras.Variable(draw(size), dtype="float32") for size in sizes]
    step = Step(optimizer, [draw(size) for size in sizes], variables)
    optimizer.build(variables)

    def update(gradients: Sequence[Any], variables: Sequence[Any], rate: Any) -> None:
        own = Step(optimizer, gradients, variables, rate)
        (framework.forward if framework.applies(own, Context()) else reference)(own)

    undo_log.patch(optimizer, optimizer_api.UPDATE, update)
    results = [variable.value for variable in (*variables, *optimizer.variables)]

    @torch.no_grad()
    def run() -> list[Any]:
        if ours:
            update_fused.whole_step(False, step)
        else:
            undo_log.stock(optimizer, optimizer_api.WHOLE_STEP)(step.gradients, variables)
        return results

    return run
