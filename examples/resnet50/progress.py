"""The progress bar, the log lines, and the figures behind them."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any

from rich import progress
from rich.console import Console

from resnet50.messages import RunError

# The first loop traces the graph; the second still fills oneDNN's and the allocator's caches.
_WARMUP_LOOPS = 2
# The loss is the cross-entropy plus the L2 term.
FIGURES = ("loss", "cross_entropy", "top1", "top5")
_STATUS = "loss {loss:.3f} ({cross_entropy:.3f} without L2)  top-1 {top1:.3f}  top-5 {top5:.3f}"


class NonFiniteLossError(RunError):
    """Training has diverged."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}, so training stopped; try --dtype=fp32 or --loss_scale=dynamic"
        )


class Progress:
    """Follows a training loop. Enter it around the loop, and call `record` as steps finish."""

    def __init__(
        self,
        total_steps: int,
        batch_size: int,
        log_steps: int,
        clock: Callable[[], float] = time.perf_counter,
        *,
        first_step: int = 0,
        steps_per_loop: int = 1,
    ) -> None:
        self.steps = first_step
        self.images_per_second: float | None = None
        # However short the run, one loop is left to be timed.
        loops = -(-(total_steps - first_step) // steps_per_loop)
        self.warmup_steps = max(0, min(_WARMUP_LOOPS, loops - 1)) * steps_per_loop
        self._last_warmup_step = first_step + self.warmup_steps
        self._steps_before = first_step
        self._total_steps = total_steps
        self._batch_size = batch_size
        self._log_steps = log_steps
        self._clock = clock
        self._timed_since = 0.0
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=log_steps) for name in FIGURES}
        self.history: dict[int, dict[str, float | None]] = {}  # by step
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
        self._task = self._bar.add_task("warming up", total=total_steps, completed=first_step)

    def __enter__(self) -> None:
        self._bar.start()
        self._timed_since = self._clock()

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    @property
    def loss(self) -> float:
        """The mean over the last `log_steps` steps."""
        return fmean(self._recent["loss"])

    def figures(self) -> dict[str, float | None]:
        means = {name: fmean(values) if values else None for name, values in self._recent.items()}
        return {**means, "images_per_second": self.images_per_second}

    def passed(self, interval: int) -> bool:
        """Whether the steps last recorded reached or crossed a multiple of `interval`."""
        return self.steps // interval > self._steps_before // interval

    def note(self, figures: Mapping[str, float | None]) -> None:
        """Adds to the history's row of this step."""
        self.history.setdefault(self.steps, {}).update(figures)

    def say(self, line: str) -> None:
        self._bar.console.print(f"step {self.steps}/{self._total_steps}  {line}", soft_wrap=True)

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._timed_since += self._clock() - start

    def state(self) -> dict[str, Any]:
        """What a resumed run needs in order to report, even if it has no step left."""
        recent = {name: list(values) for name, values in self._recent.items()}
        return {
            "recent": recent,
            "images_per_second": self.images_per_second,
            "history": self.history,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.images_per_second = state["images_per_second"]
        self.history = {int(step): row for step, row in state.get("history", {}).items()}
        for name, values in state["recent"].items():
            self._recent[name].extend(values)

    def record(self, loss: float, *others: float, steps: int = 1) -> None:
        """Takes `FIGURES`: the means of the last `steps` steps alone, not running means."""
        now = self._clock()
        self._steps_before = self.steps
        self.steps += steps
        for recent, value in zip(self._recent.values(), (loss, *others), strict=True):
            recent.extend([value] * steps)
        if not math.isfinite(loss):
            raise NonFiniteLossError(f"the loss is {loss} at step {self.steps}")

        status = _STATUS.format_map(self.figures())
        if self.steps <= self._last_warmup_step:
            self._timed_since = now
        else:
            images = (self.steps - self._last_warmup_step) * self._batch_size
            self.images_per_second = images / (now - self._timed_since)
            status += f"  {self.images_per_second:.1f} images/s"
        self._bar.update(self._task, completed=self.steps, description=status)
        if self.passed(self._log_steps):
            self.say(status)
