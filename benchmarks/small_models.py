"""Recurrent models, and models whose step is mostly overhead."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers
from transformer_models import Task, training

from keras_fastnorm import FastNormCallback

WORDS, EPOCH_STEPS = 10_000, 40


def task(stack: list[Any], shape: tuple[int, ...], classes: int, words: int = 0) -> Task:
    rng = np.random.default_rng(0)
    x = rng.integers(1, words, shape, np.int32) if words else rng.standard_normal(shape, np.float32)
    model = keras.Sequential([keras.Input(shape[1:], dtype=x.dtype), *stack, layers.Dense(classes)])
    return model, x, rng.integers(0, classes, shape[0], np.int32)


def lstm(batch: int = 32, steps: int = 200, units: int = 64) -> Task:
    both = [layers.Bidirectional(layers.LSTM(units, return_sequences=not n)) for n in range(2)]
    return task([layers.Embedding(WORDS, 2 * units), *both], (batch, steps), 2, WORDS)


def gru(batch: int = 64, steps: int = 120, units: int = 128) -> Task:
    stack = [layers.GRU(units, return_sequences=True), layers.GRU(units)]
    return task(stack, (batch, steps, 14), 2)


def table(batch: int, units: int = 256) -> Task:
    stack = []
    for width in (units, units, units // 2):
        stack += [layers.Dense(width), layers.BatchNormalization(), layers.ReLU()]
        stack.append(layers.Dropout(0.2))
    return task(stack, (batch, 64), 2)


def digits(batch: int, units: int = 32) -> Task:
    stack = []
    for filters in (units, 2 * units):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return task([*stack, layers.Flatten(), layers.Dropout(0.5)], (batch, 28, 28, 1), 10)


def step(name: str, fused: bool, **sizes: int) -> Callable[[], float]:
    keras.utils.set_random_seed(0)
    return training(globals()[name](**sizes), fused)


def _data(x: Any, y: Any, batch: int) -> dict[str, Any]:
    if keras.backend.backend() != "tensorflow":
        return {"x": x, "y": y, "batch_size": batch}
    import tensorflow as tf

    # One iterator serves all epochs. Closing one can wait for its tuner as long as an epoch takes.
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch).cache().repeat()
    return {"x": batches, "steps_per_epoch": EPOCH_STEPS, "shuffle": False}


def epoch(name: str, fused: bool, batch: int, **sizes: int) -> Callable[[], float]:
    """The next epoch of one long `fit`, which waits on a thread of its own."""
    keras.utils.set_random_seed(0)
    model, x, y = globals()[name](batch * EPOCH_STEPS, **sizes)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    options = {"metrics": ["accuracy"], "jit_compile": keras.backend.backend() == "jax"}
    model.compile(keras.optimizers.SGD(1e-5, 0.9), loss, **options)
    asked, losses = threading.Semaphore(0), queue.Queue[float]()
    pace = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: asked.acquire(),
        on_epoch_end=lambda _, logs: losses.put(logs["loss"]),
    )
    options = {"epochs": 10**6, "verbose": 0, "callbacks": [pace, *[FastNormCallback()] * fused]}
    threading.Thread(target=model.fit, kwargs=options | _data(x, y, batch), daemon=True).start()

    def one_more() -> float:
        asked.release()
        return losses.get(timeout=600)

    return one_more
