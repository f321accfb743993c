"""Between a trainer's steps: reporting, evaluation, checkpoints, and stopping on a signal."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np

from resnet50 import checkpoints
from resnet50.messages import Stopped, warn
from resnet50.monitoring import Board, Profiler
from resnet50.progress import NonFiniteLossError, Progress

if TYPE_CHECKING:
    from resnet50.run import Run

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Scores(NamedTuple):
    """On the validation set."""

    cross_entropy: float
    top1: float
    top5: float

    def __str__(self) -> str:
        return f"top-1: {self.top1:.4f}, top-5: {self.top5:.4f}, loss: {self.cross_entropy:.4f}"


class Supervisor:
    """Enter `watching` around the training loop, and call `after_loop` each time it returns."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._signal = 0
        self._evaluate: Callable[[], Scores] | None = None
        options, chief = run.options, run.cluster.is_chief
        self.progress = Progress(
            run.total_steps,
            run.batch_size,
            options.log_steps,
            first_step=run.first_step,
            steps_per_loop=options.steps_per_loop,
        )
        if run.checkpoint:
            self.progress.restore(run.checkpoint.progress)
        self.board = Board(run.model_dir if chief and options.enable_tensorboard else None)
        profiled = options.profile_steps
        if profiled and (profiled[0] > run.total_steps or profiled[-1] <= run.first_step):
            warn("--profile_steps names no step that is left to run")
        self._profiler = Profiler(run.model_dir, profiled if chief and profiled else range(0))

    @property
    def next_loop(self) -> int:
        """How many steps the trainer must run before `after_loop`; 0 when it is done."""
        return min(self._run.options.steps_per_loop, self._run.total_steps - self.progress.steps)

    @contextlib.contextmanager
    def watching(self, evaluate: Callable[[], Scores] | None = None) -> Iterator[None]:
        self._evaluate = None if self._run.options.skip_eval else evaluate
        handlers = {number: signal.signal(number, self._note_signal) for number in _SIGNALS}
        try:
            with self.progress:
                self._prepare_loop()
                yield
        finally:
            self._profiler.stop()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def after_loop(self, *figures: float) -> None:
        """Takes the loop's `FIGURES` over all replicas. On a signal, saves and raises `Stopped`."""
        run, progress = self._run, self.progress
        progress.record(*figures, steps=self.next_loop)
        done = self.next_loop == 0
        if done or progress.passed(run.options.log_steps):
            progress.note(progress.figures())
            self._write_board()
        if self._evaluate and not done and progress.passed(run.eval_steps):
            with progress.untimed():
                self._share_statistics()
                self.note_scores(scores := self._evaluate())
            progress.say(f"validation {scores}")
        # A signal may reach only one worker, yet all must stop at the same step.
        received = max(run.cluster.gather(self._signal))
        if received or done or progress.passed(run.options.checkpoint_steps):
            self._save()
        if done and not received:  # No later loop would notice a signal during that save.
            received = max(run.cluster.gather(self._signal))
        if received:
            raise Stopped(signal.Signals(received), progress.steps, run.model_dir)
        self._prepare_loop()

    def note_scores(self, scores: Scores) -> None:
        self.progress.note({f"validation_{name}": x for name, x in scores._asdict().items()})
        self.board.write("validation", self.progress.steps, scores._asdict())

    def _share_statistics(self) -> None:
        """Averages the replicas' moving statistics. That is safe: training never reads them."""
        self._run.cluster.average(self._run.network.non_trainable_weights)

    def _note_signal(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _prepare_loop(self) -> None:
        first = self.progress.steps + 1
        self._profiler.before(range(first, first + self.next_loop))

    def _write_board(self) -> None:
        if not self._run.options.enable_tensorboard:
            return
        optimizer = self._run.optimizer
        figures = self.progress.figures() | {"learning_rate": float(optimizer.learning_rate)}
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            figures["loss_scale"] = float(optimizer.dynamic_scale.numpy())
        self.board.write("train", self.progress.steps, figures)

    def _save(self) -> None:
        run, step = self._run, self.progress.steps
        self._share_statistics()
        # The loss shows a bad update only a step later, and a bad save would evict a good one.
        if not all(np.isfinite(weight.numpy()).all() for weight in run.network.weights):
            raise NonFiniteLossError(f"the weights are not finite after step {step}")
        if run.cluster.is_chief:
            checkpoints.save(
                run.model_dir, step, run.variables, run.configuration, self.progress.state()
            )
