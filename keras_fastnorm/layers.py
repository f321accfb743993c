"""The fused layer."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import calls, roles, specs, turn
from keras_fastnorm.ops import epilogue
from keras_fastnorm.patching import convert, undo_log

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
            # A file from a newer Keras names these even where they are unused.
            kwargs = {key: value for key, value in kwargs.items() if not key.startswith("renorm")}
        super().__init__(*args, **kwargs)
        self.activation = keras.activations.get(activation)
        stock = keras.layers.BatchNormalization
        self._unseen_obstacle = convert.unseen_obstacle(self, stock, convert.trusted_depth())

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    @keras_api.no_autograph
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        residual = kwargs.get("residual")
        if residual is not None:
            specs.check_residual(inputs, residual)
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
        if self._unseen_obstacle or undo_log.is_changed(self, _UNFUSED):
            y = super().call(inputs, training=training, mask=mask)
            return self.activation(y if residual is None else y + residual)
        role = _role(self)
        y = calls.normalize(self, turn.Arguments(inputs, residual, training, mask), role.activation)
        return self.activation(y) if role.obstacle else y

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": keras.activations.serialize(self.activation)}


# `.weights.h5` files key a layer by its class's name, so this makes them interchangeable with
# stock ones. This name and the registered one are part of the stored format.
FusedBatchNormalization.__name__ = "BatchNormalization"


def unfuse(layer: keras.Layer) -> None:
    """Makes a fused layer run Keras' own code, to be compared with."""
    if isinstance(layer, FusedBatchNormalization):
        undo_log.note_change(layer, _UNFUSED, lambda: None)


def _role(layer: FusedBatchNormalization) -> roles.Role:
    """A block that is ready-made. With no activation of its own it may still grow."""
    if layer._unseen_obstacle:
        return roles.Role(roles.Kind.OTHER)
    kernel = epilogue.from_function(layer.activation)
    if kernel is None:
        return roles.Role(
            roles.Kind.NORM, obstacle="has an activation with no kernel, run after it"
        )
    return roles.Role(roles.Kind.NORM, None if kernel == epilogue.LINEAR else kernel)


roles.READERS[FusedBatchNormalization] = _role
