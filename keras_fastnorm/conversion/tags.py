"""Merging inside a subclassed `call`, where no graph tells what follows a norm.

While TensorFlow traces, a norm tags its output. An add or activation layer that is given a tagged
tensor emits the fused op from the norm's input, and TensorFlow prunes the output if that leaves it
unused. Run eagerly, this would do the work twice, so nothing is tagged then.
"""

from typing import Any

import keras

from keras_fastnorm import patches
from keras_fastnorm.conversion.pending import Pending, outcomes

_TAG = "_keras_fastnorm_pending"


def _in_this_trace(tensor: Any) -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    from keras_fastnorm.ops import tf_context

    return tf_context.in_this_trace(tensor)


def output_of(pending: Pending) -> Any:
    output = pending.output()
    if pending.activation is None and _in_this_trace(output):
        setattr(output, _TAG, pending)
    return output


def install(layer: keras.Layer) -> None:
    def call(inputs: Any) -> Any:
        operands = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        for index, operand in enumerate(operands):
            pending = getattr(operand, _TAG, None)
            if pending is None or not _in_this_trace(operand):
                continue
            others = operands[:index] + operands[index + 1 :]
            merged = pending.merge(layer, others, one_batch=False)
            if merged.grew_from(pending):
                return output_of(merged)
            outcomes[merged.layer] = merged.outcome
        return patches.stock(layer, "call")(inputs)

    patches.install(layer, "call", call)
