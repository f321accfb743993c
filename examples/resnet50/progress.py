"""The progress bar, the log lines, and the figures behind them."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from rich import progress
from rich.console import Console

from resnet50.messages import RunError

# The first step traces the graph; the second still fills oneDNN's and the allocator's caches.
_WARMUP_STEPS = 2


class NonFiniteLossError(RunError):
    """Training has diverged."""


class Progress:
    """Follows a training loop. Enter it around the loop, and call `record` after each step."""

    def __init__(
        self,
        total_steps: int,
        batch_size: int,
        log_steps: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.steps = 0
        self.images_per_second: float | None = None
        # However short the run, one step is left to be timed.
        self.warmup_steps = min(_WARMUP_STEPS, total_steps - 1)
        self._total_steps = total_steps
        self._batch_size = batch_size
        self._log_steps = log_steps
        self._clock = clock
        self._timed_since = 0.0
        self._losses: deque[float] = deque(maxlen=log_steps)
        self._accuracies: deque[float] = deque(maxlen=log_steps)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(highlight=False),
            refresh_per_second=2,
            # On a terminal warnings must pass above the bar; a redirected stderr keeps its own.
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("warming up", total=total_steps)

    def __enter__(self) -> None:
        self._bar.start()
        self._timed_since = self._clock()

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    @property
    def loss(self) -> float:
        """The mean over the last `log_steps` steps."""
        return fmean(self._losses)

    def record(self, loss: float, accuracy: float) -> None:
        """Takes one step's own loss and top-1 accuracy, not running means."""
        now = self._clock()
        self.steps += 1
        self._losses.append(loss)
        self._accuracies.append(accuracy)
        if not math.isfinite(loss):
            raise NonFiniteLossError(
                f"the loss is {loss} at step {self.steps}, so training stopped; "
                "try --dtype=fp32 or --loss_scale=dynamic"
            )

        status = f"loss {self.loss:.3f}  top-1 {fmean(self._accuracies):.3f}"
        if self.steps <= self.warmup_steps:
            self._timed_since = now
        else:
            images = (self.steps - self.warmup_steps) * self._batch_size
            self.images_per_second = images / (now - self._timed_since)
            status += f"  {self.images_per_second:.1f} images/s"
        self._bar.update(self._task, completed=self.steps, description=status)
        if self.steps % self._log_steps == 0:
            self._bar.console.print(f"step {self.steps}/{self._total_steps}  {status}")
