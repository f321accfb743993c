"""Trains a run, saves its model and results, and checks them against the --min_* flags."""

from collections.abc import Callable

from keras_fastnorm.tools.batch_size import memory
from resnet50 import export, history, summary
from resnet50.messages import RunError, Stopped, warn
from resnet50.progress import NonFiniteLossError
from resnet50.run import Run
from resnet50.supervisor import Scores

# Trains the run's model, and returns the function that evaluates it.
Trainer = Callable[[Run], Callable[[], Scores]]


def execute(run: Run, train: Trainer) -> None:
    """Calls the trainer and writes the results, also for a run that diverged or was stopped."""
    try:
        evaluate = train(run)
    except NonFiniteLossError:
        _write_results(run, "non-finite loss", None)
        raise
    except Stopped:
        _write_results(run, "interrupted", None)
        raise

    accuracy = None if run.options.skip_eval else evaluate()
    if accuracy:
        print(f"Validation {accuracy}")
        run.supervisor.note_scores(accuracy)
    if run.cluster.is_chief:
        print(f"Wrote {export.write(run.model_dir, run.network, fastnorm=run.options.fastnorm)}")
    shortfalls = _shortfalls(run, accuracy)
    _write_results(run, "below minimum" if shortfalls else "completed", accuracy)
    if shortfalls:
        raise RunError("; ".join(shortfalls))


def _shortfalls(run: Run, accuracy: Scores | None) -> list[str]:
    # Each worker has its own clock. All go by the chief's, so that they exit alike.
    own_speed = run.supervisor.progress.images_per_second or 0.0
    speed = float(run.cluster.sum([own_speed * run.cluster.is_chief])[0])
    min_top1, min_speed = run.options.min_top1, run.options.min_images_per_second
    found = []
    # The accuracy is a float32, in which 0.9 is a little less than 0.9.
    if accuracy and min_top1 is not None and round(accuracy.top1, 7) < min_top1:
        found.append(f"top-1 {accuracy.top1:.4f} is below --min_top1={min_top1:g}")
    if min_speed is not None and speed < min_speed:
        found.append(f"{speed:.1f} images/s is below --min_images_per_second={min_speed:g}")
    return found


def _write_results(run: Run, status: str, accuracy: Scores | None) -> None:
    options, progress, cluster = run.options, run.supervisor.progress, run.cluster
    validation = run.source.validation
    skipped = int((cluster.sum(run.data.unreadable()) > 0).sum())
    if cluster.is_chief:
        if skipped:
            warn(f"unreadable images skipped: {skipped}")
        fields = {
            "status": status,
            "steps": progress.steps,
            "resumed_from_step": run.first_step,
            "loss": progress.loss,
            "cross_entropy": progress.figures()["cross_entropy"],
            "validation_cross_entropy": accuracy.cross_entropy if accuracy else None,
            "top1": accuracy.top1 if accuracy else None,
            "top5": accuracy.top5 if accuracy else None,
            "images_per_second": progress.images_per_second,
            "warmup_steps": progress.warmup_steps,
            "peak_memory_mb": memory.peak_mb(),
            "skipped_images": skipped,
            "skipped_files": run.source.skipped_files,
            "validation_data": validation.origin if validation else None,
            **run.configuration,
            "device": cluster.device,
            "distribution_strategy": options.distribution_strategy,
            "replicas": cluster.replicas,
            "workers": cluster.workers,
            "steps_per_loop": options.steps_per_loop,
            "single_l2_loss_op": options.single_l2_loss_op,
            "enable_xla": options.enable_xla,
            "run_eagerly": options.run_eagerly,
            "class_names": run.source.class_names,
        }
        per_step = run.batch_size / len(run.source.train.labels)
        rows = [{"step": n, "epoch": n * per_step, **row} for n, row in progress.history.items()]
        for path in (summary.write(run.model_dir, fields), *history.write(run.model_dir, rows)):
            print(f"Wrote {path}", flush=True)
    # A worker that left now could take the chief down in mid-write.
    cluster.wait()
