"""Checkpoints, and trainers that are killed or told to stop."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from example_files import write_noise
from example_runs import (
    assert_same_run,
    history_of,
    noise_flags,
    prepare,
    start,
    summary_of,
    train_here,
)
from resnet50 import checkpoints
from resnet50.messages import RunError

slow = pytest.mark.slow
STORED = Path(__file__).parents[1] / "stored"


def names(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


# A checkpoint of the tiny network has 48 arrays, so the 70th is in the middle of the second.
@pytest.mark.parametrize(
    ("trainer", "fault", "status", "step"),
    [
        ("ctl", "SIGKILL:save:70", -signal.SIGKILL, 2),
        ("fit", "SIGTERM:step:3", 143, 3),
        pytest.param("fit", "SIGKILL:step:3", -signal.SIGKILL, 2, marks=slow),
        pytest.param("ctl", "SIGKILL:step:3", -signal.SIGKILL, 2, marks=slow),
        pytest.param("fit", "SIGKILL:save:20", -signal.SIGKILL, 0, marks=slow),
        pytest.param("fit", "SIGKILL:export:1", -signal.SIGKILL, 5, marks=slow),
        pytest.param("ctl", "SIGTERM:save:20", 143, 3, marks=slow),
        pytest.param("ctl", "SIGINT:step:1", 130, 1, marks=slow),
    ],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(
    tmp_path, reference, trainer, fault, status, step
):
    flags = (*reference.flags, "--checkpoint_steps=2")
    result = start(
        trainer, f"--model_dir={tmp_path}", *flags, on_tiny=True, env={"TINY_FAULT": fault}
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert "model.keras" not in names(tmp_path)
    if status > 0:
        assert summary_of(tmp_path).items() >= {"status": "interrupted", "steps": step}.items()
        assert f"saved step {step}" in result.stderr
    elif ":step:" not in fault:
        assert any("draft" in name for name in names(tmp_path))

    assert train_here(trainer, tmp_path, *flags)["resumed_from_step"] == step
    assert_same_run(tmp_path, reference.model_dir)
    kept = {"checkpoint-4.npz", "checkpoint-5.npz", "model.keras", "summary.json"}
    assert names(tmp_path) == kept | {"history.csv", "curves.png"}
    assert list(history_of(tmp_path)["loss"]) == [5]


def resume_stored(name, trainer, model_dir, *flags):
    """Checks the weights against that release's. Returns the summary, and if any shape differs."""
    shutil.copy(STORED / name / "checkpoint-2.npz", model_dir)
    flags += (f"--data_dir={write_noise(model_dir / 'data')}", "--image_size=8", "--batch_size=4")
    summary = train_here(trainer, model_dir, *flags, "--train_steps=4", "--dtype=fp32")
    found, expected = (np.load(root / "checkpoint-4.npz") for root in (model_dir, STORED / name))
    arrays = [key for key in expected.files if key.startswith("arr_")]
    for key in arrays:
        np.testing.assert_allclose(found[key].ravel(), expected[key].ravel(), 1e-4, 1e-5)
    return summary, any(found[key].shape != expected[key].shape for key in arrays)


@pytest.mark.parametrize("trainer", ["fit", pytest.param("ctl", marks=slow)])
def test_a_run_of_format_1_ends_as_it_did_in_its_release(tmp_path, capsys, trainer):
    """It has a kernel stored as a matrix, and began without two images that are now listed."""
    summary, reshaped = resume_stored("run-format-1", trainer, tmp_path)
    assert (summary["resumed_from_step"], summary["train_images"], reshaped) == (2, 6, True)
    assert "a new one would have 2 more" in capsys.readouterr().err


def test_a_run_of_format_2_ends_as_it_did_in_its_release(tmp_path):
    """It has a dynamic loss scale and a history."""
    flags = ("--loss_scale=dynamic", "--log_steps=1")
    summary, reshaped = resume_stored("run-format-2", "fit", tmp_path, *flags)
    assert (summary["resumed_from_step"], summary["train_images"], reshaped) == (2, 8, False)
    losses = {1: 0.711, 2: 0.753, 3: 0.921, 4: 0.563}
    assert history_of(tmp_path)["loss"] == pytest.approx(losses, abs=1e-3)


