"""Questions about tensors, symbolic or real, that have one answer on every backend."""

from typing import Any

import keras
import numpy as np


def dtype_of(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def static_shape(tensor: Any) -> tuple[Any, ...] | None:
    """None for an unknown rank, and in place of an unknown size."""
    return None if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)


def sizes_of(tensor: Any) -> tuple[Any, ...]:
    """Numbers, and scalar tensors for the sizes that are unknown while tracing."""
    sizes = tuple(tensor.shape)
    return tuple(keras.ops.shape(tensor)) if any(n is None for n in sizes) else sizes


def is_dense(tensor: Any) -> bool:
    if isinstance(tensor, keras.KerasTensor):
        return not tensor.sparse and not tensor.ragged
    sparse = type(tensor).__name__ in ("SparseTensor", "RaggedTensor", "IndexedSlices", "BCOO")
    return not sparse and not getattr(tensor, "is_sparse", False)


def is_number(value: object) -> bool:
    """Whether a setting is fixed, unlike a tensor or a variable in its place."""
    return isinstance(value, (int, float, np.floating))


def read(value: Any, dtype: str) -> Any:
    """A variable's present value, or a tensor, in `dtype`."""
    if isinstance(value, keras.Variable):
        value = value.value
    if hasattr(value, "read_value"):
        value = value.value()  # Keras would hand a tf.Variable on as it is
    return value if dtype_of(value) == dtype else keras.ops.cast(value, dtype)
