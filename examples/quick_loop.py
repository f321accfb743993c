"""Trains a ResNet-50 in a custom TensorFlow loop. Copy it, and put your own data in `load`.

python examples/quick_loop.py
"""

import keras
import numpy as np
import tensorflow as tf

import keras_fastnorm as fastnorm

IMAGE_SIZE, CLASSES = 32, 4
BATCH_SIZE, EPOCHS = 32, 2


def load(count: int) -> tf.data.Dataset:
    """Noise, tinted by its class."""
    labels = np.arange(count) % CLASSES
    noise = np.random.default_rng(0).standard_normal((count, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    images = noise + 4 * np.eye(CLASSES, 3, dtype="float32")[labels, None, None]
    return tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(count).batch(BATCH_SIZE)


def main() -> None:
    keras.utils.set_random_seed(0)
    # Before the model is built: mixed precision, where that is faster.
    fastnorm.setup(precision="auto")
    shape = (IMAGE_SIZE, IMAGE_SIZE, 3)
    body = keras.applications.ResNet50(False, weights=None, input_shape=shape, pooling="avg")
    model = keras.Sequential([body, keras.layers.Dense(CLASSES, dtype="float32")])
    fastnorm.convert(model)
    # Loss scaling keeps small float16 gradients from vanishing, and skips a step that overflows.
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW())
    optimizer = fastnorm.FusedOptimizer(scaled)
    optimizer.build(weights := model.trainable_variables)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(images, training=True))
            scaled_loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled_loss, weights), weights)
        return loss

    batches = load(256)
    for epoch in range(1, EPOCHS + 1):
        print(f"Epoch {epoch}: loss {np.mean([step(*batch) for batch in batches]):.4f}")
    print(fastnorm.report(model))


if __name__ == "__main__":
    main()
