"""The one line that a user adds to `fit`."""

import keras

from keras_fastnorm import model_optimizer, notices, optimizers, precision, runtime
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import cudnn


class FastNormCallback(keras.callbacks.Callback):
    """Speeds up the model being fitted, which is already built and compiled.

    Its changes stay after `fit`. It never changes the global dtype policy or `jit_compile`.

    Args:
        precision: As for `setup`, but applied to this model's layers. Outputs, preprocessing,
            your own layers, and all that precedes the first convolution, dense or embedding
            layer stay float32. Loss scaling is added for float16.
        persistent: As for `setup`.
        conv_workspace_mb: As for `setup`.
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
        fuse_optimizer: bool = True,
    ) -> None:
        super().__init__()
        runtime.check_arguments(precision, persistent, conv_workspace_mb)
        runtime.check_flag("fuse_optimizer", fuse_optimizer)
        self._precision = precision
        self._persistent = persistent
        self._conv_workspace_mb = conv_workspace_mb
        self._fuse_optimizer = fuse_optimizer

    def set_model(self, model: keras.Model) -> None:
        # Not in on_train_begin: by then the step is made, and BackupAndRestore may have loaded.
        super().set_model(model)
        notes: list[str] = []
        changed = self._set_precision(model, notes)
        notes += runtime.configure_cudnn(self._persistent, self._conv_workspace_mb)
        if self._fuse_optimizer and model_optimizer.optimizer_of(model) is not None:
            changed |= model_optimizer.fuse(model)
        if changed:
            keras_api.forget_traces(model)
        notices.announce(" ".join([_summary(model), *notes]))

    def _set_precision(self, model: keras.Model, notes: list[str]) -> bool:
        if self._precision is None:
            return False
        optimizer = model_optimizer.optimizer_of(model)
        # A model that was compiled in mixed_float16 and has no scaler was meant to have none.
        unscaled = (
            optimizer is not None
            and not model_optimizer.is_scaled(optimizer)
            and (model.dtype_policy.name != "mixed_float16" or precision.was_switched(model))
        )
        cannot_scale = unscaled and not model_optimizer.step_scales_loss(model)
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
        model_optimizer.add_loss_scaling(model)
        return True


def _summary(model: keras.Model) -> str:
    policies = precision.in_use(model)
    parts = [" and ".join(sorted(policies - {"float32"})) or "float32"]
    optimizer = model_optimizer.optimizer_of(model)
    if optimizer is not None and model_optimizer.is_scaled(optimizer):
        parts[0] += " with loss scaling"
    if optimizer is not None and optimizers.is_fused(optimizer):
        route = optimizers.route_of(optimizer)
        parts.append(f"optimizer {route.name}" + f" ({route.reason})" * bool(route.reason))
    if cudnn.persistent():
        effect = "no effect under XLA" if model.jit_compile else "GPUs only"
        parts.append(f"persistent mode on ({effect})")
    return f"keras_fastnorm: {'; '.join(parts)}."
