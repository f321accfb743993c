"""Both trainers, started as a user starts them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from example_files import write_files, write_folders, write_idx, write_records

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ("--image_size=32", "--batch_size=4")
both_trainers = pytest.mark.parametrize("trainer", ["fit", "ctl"])


def start(trainer, *flags, python_flags=()):
    command = [sys.executable, *python_flags, EXAMPLES / f"resnet50_{trainer}.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=1200)


def train(trainer, model_dir, *flags, status=0, python_flags=()):
    result = start(trainer, f"--model_dir={model_dir}", *flags, python_flags=python_flags)
    assert result.returncode == status, result.stderr[-3000:]
    assert "Traceback" not in result.stderr
    return json.loads((model_dir / "summary.json").read_text()), result


@both_trainers
def test_help_lists_the_flags_without_importing_tensorflow(trainer):
    result = start(trainer, "--help", python_flags=["-X", "importtime"])
    assert "--[no]fastnorm" in result.stdout
    assert "absl.app" in result.stderr
    assert "tensorflow" not in result.stderr


@both_trainers
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype=fp8"], "--dtype=fp8"),
        (["--batch_size=0"], "--batch_size=0"),
        (["--train_steps=many"], "--train_steps=many"),
        (["--loss_scale=nan"], "--loss_scale must be"),
        (["--loss_scale=big"], "--loss_scale must be"),
        (["--no_such_flag"], "no_such_flag"),
        (["stray"], "unexpected argument 'stray'"),
        (["--enable_xla", "--run_eagerly"], "exclude each other"),
        (["--data_dir="], "--data_dir is empty"),
        ([f"--data_dir={EXAMPLES / 'missing'}"], "missing does not exist"),
        ([f"--model_dir={__file__}"], "cannot use --model_dir"),
    ],
)
def test_a_bad_command_gets_one_line(trainer, flags, cause):
    result = start(trainer, *flags)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_fit_trains_and_evaluates_on_a_tiny_messy_folder(tmp_path):
    root = write_files(write_folders(tmp_path / "data"), {"train/cat/broken.jpg": b"?"})
    summary, result = train("fit", tmp_path, f"--data_dir={root}", "--train_steps=3", *TINY)
    assert (summary["steps"], summary["num_classes"], summary["skipped_images"]) == (3, 2, 1)
    # The two validation images are the same, in different classes.
    assert summary["top1"] == 0.5
    assert min(summary["loss"], summary["images_per_second"], summary["peak_memory_mb"]) > 0
    assert "broken.jpg" in result.stderr
    assert "images/s" in result.stdout


def test_the_fused_loop_matches_stock_fit(tmp_path):
    flags = (f"--data_dir={write_idx(tmp_path)}", "--train_steps=2", "--dtype=fp32", *TINY)
    fused, _ = train("ctl", tmp_path / "fused", *flags)
    stock, result = train(
        "fit", tmp_path / "stock", "--nofastnorm", *flags, python_flags=["-X", "importtime"]
    )
    assert fused["loss"] == pytest.approx(stock["loss"], rel=1e-3)
    assert fused["top1"] == stock["top1"]
    assert not [line for line in result.stderr.splitlines() if line.endswith(" keras_fastnorm")]


def test_one_eager_step_on_synthetic_data(tmp_path):
    summary, result = train("ctl", tmp_path, "--train_steps=1", "--run_eagerly", "--skip_eval")
    assert "synthetic" in result.stdout
    assert (summary["steps"], summary["warmup_steps"], summary["top1"]) == (1, 0, None)


def test_divergence_is_reported(tmp_path):
    flags = ("--dtype=fp32", "--loss_scale=3e38", "--train_steps=5", "--run_eagerly", *TINY)
    summary, result = train("fit", tmp_path, *flags, status=1)
    assert (summary["status"], summary["loss"], summary["top1"]) == ("non-finite loss", None, None)
    assert result.stderr.splitlines()[-1].startswith("error: the loss is")


@pytest.mark.slow
@both_trainers
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--dtype=fp16"], {"precision": "mixed_float16", "loss_scale": "dynamic"}),
        (["--dtype=fp16", "--loss_scale=128"], {"precision": "mixed_float16", "loss_scale": 128}),
        (["--dtype=bf16"], {"precision": "mixed_bfloat16", "loss_scale": None}),
        (["--enable_xla"], {"enable_xla": True}),
    ],
)
def test_other_modes_train_on_records(tmp_path, trainer, flags, expected):
    root = write_records(tmp_path / "data")
    summary, _ = train(trainer, tmp_path, f"--data_dir={root}", "--train_steps=2", *TINY, *flags)
    assert summary.items() >= {"status": "completed", "steps": 2, **expected}.items()


@pytest.mark.slow
@both_trainers
def test_the_default_run_learns_the_synthetic_data(tmp_path, trainer):
    summary, _ = train(trainer, tmp_path)
    assert summary["top1"] > 0.8
