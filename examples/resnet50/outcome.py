"""Takes a run through its trainer to the saved model, summary.json and the verdict."""

from collections.abc import Callable
from typing import NamedTuple

from resnet50 import export, summary
from resnet50.messages import RunError, Stopped, warn
from resnet50.progress import NonFiniteLossError
from resnet50.run import Run


class Accuracy(NamedTuple):
    top1: float
    top5: float


# Trains the run's model, and returns its validation top-1 and top-5 unless evaluation is skipped.
Trainer = Callable[[Run], tuple[float, float] | None]


def execute(run: Run, train: Trainer) -> None:
    """Calls the trainer and writes summary.json, also for a run that diverged or was stopped."""
    try:
        result = train(run)
    except NonFiniteLossError:
        _write_summary(run, "non-finite loss", None)
        raise
    except Stopped:
        _write_summary(run, "interrupted", None)
        raise

    accuracy = Accuracy(*result) if result else None
    if accuracy:
        print(f"Validation top-1: {accuracy.top1:.4f}, top-5: {accuracy.top5:.4f}")
        run.supervisor.board.write("validation", run.total_steps, accuracy._asdict())
    if run.cluster.is_chief:
        print(f"Wrote {export.write(run.model_dir, run.network, fastnorm=run.options.fastnorm)}")
    shortfalls = _shortfalls(run, accuracy)
    _write_summary(run, "below minimum" if shortfalls else "completed", accuracy)
    if shortfalls:
        raise RunError("; ".join(shortfalls))


def _shortfalls(run: Run, accuracy: Accuracy | None) -> list[str]:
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


def _write_summary(run: Run, status: str, accuracy: Accuracy | None) -> None:
    options, progress, cluster = run.options, run.supervisor.progress, run.cluster
    skipped = int((cluster.sum(run.data.unreadable()) > 0).sum())
    if cluster.is_chief:
        if skipped:
            warn(f"unreadable images skipped: {skipped}")
        fields = {
            "status": status,
            "steps": progress.steps,
            "resumed_from_step": run.first_step,
            "loss": progress.loss,
            "top1": accuracy.top1 if accuracy else None,
            "top5": accuracy.top5 if accuracy else None,
            "images_per_second": progress.images_per_second,
            "warmup_steps": progress.warmup_steps,
            "peak_memory_mb": summary.peak_memory_mb(),
            "skipped_images": skipped,
            **run.configuration,
            "device": cluster.device,
            "distribution_strategy": options.distribution_strategy,
            "replicas": cluster.replicas,
            "workers": cluster.workers,
            "steps_per_loop": options.steps_per_loop,
            "single_l2_loss_op": options.single_l2_loss_op,
            "enable_xla": options.enable_xla,
            "run_eagerly": options.run_eagerly,
        }
        print(f"Wrote {summary.write(run.model_dir, fields)}", flush=True)
    # A worker that left now could take the chief down in mid-write.
    cluster.wait()
