"""The network as the trainers run it: with its L2 term, and a `fit` that works on a cluster."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from resnet50.model import L2
from resnet50.options import Options
from resnet50.progress import FIGURES


class TrainingModel(keras.Model):
    """Shares its layers with `network`, which stays plain and uncompiled, to be saved."""

    train_function: Any

    def __init__(self, network: keras.Model, options: Options) -> None:
        super().__init__(network.input, network.output, name=network.name)
        self._decays_instead = options.optimizer == "adamw"
        self._single_l2_op = options.single_l2_loss_op
        self._next_loop: Callable[[], int] | None = None

    def loop_steps(self, next_loop: Callable[[], int]) -> None:
        """Makes each batch of `fit` a loop of `next_loop()` steps, and its logs the last step's.

        Keras' own `steps_per_execution` fails under tf.distribute, and overshoots the last step.
        """
        self._next_loop = next_loop

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        super().make_train_function(force=True)
        step, next_loop = self.train_function, self._next_loop
        if next_loop is None:
            return

        def loop(data: Iterator, steps: tf.Tensor) -> dict[str, tf.Tensor]:
            return tf.while_loop(
                lambda done, _: done < steps,
                # Keras' function can be traced if its iterator is a Python one.
                lambda done, _: (done + 1, step(iter([next(data)]))),
                (0, dict.fromkeys(FIGURES, 0.0)),
                parallel_iterations=1,
            )[1]

        run_loop = loop if self.run_eagerly else tf.function(loop, autograph=False)
        self.train_function = lambda data: run_loop(data, tf.constant(next_loop()))

    @property
    def losses(self) -> list[tf.Tensor]:
        if self._decays_instead:
            return []
        if not self._single_l2_op:
            return super().losses
        kernels = [tf.reshape(w, [-1]) for w in self.trainable_weights if w.regularizer]
        # l2_loss is half the sum of squares.
        return [2 * L2 * tf.nn.l2_loss(tf.concat(kernels, 0))]

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self._reducible(super().train_step(data))

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self._reducible(super().test_step(data))

    def _reducible(self, logs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Gives each log an axis, since with several workers Keras averages logs along axis 0."""
        strategy = self.distribute_strategy
        replicas = strategy.num_replicas_in_sync
        if replicas == 1 or replicas == len(strategy.extended.worker_devices):
            return logs
        return {name: value[tf.newaxis] for name, value in logs.items()}

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds on a blank batch. Keras averages a real one, which fails with several workers."""
        blank = tf.zeros((1, *self.input_shape[1:])), tf.zeros(1, tf.int32), None
        super()._maybe_symbolic_build(data_batch=blank)
