"""The one line that a user adds to `fit`."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.layers import BatchNormalization

from keras_fastnorm import auto_precision, cudnn, hardware, notices, runtime
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import report, roles
from keras_fastnorm.patching import loss_scaling, precision, steps, traces, undo_log
from keras_fastnorm.patching.convert import Depth, convert, trusted_depth
from keras_fastnorm.patching.loss_scaling import stepping_optimizer
from keras_fastnorm.patching.optimizer import fuse

_KINDS = {
    "convolutions": tuple(cls for cls in roles.PRODUCERS if "Conv" in cls.__name__),
    "norms": (BatchNormalization, *(cls for cls in roles.PRODUCERS if "Norm" in cls.__name__)),
}


class FastNormCallback(keras.callbacks.Callback):
    """Speeds up the model being fitted: its layers, its optimizers and its precision.

    Its changes stay after `fit`, but reach no file or export. It never changes the global dtype
    policy or `jit_compile`.

    Args:
        precision: As for `setup`, but lent to this model's layers for Keras' own steps, and under
            "auto" only for training. Raw inputs, outputs and your own layers stay float32. Loss
            scaling is added for float16.
        persistent: As for `setup`.
        conv_workspace_mb: As for `setup`.
        convert: Whether to apply `convert` to the model.
        fuse_optimizer: Whether to apply `FusedOptimizer` to each optimizer that the model holds.

    Example:
        >>> model.fit(data, callbacks=[FastNormCallback()])
    """

    def __init__(
        self,
        precision: str | None = "auto",
        persistent: bool = True,
        conv_workspace_mb: int | None = None,
        *,
        convert: bool = True,
        fuse_optimizer: bool = True,
    ) -> None:
        super().__init__()
        runtime.check_arguments(precision, persistent, conv_workspace_mb)
        runtime.check_flag("convert", convert)
        runtime.check_flag("fuse_optimizer", fuse_optimizer)
        self._precision = precision
        self._persistent = persistent
        self._conv_workspace_mb = conv_workspace_mb
        self._convert = convert
        self._fuse_optimizer = fuse_optimizer
        self._waiting: Callable[[], None] | None = None

    def set_model(self, model: keras.Model) -> None:
        # Not in on_train_begin: by then the step is made, and BackupAndRestore may have loaded.
        super().set_model(model)
        if hardware.is_tensorflow_on_a_gpu() and _has_convolved(model):
            cudnn.note_use(cudnn.WORKSPACE)
        notes = runtime.configure_cudnn(self._persistent, self._conv_workspace_mb)
        if self._convert:
            convert(model)
        loss_scaling.accept_scaled_files(model)
        built, policy = model.built, self._choose_policy(model, notes)
        if self._precision is not None and _needs_a_loan(model, policy):
            loan = precision.open_loan(model, self._precision == "auto")
            if steps.install(loan):
                traces.forget(model)
        if self._fuse_optimizer:
            optimizers = loss_scaling.all_optimizers(model).values()
            if any([fuse(optimizer, lasting=False) for optimizer in optimizers]):
                traces.forget(model)
        # On TensorFlow, a model with no Input is built in its first step. One whose `train_step`
        # calls only its parts, as a GAN's does, never is.
        if type(model).call is keras.Model.call:
            self._apply(model, policy, notes, True)
        else:
            self._waiting = functools.partial(self._announce, model, notes)
            undo_log.when_built(model, "callback", lambda: self._apply(model, policy, notes, built))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._waiting:
            self._waiting()

    def _choose_policy(self, model: keras.Model, notes: list[str]) -> str | None:
        loan = precision.loan_of(model)
        if self._precision == "auto" and loan is not None and (loan.layers or loan.withdrawn):
            return None
        if self._precision is not None and trusted_depth() is not Depth.GRAPHS:
            notes.append("The precision is left alone, since this Keras is not one that we know.")
            return None
        in_use = precision.in_use(model) | {keras.config.dtype_policy().name}
        return runtime.choose_precision(self._precision, in_use, notes)

    def _apply(
        self, model: keras.Model, policy: str | None, notes: list[str], may_be_traced: bool
    ) -> None:
        loan, changed = precision.loan_of(model), False
        if loan is not None and self._precision is not None:
            changed = self._set_precision(loan, policy, notes)
        if changed and may_be_traced:
            traces.forget(model)
        self._announce(model, notes)

    def _announce(self, model: keras.Model, notes: list[str]) -> None:
        self._waiting = None
        if hardware.is_tensorflow_on_a_gpu() and keras_api.steps_are_compiled(model):
            notes.append(notices.XLA_ON_A_GPU)
        notices.announce(" ".join([_summary(model), *notes, *traces.notes(model)]))

    def _set_precision(self, loan: precision.Loan, policy: str | None, notes: list[str]) -> bool:
        model, automatic = loan.model, self._precision == "auto"
        if policy and automatic and (reason := auto_precision.objection(model, policy)):
            notes.append(f"The precision is left alone, since {reason}.")
            policy = None
        changed = policy is not None and loan.lend(policy, automatic)
        if policy and policy not in precision.in_use(model):
            notes.append(f"No layer is known to be safe in {policy}.")
        if loan.withdrawn:
            notes.append(f"The precision is left alone, since {loan.withdrawn}.")
        unscaled = steps.lacks_scaling(model) and not loss_scaling.step_scales_loss(model)
        if unscaled and "mixed_float16" in precision.in_use(model):
            runtime.warn(
                notes,
                "There is no loss scaling, so small float16 gradients will vanish. Pass the loss "
                "through self.optimizer.scale_loss() in train_step.",
            )
        return steps.update_scaling(model) or changed


def _has_convolved(model: keras.Model) -> bool:
    ran = model.train_function or model.test_function or model.predict_function
    return bool(ran) and any("Conv" in type(x).__name__ for x in keras_api.all_layers(model))


def _needs_a_loan(model: keras.Model, policy: str | None) -> bool:
    in_use = precision.in_use(model)
    unscaled = "mixed_float16" in in_use and steps.lacks_scaling(model)
    return unscaled or (policy is not None and in_use != {policy})


def _summary(model: keras.Model) -> str:
    policies = precision.in_use(model)
    parts = [" and ".join(sorted(policies - {"float32"})) or "float32"]
    optimizer = stepping_optimizer(model)
    if optimizer is not None and loss_scaling.is_scaled(optimizer):
        parts[0] += " with loss scaling"
    counts: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in _KINDS}
    for found in report.findings_of(model):
        for name, classes in _KINDS.items():
            counts[name][found.choice.route.name] += isinstance(found.layer, classes)
    for name, routes in counts.items():
        if +routes:
            parts.append(f"{name} " + ", ".join(f"{n} {route}" for route, n in (+routes).items()))
    xla, held = keras_api.steps_are_compiled(model), loss_scaling.all_optimizers(model)
    if held:
        taken = dict.fromkeys(str(report.optimizer_route(x, xla)) for x in held.values())
        parts.append(f"optimizer{'s' * (len(held) > 1)} {' and '.join(taken)}")
    if cudnn.persistent() and hardware.is_tensorflow_on_a_gpu():
        parts.append("cuDNN's persistent mode on" + " (no effect under XLA)" * xla)
    return f"keras_fastnorm: {'; '.join(parts)}."
