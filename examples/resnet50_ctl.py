"""Trains ResNet-50 with a custom training loop.

python examples/resnet50_ctl.py [--data_dir=DIR] [--model_dir=DIR] [--nofastnorm] [flags]
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from resnet50 import cli

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from resnet50.run import Run
    from resnet50.supervisor import Scores


def train(run: Run) -> Callable[[], Scores]:
    # Imported late: cli.main checks the flags and sets TensorFlow's environment first.
    import keras
    import tensorflow as tf
    from resnet50.supervisor import Scores

    # The run called keras_fastnorm.setup() before it built the model. That set the precision and
    # cuDNN's persistent mode, which affects only GPUs.
    model, optimizer, options, supervisor = run.model, run.optimizer, run.options, run.supervisor
    if options.fastnorm:
        import keras_fastnorm as fastnorm

        optimizer = fastnorm.FusedOptimizer(optimizer)
        fastnorm.convert(model)  # its norms are fused already; this speeds up its convolutions
    strategy, variables = run.strategy, model.trainable_variables

    def scores(labels: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
        """Each image's cross-entropy, top-1 and top-5."""
        top1 = keras.metrics.sparse_categorical_accuracy(labels, probabilities)
        top5 = keras.metrics.sparse_top_k_categorical_accuracy(labels, probabilities, 5)
        return tf.stack([run.cross_entropy(labels, probabilities), top1, top5])

    def train_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """This replica's share of the batch's loss and scores."""
        with tf.GradientTape() as tape:
            probabilities = model(images, training=True)
            loss = tf.reduce_mean(run.cross_entropy(labels, probabilities))
            loss = tf.add_n([loss, *model.losses])
            # The optimizer sums the replicas' gradients.
            scaled_loss = optimizer.scale_loss(loss / strategy.num_replicas_in_sync)
        optimizer.apply(tape.gradient(scaled_loss, variables), variables)
        means = tf.concat([[loss], tf.reduce_mean(scores(labels, probabilities), 1)], 0)
        return means / strategy.num_replicas_in_sync

    def test_step(images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """This replica's count of images, and its sums of their scores."""
        own = scores(labels, model(images, training=False))
        return tf.reduce_sum(tf.concat([[weights], own * weights], 0), 1)

    def graph(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        return function if options.run_eagerly else tf.function(function, autograph=False)

    def on_all_replicas(step: Callable[..., tf.Tensor]) -> Callable[[Iterator], tf.Tensor]:
        if options.enable_xla:
            step = tf.function(step, jit_compile=True, autograph=False)
        return graph(lambda data: strategy.reduce("SUM", strategy.run(step, next(data)), axis=None))

    train_once, test_once = on_all_replicas(train_step), on_all_replicas(test_step)

    @graph
    def train_loop(data: Iterator, steps: tf.Tensor) -> tf.Tensor:
        if options.steps_per_loop == 1:
            return train_once(data)
        _, totals = tf.while_loop(
            lambda done, _: done < steps,
            lambda done, totals: (done + 1, totals + train_once(data)),
            (0, tf.zeros(4)),
            parallel_iterations=1,
        )
        return totals / tf.cast(steps, tf.float32)

    def evaluate() -> Scores:
        data = iter(run.validation_batches())
        images, *sums = tf.add_n([test_once(data) for _ in range(run.data.validation_steps)])
        return Scores(*(float(total / images) for total in sums))

    with supervisor.watching(evaluate):
        batches = iter(run.train_batches())
        while steps := supervisor.next_loop:
            supervisor.after_loop(*train_loop(batches, tf.constant(steps)).numpy().tolist())
    return evaluate


if __name__ == "__main__":
    cli.main(train)
