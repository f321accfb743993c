"""`FastNormCallback`, which converts a model and fuses its optimizers when `fit` starts."""

import collections
from typing import Any

import keras

from keras_fastnorm import auto_precision, cudnn, hardware, notices, runtime
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.graph import reading, report
from keras_fastnorm.patching import format_1, half_precision, held_optimizers, traces
from keras_fastnorm.patching.convert import capture_only, convert, trusted
from keras_fastnorm.patching.optimizer import fuse

_KINDS = {
    name: tuple(cls for cls in reading.WITH_KERNELS if part in cls.__name__)
    for name, part in (("convolutions", "Conv"), ("dense layers", "Dense"), ("norms", "Norm"))
} | {"recurrent layers": (keras.layers.RNN,)}
_AS_CASTS = ("float32", "mixed_float16", "mixed_bfloat16")


class FastNormCallback(keras.callbacks.Callback):
    """Speeds up the model being fitted: its layers and its optimizers.

    Its changes stay after `fit`, but reach no file or export. It never changes the global dtype
    policy or `jit_compile`.

    Args:
        precision: None for the model's own, which gives stock Keras' results. Or "auto" or a
            mixed policy's name, to run the model's inner layers in half precision in Keras' own
            steps; under "auto" only in training. Your own code sees your own dtypes.
        persistent: As for `setup`.
        conv_workspace_mb: As for `setup`.
        convert: Whether to apply `convert` to the model.
        fuse_optimizer: Whether to apply `FusedOptimizer` to each optimizer that the model holds.

    Example:
        >>> model.fit(data, callbacks=[FastNormCallback()])
    """

    def __init__(
        self,
        precision: str | None = None,
        persistent: bool | None = None,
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
        self._waiting: tuple[keras.Model, list[str]] | None = None  # until the summary is logged

    def set_model(self, model: keras.Model) -> None:
        # Not in on_train_begin: by then the step is made, and BackupAndRestore may have loaded.
        super().set_model(model)
        if hardware.is_tensorflow_on_a_gpu() and _has_convolved(model):
            cudnn.note_use(cudnn.WORKSPACE)
        if self._convert:
            convert(model)
        notes: list[str] = []
        format_1.accept_scaled_weights(model)
        changed = format_1.restore_loss_scaling(model) | self._set_precision(model, notes)
        may_overflow = _policies(model) == {"float32"} and not keras_api.steps_are_compiled(model)
        notes += runtime.configure_cudnn(self._persistent, self._conv_workspace_mb, may_overflow)
        if self._fuse_optimizer:
            optimizers = held_optimizers.by_name(model).values()
            changed |= any([fuse(optimizer, lasting=False) for optimizer in optimizers])
        if changed:
            traces.forget(model)
        self._waiting = model, notes

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._announce_after("train_function")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._announce_after("test_function")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._announce_after("predict_function")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Logs the summary for a custom loop, which may never call Keras' step functions."""
        self._announce()

    def _announce_after(self, name: str) -> None:
        """Wraps the step `name` to log the summary after its first call, before the progress bar.

        An `on_train_batch_end` would make Keras wait for the device after every step.
        """
        model = self._waiting[0] if self._waiting else None
        step = getattr(model, name, None)
        # Wrap only once: a custom loop never calls the step, so wrappers would pile up.
        if step is None or getattr(step, "__module__", "") == __name__:
            return

        def first_step(*args: Any) -> Any:
            setattr(model, name, step)
            results = step(*args)
            self._announce()
            return results

        setattr(model, name, first_step)

    def _set_precision(self, model: keras.Model, notes: list[str]) -> bool:
        """Returns whether anything changed."""
        automatic = self._precision == "auto"
        if self._precision is None or (automatic and half_precision.state_of(model)):
            return False
        in_use = _own_policies(model)
        known = in_use | {keras.config.dtype_policy().name}
        policy = runtime.choose_precision(self._precision, known, notes, model)
        # A model that was built in the policy has its float32 layers by the user's choice.
        is_built_in_it = model.dtype_policy.name == policy and in_use <= {policy, "float32"}
        is_own = in_use == {policy} or is_built_in_it
        if policy is None or (is_own and not half_precision.state_of(model)):
            return False
        if policy not in _AS_CASTS:
            _check_variables(model, policy)
            return False
        reason = trusted().reason or (
            auto_precision.reason_against(model, policy) if automatic else ""
        )
        if reason := reason or half_precision.unsupported(model, policy):
            notes.append(f"The precision is left alone, since {reason}.")
            return False
        captured = not self._convert and capture_only(model)
        return half_precision.install(model, policy, only_training=automatic) or captured

    def _announce(self) -> None:
        if not self._waiting:
            return
        (model, notes), self._waiting = self._waiting, None
        state = half_precision.state_of(model)
        if state and state.given_up:
            notes.append(f"The precision is left alone, since {state.given_up}.")
        elif self._precision is None and _policies(model) == {"float32"}:
            notes += auto_precision.advice(model)
        if hardware.is_tensorflow_on_a_gpu() and keras_api.steps_are_compiled(model):
            notes.append(notices.XLA_ON_A_GPU)
        notices.announce(" ".join([_summary(model), *notes, *traces.notes(model)]))


def _has_convolved(model: keras.Model) -> bool:
    ran = model.train_function or model.test_function or model.predict_function
    return bool(ran) and any("Conv" in type(x).__name__ for x in keras_api.all_layers(model))


def _own_policies(model: keras.Model) -> set[str]:
    """The policies of the layers that compute in floats, which leaves out a tokenizer."""
    layers = (x for x in keras_api.all_layers(model) if not isinstance(x, keras.layers.InputLayer))
    return {layer.dtype_policy.name for layer in layers if "float" in layer.compute_dtype}


def _policies(model: keras.Model) -> set[str]:
    """The policies that the model trains in: the callback's if it set one, else the layers'."""
    state = half_precision.state_of(model)
    return {state.policy} if state and not state.given_up else _own_policies(model)


def _check_variables(model: keras.Model, policy: str) -> None:
    if not model.built or any(w.dtype != policy for w in model.trainable_weights):
        raise ValueError(
            f"A model can't move to {policy}, which would change its variables' dtype. "
            f"Use a mixed policy, or call keras_fastnorm.setup({policy!r}) before building it."
        )


def _summary(model: keras.Model) -> str:
    policies, optimizer = _policies(model), optimizer_api.optimizer_of(model)
    parts = [" and ".join(sorted(policies - {"float32"})) or "float32"]
    is_ours = "mixed_float16" in policies - _own_policies(model)
    if optimizer is not None and (is_ours or held_optimizers.is_scaled(optimizer)):
        parts[0] += " with loss scaling"
    counts: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in _KINDS}
    findings = report.findings_of(model)
    counts["attention layers"] = collections.Counter(
        found.choice.route.name for found in findings if "attention" in found.choice.fused_with
    )
    for found in findings:
        for name, classes in _KINDS.items():
            counts[name][found.choice.route.name] += isinstance(found.layer, classes)
    for name, routes in counts.items():
        if +routes:
            parts.append(f"{name} " + ", ".join(f"{n} {route}" for route, n in (+routes).items()))
    xla, held = keras_api.steps_are_compiled(model), held_optimizers.by_name(model)
    if held:
        taken = dict.fromkeys(str(report.optimizer_route(x, xla)) for x in held.values())
        parts.append(f"optimizer{'s' * (len(held) > 1)} {' and '.join(taken)}")
    if cudnn.persistent() and hardware.is_tensorflow_on_a_gpu():
        parts.append("cuDNN's persistent mode on" + " (no effect under XLA)" * xla)
    return f"keras_fastnorm: {'; '.join(parts)}. {report.estimate_of(model, findings)}"
