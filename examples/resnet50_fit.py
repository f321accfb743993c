"""Trains ResNet-50 with compile and fit.

python examples/resnet50_fit.py [--data_dir=DIR] [--model_dir=DIR] [--nofastnorm] [flags]
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from resnet50 import cli

if TYPE_CHECKING:
    from collections.abc import Callable

    from resnet50.run import Run
    from resnet50.supervisor import Scores


def train(run: Run) -> Callable[[], Scores]:
    # Imported late: cli.main checks the flags and sets TensorFlow's environment first.
    import keras
    from resnet50.progress import FIGURES
    from resnet50.supervisor import Scores

    model, optimizer, options, supervisor = run.model, run.optimizer, run.options, run.supervisor

    def after_loop(_: int, logs: dict[str, float]) -> None:
        supervisor.after_loop(*(float(logs[name]) for name in FIGURES))
        # Otherwise Keras would report means since the start of the run.
        model.reset_metrics()

    def evaluate() -> Scores:
        steps = run.data.validation_steps
        logs = model.evaluate(run.validation_batches(), steps=steps, verbose=0, return_dict=True)
        return Scores(*(float(logs[name]) for name in Scores._fields))

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_loop)]
    if options.fastnorm:
        import keras_fastnorm as fastnorm

        optimizer = fastnorm.FusedOptimizer(optimizer)
        callbacks.append(
            fastnorm.FastNormCallback(precision=run.precision, **options.cudnn_arguments)
        )

    with run.strategy.scope():
        model.compile(
            optimizer,
            loss=run.cross_entropy,
            weighted_metrics=[
                keras.metrics.MeanMetricWrapper(run.cross_entropy, name="cross_entropy"),
                keras.metrics.SparseCategoricalAccuracy(name="top1"),
                keras.metrics.SparseTopKCategoricalAccuracy(5, name="top5"),
            ],
            jit_compile=options.enable_xla,
            run_eagerly=options.run_eagerly,
            auto_scale_loss=False,  # The optimizer already scales as --loss_scale says.
        )
    if options.steps_per_loop > 1:
        model.loop_steps(lambda: supervisor.next_loop)
    if loops := math.ceil((run.total_steps - run.first_step) / options.steps_per_loop):
        with supervisor.watching(evaluate):
            # The batches never end, so the whole run is one Keras epoch.
            model.fit(
                run.train_batches(),
                steps_per_epoch=loops,
                callbacks=callbacks,
                shuffle=False,
                verbose=0,
            )
    return evaluate


if __name__ == "__main__":
    cli.main(train)
