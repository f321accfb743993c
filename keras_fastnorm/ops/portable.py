"""The portable route's kernels: plain ops, which every compiler and converter knows."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.cast import Cast, WithGradient
from keras_fastnorm.ops.general_batch_norm import GeneralBatchNorm
from keras_fastnorm.ops.kernels import Kernel
from keras_fastnorm.ops.moments import Merge
from keras_fastnorm.ops.tensors import dtype_of, read


def _no_replicas() -> Merge | None:
    raise NotImplementedError(  # as in Keras
        f"Argument synchronized=True is not supported with {keras.backend.backend()}."
    )


def table(
    with_gradient: WithGradient | None = None,
    find_merge: Callable[[], Merge | None] = _no_replicas,
    add: Callable[[Any, Any], Any] = keras.ops.add,
    note: str = "",
) -> dict[type, tuple[Kernel, ...]]:
    """The kernels. Only a synchronized norm calls `find_merge`. `add` should not broadcast."""

    def norm(op: BatchNorm, x: Any, *others: Any) -> Sequence[Any]:
        merge, residual = find_merge() if op.synchronized else None, others[4]
        z, *statistics = op.normalized(x, *others[:4], merge=merge)
        y = read(z, dtype_of(x))
        if residual is not None:
            # An inference graph may be exported, and should hold no other ops than stock's would.
            y = add(y, residual) if keras_api.called_for_training() else y + residual
        return op.activation(y), *statistics

    def general_norm(op: GeneralBatchNorm, x: Any, layer: Any, mask: Any) -> Sequence[Any]:
        merge = find_merge() if op.training and layer.synchronized else None
        return op.reference(x, layer, mask, merge=merge)

    def cast(op: Cast, x: Any, scale: Any) -> Sequence[Any]:
        assert with_gradient is not None
        return [op.scaled(with_gradient, x, scale)]

    def is_scaled(node: Any, _: Any) -> bool:
        return any(node.inputs[1:]) and with_gradient is not None

    return {
        BatchNorm: (Kernel("portable", norm, plain=True, note=note),),
        GeneralBatchNorm: (Kernel("portable", general_norm, plain=True),),
        Cast: (Kernel("portable", cast, is_scaled, plain=True),),
    }
