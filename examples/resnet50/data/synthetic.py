"""Built-in data that needs no download and that the model can learn in minutes."""

import numpy as np

from resnet50.data.source import Source, Split

_CLASSES = 10
_SIDE = 32
_TRAIN_IMAGES = 6400
_VALIDATION_IMAGES = 500


def make(with_validation: bool) -> Source:
    """Noisy stripes. The class sets their direction and spacing; phase and colour are random."""
    train = _draw(_TRAIN_IMAGES, seed=1)
    return Source(
        "synthetic", train, _draw(_VALIDATION_IMAGES, seed=2) if with_validation else None
    )


def _draw(count: int, seed: int) -> Split:
    random = np.random.default_rng(seed)
    labels = np.arange(count) % _CLASSES
    spacing, direction = np.divmod(labels.reshape(-1, 1, 1, 1), _CLASSES // 2)
    angle = direction * np.pi / (_CLASSES // 2)
    rows, columns = np.indices((_SIDE, _SIDE, 1))[:2]
    position = (rows * np.sin(angle) + columns * np.cos(angle)) / (6 + 6 * spacing)
    stripes = np.sin(2 * np.pi * (position + random.random((count, 1, 1, 1))))

    pixels = 40 * random.standard_normal((count, _SIDE, _SIDE, 3), dtype=np.float32)
    pixels += 115 + stripes.astype(np.float32) * random.integers(20, 80, (count, 1, 1, 3), np.uint8)
    return Split("the synthetic data", pixels.clip(0, 255).astype(np.uint8), labels)
