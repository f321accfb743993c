"""What a norm's routes are given, and what they give back."""

from dataclasses import dataclass
from typing import Any, Protocol

import keras

from keras_fastnorm.ops.activations import LINEAR, Activation


@dataclass
class Norm:
    x: Any
    gamma: Any  # or None
    beta: Any  # or None
    moving_mean: keras.Variable
    moving_variance: keras.Variable
    rank: int
    axis: int  # not negative
    epsilon: float
    momentum: float
    output_dtype: str
    called_for_training: bool
    batch_statistics: bool  # false for a frozen norm, even in training
    mask: Any = None
    synchronized: bool = False

    @property
    def channels(self) -> int:
        return int(self.moving_mean.shape[0])

    @property
    def across_replicas(self) -> bool:
        if not self.synchronized:
            return False
        if keras.backend.backend() != "tensorflow":
            raise NotImplementedError(  # as in Keras
                f"Argument synchronized=True is not supported with {keras.backend.backend()}."
            )
        from keras_fastnorm.ops import tf_context

        return tf_context.replicas() > 1

    def affine(self, dtype: str) -> tuple[Any, Any]:
        """Gamma and beta as tensors, with ones and zeros for those that are left out."""
        shape = (self.channels,)
        gamma = keras.ops.ones(shape, dtype) if self.gamma is None else read(self.gamma, dtype)
        beta = keras.ops.zeros(shape, dtype) if self.beta is None else read(self.beta, dtype)
        return gamma, beta

    def moving(self, dtype: str) -> tuple[Any, Any]:
        return read(self.moving_mean, dtype), read(self.moving_variance, dtype)


class Finish(Protocol):
    def __call__(
        self, residual: Any = None, activation: Activation = LINEAR, may_broadcast: bool = False
    ) -> Any:
        """`activation(norm(x) + residual)`.

        The residual has the output's dtype and x's shape; with `may_broadcast`, sizes that are
        unknown while tracing may differ.
        """


def dtype_of(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def read(value: Any, dtype: str) -> Any:
    """A variable's present value, or a tensor, in `dtype`."""
    if isinstance(value, keras.Variable):
        value = value.value
    if keras.backend.backend() == "tensorflow" and hasattr(value, "read_value"):
        value = value.value()  # Keras would hand a tf.Variable on as it is
    return value if dtype_of(value) == dtype else keras.ops.cast(value, dtype)
