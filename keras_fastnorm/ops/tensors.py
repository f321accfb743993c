"""Questions about tensors and shapes that have one answer on every backend.

In a graph, a size that is unknown while tracing is a symbol: a string that is equal to another only
where the two sizes are sure to be.
"""

from typing import Any

import keras
import numpy as np

from keras_fastnorm.compat import keras_api

Shape = tuple[Any, ...]
UNKNOWN = "?"  # stands for a new symbol, until the value that has it is numbered


def dtype_of(tensor: Any) -> str:
    dtype = tensor.dtype
    return _DTYPES[dtype] if dtype in _DTYPES else str(keras.backend.standardize_dtype(dtype))


_DTYPES: dict[Any, str] = {}


def note_dtypes(dtypes: dict[Any, str]) -> None:
    """Registers dtypes' names for `dtype_of`, since Keras takes a dozen calls to find one."""
    _DTYPES.update(dtypes)


def sizes_of(tensor: Any) -> Shape:
    """The shape as ints, with a scalar tensor for each size that is unknown while tracing."""
    sizes = tuple(tensor.shape)
    return tuple(keras.ops.shape(tensor)) if [n for n in sizes if n is None] else sizes


def known(shape: Shape) -> Shape:
    """The shape as Keras writes it, with None for each symbol."""
    return tuple([n if isinstance(n, int) else None for n in shape])


def usual(shape: Shape) -> Shape:
    """A typical shape for choosing a kernel: each unknown size is Keras' default batch size."""
    return tuple([n if isinstance(n, int) else 32 for n in shape])


def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that these broadcast to, or None if they don't broadcast."""
    rank, result = max([len(shape) for shape in shapes]), []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        larger = [n for n in sizes if n != 1]
        numbers = [n for n in larger if isinstance(n, int)]
        if numbers and min(numbers) != max(numbers):
            return None
        same = all([n == larger[0] for n in larger])
        result.append(numbers[0] if numbers else (larger or [1])[0] if same else UNKNOWN)
    return tuple(result)


def is_dense(tensor: Any) -> bool:
    if isinstance(tensor, keras.KerasTensor):
        return not tensor.sparse and not tensor.ragged
    sparse = type(tensor).__name__ in ("SparseTensor", "RaggedTensor", "IndexedSlices", "BCOO")
    return not sparse and not getattr(tensor, "is_sparse", False)


def is_number(value: object) -> bool:
    """Whether a setting is fixed, unlike a tensor or a variable in its place."""
    return isinstance(value, (int, float, np.floating))


def read(value: Any, dtype: str) -> Any:
    """A variable's stored value, or a tensor, in `dtype`."""
    (value,) = keras_api.tensors_of([value])
    return value if dtype_of(value) == dtype else keras.ops.cast(value, dtype)
