"""The one line that a user adds to `fit`."""

import collections

import keras
from keras.layers import BatchNormalization

from keras_fastnorm import cudnn, notices, runtime
from keras_fastnorm.changes import ledger, loss_scaling, precision, traces
from keras_fastnorm.changes.optimizer import fuse
from keras_fastnorm.compat import keras_api
from keras_fastnorm.compat.optimizer_api import optimizer_of
from keras_fastnorm.fusion.convert import convert
from keras_fastnorm.fusion.report import describe_optimizer, report


class FastNormCallback(keras.callbacks.Callback):
    """Speeds up the model being fitted: its norms, its optimizer and its precision.

    Its changes stay after `fit`. It never changes the global dtype policy or `jit_compile`.

    Args:
        precision: As for `setup`, but applied to this model's layers. Outputs, preprocessing,
            your own layers, and all that precedes the first convolution, dense or embedding
            layer stay float32. Loss scaling is added for float16.
        persistent: As for `setup`.
        conv_workspace_mb: As for `setup`.
        convert: Whether to apply `convert` to the model.
        fuse_optimizer: Whether to apply `FusedOptimizer` to the model's optimizer.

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

    def set_model(self, model: keras.Model) -> None:
        # Not in on_train_begin: by then the step is made, and BackupAndRestore may have loaded.
        super().set_model(model)
        notes = runtime.configure_cudnn(self._persistent, self._conv_workspace_mb)
        if self._convert:
            convert(model)
        built = model.built
        # On TensorFlow, a model with no Input is built in its first step.
        ledger.when_built(model, "callback", lambda: self._apply(model, notes, built))

    def _apply(self, model: keras.Model, notes: list[str], may_be_traced: bool) -> None:
        changed = self._set_precision(model, notes)
        if self._fuse_optimizer and optimizer_of(model) is not None:
            changed |= fuse(model.optimizer, lasting=False)
        if changed and may_be_traced:
            traces.forget(model)
        notices.announce(" ".join([_summary(model), *notes, *traces.notes(model)]))

    def _set_precision(self, model: keras.Model, notes: list[str]) -> bool:
        if self._precision is None:
            return False
        optimizer = optimizer_of(model)
        # A model that was compiled in mixed_float16 and has no scaler was meant to have none.
        unscaled = (
            optimizer is not None
            and not loss_scaling.is_scaled(optimizer)
            and (model.dtype_policy.name != "mixed_float16" or precision.was_switched(model))
        )
        cannot_scale = unscaled and not loss_scaling.step_scales_loss(model)
        in_use = precision.in_use(model) | {keras.config.dtype_policy().name}
        policy = runtime.choose_precision(self._precision, in_use, notes)
        if policy == "mixed_float16" and cannot_scale and self._precision == "auto":
            notes.append("The precision is left alone, since train_step doesn't call scale_loss.")
            policy = None
        try:
            changed = policy is not None and precision.switch(model, policy)
        except precision.UnsafeSwitch as problem:
            runtime.warn(notes, str(problem))
            changed = False
        if policy and not changed and policy not in precision.in_use(model):
            notes.append(f"No layer is known to be safe in {policy}.")
        if not unscaled or "mixed_float16" not in precision.in_use(model):
            return changed
        if cannot_scale:
            runtime.warn(
                notes,
                "There is no loss scaling, so small float16 gradients will vanish. Pass the loss "
                "through self.optimizer.scale_loss() in train_step.",
            )
            return changed
        loss_scaling.add(model)
        return True


def _summary(model: keras.Model) -> str:
    policies = precision.in_use(model)
    parts = [" and ".join(sorted(policies - {"float32"})) or "float32"]
    optimizer = optimizer_of(model)
    if optimizer is not None and loss_scaling.is_scaled(optimizer):
        parts[0] += " with loss scaling"
    norms = [x for x in keras_api.all_layers(model) if isinstance(x, BatchNormalization)]
    if norms:
        names = {layer.name for layer in norms}
        routes = collections.Counter(row.route for row in report(model) if row.layer in names)
        parts.append("norms " + ", ".join(f"{count} {name}" for name, count in routes.items()))
    if optimizer is not None:
        xla = keras_api.steps_are_compiled(model)
        parts.append(f"optimizer {describe_optimizer(optimizer, xla)}")
    if cudnn.persistent():
        effect = "no effect under XLA" if model.jit_compile else "GPUs only"
        parts.append(f"persistent mode on ({effect})")
    return f"keras_fastnorm: {'; '.join(parts)}."
