"""An encoder and a decoder, from Keras' layers and from ops, and steps that train them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_fastnorm import FastNormCallback

WIDTH, DEPTH = 256, 4
ENCODER_WORDS, ENCODER_TOKENS, ENCODER_BATCH = 8000, 128, 16
DECODER_WORDS, DECODER_TOKENS, DECODER_BATCH = 16000, 512, 2

Task = tuple[keras.Model, Any, Any]  # with a batch and its labels


def _ids(words: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).integers(1, words, shape, np.int32)


def encoder() -> Task:
    tokens = keras.Input((ENCODER_TOKENS,), dtype="int32")
    x = layers.Embedding(ENCODER_WORDS, WIDTH)(tokens)
    for _ in range(DEPTH):
        y = layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
        y = layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
    model = keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    return model, _ids(ENCODER_WORDS, ENCODER_BATCH, ENCODER_TOKENS), _ids(3, ENCODER_BATCH) - 1


_linear = functools.partial(layers.Dense, use_bias=False)


def _language_task(body: Callable[[Any], Any], words: int) -> Task:
    tokens = keras.Input((DECODER_TOKENS,), dtype="int32")
    model = keras.Model(tokens, _linear(words)(body(layers.Embedding(words, WIDTH)(tokens))))
    text = _ids(words, DECODER_BATCH, DECODER_TOKENS + 1)
    return model, text[:, :-1], text[:, 1:]


def decoder() -> Task:
    def body(x: Any) -> Any:
        for _ in range(DEPTH):
            y = layers.RMSNormalization()(x)
            attention = layers.GroupQueryAttention(WIDTH // 8, 8, 4, use_bias=False)
            x = x + attention(y, y, use_causal_mask=True)
            y = layers.RMSNormalization()(x)
            x = x + _linear(WIDTH)(_linear(3 * WIDTH, "silu")(y) * _linear(3 * WIDTH)(y))
        return layers.RMSNormalization()(x)

    return _language_task(body, DECODER_WORDS)


class RmsNorm(layers.Layer):
    def build(self, shape: Any) -> None:
        self.scale = self.add_weight(shape[-1:], "ones")

    def call(self, x: Any) -> Any:
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-6) * self.scale


def _rotated(x: Any) -> Any:
    """Rotary embeddings."""
    count, width = x.shape[1], x.shape[-1]
    frequencies = ops.power(1e4, ops.arange(0, width, 2, "float32") / -width)
    angles = ops.outer(ops.arange(count, dtype="float32"), frequencies)[:, None]
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(x, 2, -1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class DecoderBlock(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norms = [RmsNorm(), RmsNorm()]
        self.query, self.key, self.value = (_linear(n) for n in (WIDTH, WIDTH // 2, WIDTH // 2))
        self.gate, self.up = _linear(3 * WIDTH), _linear(3 * WIDTH)
        self.out, self.down = _linear(WIDTH), _linear(WIDTH)

    def call(self, x: Any) -> Any:
        count, y = x.shape[1], self.norms[0](x)
        q, k, v = [
            ops.reshape(dense(y), (-1, count, heads, WIDTH // 8))
            for dense, heads in ((self.query, 8), (self.key, 4), (self.value, 4))
        ]
        q, k, v = _rotated(q), ops.repeat(_rotated(k), 2, 2), ops.repeat(v, 2, 2)
        scores = ops.einsum("bthd,bshd->bhts", q, k) / math.sqrt(WIDTH // 8)
        causal = ops.tril(ops.ones((count, count), "bool"))
        y = ops.einsum("bhts,bshd->bthd", ops.softmax(ops.where(causal, scores, -1e9)), v)
        x = x + self.out(ops.reshape(y, (-1, count, WIDTH)))
        y = self.norms[1](x)
        return x + self.down(ops.silu(self.gate(y)) * self.up(y))


def decoder_from_ops() -> Task:
    def body(x: Any) -> Any:
        for _ in range(DEPTH):
            x = DecoderBlock()(x)
        return RmsNorm()(x)

    return _language_task(body, DECODER_WORDS // 2)


def long_sequence(count: int) -> Task:
    """Two attention layers of width 64."""
    x = inputs = keras.Input((count, 64))
    for _ in range(2):
        x = x + layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
    model = keras.Model(inputs, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    return model, np.float32(_ids(100, 1, count, 64) / 100), np.zeros(1, "int32")


def large_head(count: int) -> Task:
    """50,000 words at width 64."""
    stack = [
        keras.Input((count,), dtype="int32"),
        layers.Embedding(50_000, 64),
        layers.Dense(50_000),
    ]
    return keras.Sequential(stack), _ids(50_000, 1, count), _ids(50_000, 1, count)[:, ::-1]


def training(task: Task, fused: bool) -> Callable[[], float]:
    model, x, y = task
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.SGD(1e-4, 0.9), loss, jit_compile=keras.backend.backend() == "jax"
    )
    if fused:
        FastNormCallback().set_model(model)
    return lambda: float(model.train_on_batch(x, y))


def step(name: str, fused: bool, **sizes: int) -> Callable[[], float]:
    keras.utils.set_random_seed(0)
    return training(globals()[name](**sizes), fused)
