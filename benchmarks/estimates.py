"""The share that `report` estimates, beside the gain that `benchmark` measures."""

from collections.abc import Callable

import inference
import keras
import numpy as np
import page
import small_models
import transformer_models
from keras import layers
from transformer_models import Task

from keras_fastnorm import FastNormCallback, benchmark, report


def application(name: str, batch: int) -> Task:
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    return model, inference.images(batch), np.arange(batch)


def _recommender() -> Task:
    stack = [layers.Embedding(100_000, 64), layers.Flatten(), layers.Dense(64, "relu")]
    return small_models.task(stack, (64, 2), 2, 100_000)


_MODELS: dict[str, Callable[[], Task]] = {
    "MobileNetV2, batch 8": lambda: application("MobileNetV2", 8),
    "ResNet50, batch 4": lambda: application("ResNet50", 4),
    "LSTM": small_models.lstm,
    "Recommender": _recommender,
    "Digits": lambda: small_models.digits(128),
    "Table": lambda: small_models.table(256),
    "Encoder": transformer_models.encoder,
    "Decoder": transformer_models.decoder,
    "Wide dense layers": lambda: small_models.task(
        [layers.Dense(1024, "relu") for _ in range(3)], (1024, 1024), 2
    ),
    "SimpleRNN": lambda: small_models.task([layers.SimpleRNN(64)], (32, 100, 16), 2),
}


def table() -> str:
    rows = []
    for name, make in _MODELS.items():
        keras.utils.set_random_seed(0)
        model, x, y = make()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        gain = benchmark(model, x, y, rounds=5)._ratio
        model.fit(x, y, batch_size=len(x), verbose=0, callbacks=[FastNormCallback()])
        found = report(model)._estimate
        rest, says = found.share - found.product_share, "little gain" in str(found)
        rows.append(
            (rest, [name, f"{found.share:.0%}", f"{rest:.0%}", "yes" * says, f"**{gain}**"])
        )
    header = ["model", "share", "without matrix products", "says little gain", "speed-up"]
    return page.table(header, [cells for _, cells in sorted(rows, reverse=True)])
