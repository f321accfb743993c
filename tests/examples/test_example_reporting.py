"""The progress figures and summary.json."""

import json
import math
import os
import re

import pytest
from resnet50 import summary
from resnet50.messages import RunError
from resnet50.progress import NonFiniteLossError, Progress


def follow(times, losses):
    progress = Progress(len(losses), batch_size=10, log_steps=2, clock=iter(times).__next__)
    with progress:
        for loss in losses:
            progress.record(loss, loss - 1, 0.5, 0.75)
    return progress


@pytest.mark.parametrize(
    ("times", "warmup_steps", "rate"),
    [([0, 20], 0, 0.5), ([0, 20, 25], 1, 2), ([0, 20, 25, 26, 27], 2, 10)],
)
def test_the_rate_leaves_out_the_warm_up(times, warmup_steps, rate):
    progress = follow(times, [1.0] * (len(times) - 1))
    assert (progress.warmup_steps, progress.images_per_second) == (warmup_steps, rate)


def test_the_loss_is_a_mean_of_the_latest_steps(capsys):
    assert follow(range(5), [9.0, 9.0, 2.0, 1.0]).loss == 1.5
    line = "step 4/4  loss 1.500 (0.500 without L2)  top-1 0.500  top-5 0.750  10.0 images/s"
    assert line in capsys.readouterr().out


def test_a_resumed_run_times_and_logs_whole_loops(capsys):
    clock = iter([0, 20, 25, 26, 27]).__next__
    progress = Progress(110, 10, log_steps=5, clock=clock, first_step=100, steps_per_loop=3)
    with progress:
        for steps, loss in ((3, 9.0), (3, 3.0), (3, 2.0), (1, 1.0)):
            progress.record(loss, loss, 0.5, 0.5, steps=steps)
    assert (progress.warmup_steps, progress.images_per_second) == (6, 20)
    assert progress.loss == pytest.approx((3 + 2 + 2 + 2 + 1) / 5)
    assert re.findall(r"step (\d+)/", capsys.readouterr().out) == ["106", "110"]


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_a_non_finite_loss_stops_the_run(loss):
    with pytest.raises(NonFiniteLossError, match=f"the loss is {loss} at step 2"):
        follow(range(4), [1.0, loss, 1.0])


def test_the_summary_is_strict_json(tmp_path):
    path = summary.write(tmp_path, {"loss": math.nan, "rate": math.inf, "steps": 2})
    assert json.loads(path.read_text()) == {"loss": None, "rate": None, "steps": 2}
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_summary(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = summary.write(tmp_path, {"steps": 1})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RunError, match="No space left"):
        summary.write(tmp_path, {"steps": 2})
    assert json.loads(path.read_text()) == {"steps": 1}
    assert list(tmp_path.iterdir()) == [path]
