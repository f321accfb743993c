"""Trains ResNet-50 with a custom training loop.

python examples/resnet50_ctl.py [--data_dir=DIR] [--nofastnorm] [flags]
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from resnet50 import cli

if TYPE_CHECKING:
    from resnet50.run import Run


def train(run: Run) -> float | None:
    # Imported late: cli.main checks the flags and sets TensorFlow's environment first.
    import keras
    import tensorflow as tf

    # The run called keras_fastnorm.setup() before it built the model. That set the precision and
    # cuDNN's persistent mode, which is on by default and affects only GPUs.
    model, optimizer, options = run.model, run.optimizer, run.options
    if options.fastnorm:
        import keras_fastnorm as fastnorm

        optimizer = fastnorm.FusedOptimizer(optimizer)
    variables = model.trainable_variables
    optimizer.build(variables)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy()
    is_right = keras.metrics.sparse_categorical_accuracy

    def train_step(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            probabilities = model(images, training=True)
            loss = cross_entropy(labels, probabilities) + tf.add_n(model.losses)
            scaled_loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled_loss, variables), variables)
        return loss, tf.reduce_mean(is_right(labels, probabilities))

    def test_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return is_right(labels, model(images, training=False))

    if not options.run_eagerly:
        train_step = tf.function(train_step, jit_compile=options.enable_xla)
        test_step = tf.function(test_step, jit_compile=options.enable_xla, reduce_retracing=True)

    with run.progress:
        for images, labels in run.data.train_batches().take(run.total_steps):
            loss, accuracy = train_step(images, labels)
            run.progress.record(float(loss), float(accuracy))

    if options.skip_eval:
        return None
    top1 = keras.metrics.Mean()
    for images, labels in run.data.validation_batches():
        top1.update_state(test_step(images, labels))
    return float(top1.result())


if __name__ == "__main__":
    cli.main(train)