def test_the_loss_scale_and_the_schedule_resume_after_skipped_steps(tmp_path, reference):
    flags = (*reference.flags, "--loss_scale=dynamic", "--optimizer=adam", "--checkpoint_steps=1")
    flags += ("--pixel_range=0,1023",)  # It must equal itself after the trip through JSON.
    before = prepare(tmp_path, *flags)
    weights = before.model.trainable_variables
    with before.supervisor.watching():
        for gradient in (1.0, np.inf, 2.0):
            before.optimizer.apply([weight * 0 + gradient for weight in weights], weights)
            before.supervisor.after_loop(1.0, 1.0, 0.0, 0.0)

    after = prepare(tmp_path, *flags)
    assert (after.first_step, after.optimizer.iterations.numpy()) == (3, 2)
    assert after.optimizer.dynamic_scale.numpy() == 2**14
    assert after.optimizer.learning_rate == before.optimizer.learning_rate
    for found, expected in zip(after.variables, before.variables, strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--batch_size=4", "batch_size was 8, now 4"),
        ("--train_steps=6", "total_steps was 5, now 6"),
        ("--image_size=32", "image_size was 16, now 32"),
        ("--optimizer=adam", "optimizer was sgd, now adam"),
        ("--dtype=bf16", "precision was float32, now mixed_bfloat16"),
        ("--pixel_range=0,1023", r"pixel_range was None, now \[0.0, 1023.0\]"),
        ("--use_synthetic_data", "data was IDX, now synthetic"),
    ],
)
def test_another_configurations_folder_is_refused_untouched(reference, flag, cause):
    before = contents(reference.model_dir)
    with pytest.raises(RunError, match=f"another configuration .*{cause}"):
        train_here("ctl", reference.model_dir, *reference.flags, "--nofastnorm", flag)
    assert contents(reference.model_dir) == before


def test_the_data_may_move_but_not_change(tmp_path, reference):
    flags = (*noise_flags(tmp_path), "--nofastnorm")
    assert prepare(reference.model_dir, *flags).first_step == 5
    images = tmp_path / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-9] + bytes(9))
    with pytest.raises(RunError, match="data_checksum was"):
        prepare(reference.model_dir, *flags)


def test_a_model_without_its_checkpoint_is_not_overwritten(tmp_path, reference):
    shutil.copy(reference.model_dir / "model.keras", tmp_path)
    with pytest.raises(RunError, match=r"model\.keras of another run"):
        prepare(tmp_path, *reference.flags)


def save(folder, step):
    checkpoints.save(folder, step, [np.full(1000, step)], {}, {})
    return folder / f"checkpoint-{step}.npz"


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:4000],
        lambda whole: whole[:999] + b"?" + whole[1000:],
    ],
    ids=["empty", "cut", "one byte"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys, damage):
    older, newer = save(tmp_path, 9), save(tmp_path, 10)
    assert checkpoints.latest(tmp_path).step == 10
    newer.write_bytes(damage(newer.read_bytes()))
    assert checkpoints.latest(tmp_path).step == 9
    assert "checkpoint-10.npz" in capsys.readouterr().err
    older.write_bytes(damage(older.read_bytes()))
    with pytest.raises(RunError, match=r"cannot read .*checkpoint-9\.npz"):
        checkpoints.latest(tmp_path)


def test_no_flipped_bit_of_a_checkpoints_directory_goes_unnoticed(tmp_path):
    save(tmp_path, 9)
    whole = (newer := save(tmp_path, 10)).read_bytes()
    variable = mock.Mock(shape=(1000,))
    steps = set()
    for bit in range(8 * whole.index(b"PK\x01\x02"), 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        newer.write_bytes(damaged)
        found = checkpoints.latest(tmp_path)
        found.restore([variable])
        assert (variable.assign.call_args.args[0] == found.step).all()
        steps.add(found.step)
    assert steps == {9, 10}  # some bits, such as a date's, do no harm


def test_a_later_format_is_refused_and_not_passed_over(tmp_path):
    save(tmp_path, 1)
    with mock.patch.object(checkpoints, "_FORMAT", 99):
        save(tmp_path, 2)
    with pytest.raises(RunError, match="written by a later release"):
        checkpoints.latest(tmp_path)


def test_a_full_disk_loses_no_checkpoint(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    kept = {save(tmp_path, step).name for step in (1, 2)}
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RunError, match="No space left"):
        save(tmp_path, 3)
    assert names(tmp_path) == kept
