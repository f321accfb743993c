"""The fused layer."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph import entry_points, reading
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import activate, batch_norm
from keras_fastnorm.ops.add import Add
from keras_fastnorm.ops.builder import Builder
from keras_fastnorm.ops.cast import Cast
from keras_fastnorm.ops.tensors import known
from keras_fastnorm.patching import convert, undo_log, weight_files

_UNFUSED = "unfused"


@keras.saving.register_keras_serializable("keras_fastnorm", name="FusedBatchNormalization")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalization, a residual add and an activation, in two passes over memory.

    `layer(x, residual=r)` gives `activation(norm(x) + r)`, with the results of Keras' own layers.
    Unlike them, it leaves a channel's moving statistics alone when the batch is empty, or holds
    an infinity or a NaN there.

    Args:
        *args: As for `keras.layers.BatchNormalization`.
        activation: A name or a callable. `relu`, `relu6`, `leaky_relu`, `silu`, `hard_silu`
            and `gelu` run inside the kernel, and any other after it.
        fused: Keras 2's argument. Ignored.
        **kwargs: As for `keras.layers.BatchNormalization`.

    Example:
        >>> y = FusedBatchNormalization(activation="relu")(x, residual=shortcut)
    """

    def __init__(
        self,
        *args: Any,
        activation: str | Callable[[Any], Any] | None = None,
        fused: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not keras_api.HAS_RENORM and not kwargs.get("renorm"):
            # A config from a newer Keras has the renorm options even when renorm is off.
            kwargs = {key: value for key, value in kwargs.items() if not key.startswith("renorm")}
        super().__init__(*args, **kwargs)
        self.activation = keras.activations.get(activation)
        stock = keras.layers.BatchNormalization
        self._unseen_reason = convert.unseen_reason(self, stock)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    @keras_api.no_autograph
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        residual = kwargs.get("residual")
        if residual is not None:
            _check_residual(inputs, residual)
        outputs = super().__call__(inputs, *args, **kwargs)
        if residual is not None:
            # The mask that an Add would give. `compute_mask` never sees the residual's.
            masks = keras_api.get_mask(outputs), keras_api.get_mask(residual)
            both = all(mask is not None for mask in masks)
            keras_api.set_mask(outputs, keras.ops.logical_or(*masks) if both else None)
        return outputs

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        mask: Any = None,
        *,
        residual: Any = None,
        inputs_mask: Any = None,
        residual_mask: Any = None,
    ) -> Any:
        # With two tensor arguments, Keras passes each one's mask under that argument's name.
        # As with a norm and an Add, only the input's mask enters the statistics.
        mask = inputs_mask if mask is None else mask
        y = None
        if not (self._unseen_reason or undo_log.is_changed(self, _UNFUSED)):
            if residual is not None:
                _check_residual(inputs, residual)
                residual = keras.ops.convert_to_tensor(residual)
            options = {"training": training, "mask": mask, "residual": residual}
            y = entry_points.run_layer(self, inputs, options)
        if y is None:
            y = super().call(inputs, training=training, mask=mask)
            y = self.activation(y if residual is None else y + residual)
        return y

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        weight_files.mark(store)

    def load_own_variables(self, store: Any) -> None:
        weight_files.check()
        super().load_own_variables(weight_files.without_mark(store))

    def finalize_state(self) -> None:
        """Keras calls this while it loads a legacy `.h5` file."""
        weight_files.check()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": keras.activations.serialize(self.activation)}


# `.weights.h5` files key a layer by its class's name, so this makes them interchangeable with
# stock ones. This name and the registered one are part of the stored format.
FusedBatchNormalization.__name__ = "BatchNormalization"


def unfuse(layer: keras.Layer) -> None:
    """Makes a fused layer run Keras' own code, as a baseline for comparisons."""
    if isinstance(layer, FusedBatchNormalization):
        undo_log.note_change(layer, _UNFUSED, lambda: None)


def _check_residual(inputs: Any, residual: Any) -> None:
    if not hasattr(residual, "shape"):
        raise TypeError(f"Expected `residual` to be a tensor. Received: {type(residual).__name__}")
    expected, received = tuple(inputs.shape), tuple(residual.shape)
    if _differ(expected, received):
        raise ValueError(
            f"Expected `residual` to have the shape of the input, {expected}. Received: {received}"
        )


def _differ(shape: Any, other: Any) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) != len(other) or any(
        [a != b for a, b in pairs if a is not None and b is not None]
    )


def _read(
    builder: Builder, layer: Any, x: Value, mask: Value | None = None, residual: Value | None = None
) -> Value | str:
    if layer._unseen_reason or undo_log.is_changed(layer, _UNFUSED):
        return "it runs Keras' own code"
    if residual is not None and _differ(known(x.shape), known(residual.shape)):
        return "its residual has another shape"
    y = batch_norm.read_norm(builder, layer, x, mask)
    if isinstance(y, str):
        return y
    if residual is not None:
        if residual.dtype != y.dtype:
            (residual,) = builder.add(Cast(dtype=y.dtype), residual)
        (y,) = builder.add(Add(strict=True), y, residual)
    return activate.after(builder, layer.activation, y)


reading.READERS[FusedBatchNormalization] = _read
