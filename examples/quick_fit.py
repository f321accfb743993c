"""Trains a ResNet-50 with `fit`, sped up by one line. Copy it, and put your own data in `load`.

python examples/quick_fit.py
"""

import keras
import numpy as np

import keras_fastnorm as fastnorm

IMAGE_SIZE, CLASSES = 32, 4
BATCH_SIZE, EPOCHS = 32, 2


def load(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, tinted by its class."""
    random = np.random.default_rng(count)
    labels = np.arange(count) % CLASSES
    noise = random.standard_normal((count, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    return noise + 4 * np.eye(CLASSES, 3, dtype="float32")[labels, None, None], labels


def main() -> None:
    keras.utils.set_random_seed(0)
    (images, labels), (test_images, test_labels) = load(256), load(64)
    model = keras.applications.ResNet50(weights=None, input_shape=images.shape[1:], classes=CLASSES)
    model.compile(keras.optimizers.AdamW(), "sparse_categorical_crossentropy", metrics=["acc"])

    # The one line. It converts the model and fuses its optimizer.
    # Pass precision="auto" for mixed precision, where that is faster.
    callbacks = [fastnorm.FastNormCallback()]
    model.fit(images, labels, BATCH_SIZE, EPOCHS, callbacks=callbacks)
    print(fastnorm.report(model))

    # After so few steps, the norms' moving statistics still lag behind the weights.
    fastnorm.recalibrate(model, images, batch_size=4 * BATCH_SIZE)
    _, accuracy = model.evaluate(test_images, test_labels, BATCH_SIZE, verbose=0)
    model.save("resnet50.keras")  # It loads without this package.
    print(f"Test accuracy: {accuracy:.3f}. Saved resnet50.keras")


if __name__ == "__main__":
    main()
