"""Sums gradients over replicas in a few large messages."""

from collections.abc import Sequence

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import context

# In elements. A tensor this large is sent alone, since packing it would cost a copy.
_PACK = 1 << 20


def sum_in_packs(
    gradients: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape]
) -> list[tf.Tensor]:
    if context.replicas() == 1 or not gradients:
        return list(gradients)
    sizes = [shape.num_elements() for shape in shapes]
    packs = plan(sizes)
    messages = [
        tf.concat([tf.reshape(gradients[i], [sizes[i]]) for i in pack], 0)
        if len(pack) > 1
        else gradients[pack[0]]
        for pack in packs
    ]
    summed = list(gradients)
    for pack, message in zip(packs, context.sum_over_replicas(messages), strict=True):
        pieces = tf.split(message, [sizes[i] for i in pack]) if len(pack) > 1 else [message]
        for i, piece in zip(pack, pieces, strict=True):
            summed[i] = tf.reshape(piece, shapes[i])
    return summed


def plan(sizes: Sequence[int]) -> list[list[int]]:
    """Groups indices into packs. Every replica makes the same plan."""
    packs: list[list[int]] = []
    small: list[int] = []
    load = 0
    for index, size in enumerate(sizes):
        if size >= _PACK:
            packs.append([index])
            continue
        small.append(index)
        load += size
        if load >= _PACK:
            packs.append(small)
            small, load = [], 0
    return [*packs, small] if small else packs


def all_true(flag: tf.Tensor) -> tf.Tensor:
    """Whether `flag` holds on every replica."""
    if context.replicas() == 1:
        return flag
    return tf.equal(context.sum_over_replicas(1.0 - tf.cast(flag, tf.float32)), 0.0)
