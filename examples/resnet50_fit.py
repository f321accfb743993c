"""Trains ResNet-50 with compile and fit.

python examples/resnet50_fit.py [--data_dir=DIR] [--nofastnorm] [flags]
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from resnet50 import cli

if TYPE_CHECKING:
    from resnet50.run import Run


def train(run: Run) -> float | None:
    # Imported late: cli.main checks the flags and sets TensorFlow's environment first.
    import keras

    model, optimizer, options = run.model, run.optimizer, run.options

    def after_step(_: int, logs: dict[str, float]) -> None:
        run.progress.record(float(logs["loss"]), float(logs["top1"]))
        # Otherwise Keras would report means since the start of the run.
        model.reset_metrics()

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
    if options.fastnorm:
        import keras_fastnorm as fastnorm

        optimizer = fastnorm.FusedOptimizer(optimizer)
        # cuDNN's persistent mode is on by default. It affects only GPUs.
        callbacks.append(
            fastnorm.FastNormCallback(precision=run.precision, persistent=options.persistent)
        )

    model.compile(
        optimizer,
        loss="sparse_categorical_crossentropy",
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="top1")],
        jit_compile=options.enable_xla,
        run_eagerly=options.run_eagerly,
        auto_scale_loss=False,  # The optimizer already scales as --loss_scale says.
    )
    with run.progress:
        # The batches never end, so the whole run is one Keras epoch.
        model.fit(
            run.data.train_batches(),
            steps_per_epoch=run.total_steps,
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )

    if options.skip_eval:
        return None
    return float(model.evaluate(run.data.validation_batches(), verbose=0, return_dict=True)["top1"])


if __name__ == "__main__":
    cli.main(train)
