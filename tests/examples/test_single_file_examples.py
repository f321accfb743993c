"""The examples of one script each."""

import re
import runpy
import subprocess
import sys

import keras
import pytest
from example_files import encode, write_files
from tiny_trainer import EXAMPLES


@pytest.fixture
def run_alone(tmp_path, monkeypatch, capsys):
    """Runs a script as a copy of it would run: with none of the other examples to import."""
    monkeypatch.chdir(tmp_path)
    for name in {"resnet50", *(name for name in sys.modules if name.startswith("resnet50"))}:
        monkeypatch.setitem(sys.modules, name, None)

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr()
        assert "Traceback" not in printed.err
        return printed.out

    return run


def finetune(folder, *flags, status=0):
    command = [sys.executable, EXAMPLES / "finetune.py", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def test_quick_fit_learns_and_saves(tmp_path, run_alone):
    printed = run_alone("quick_fit.py")
    assert float(re.search(r"Test accuracy: (\d\.\d+)", printed)[1]) > 0.5  # chance is 0.25
    assert "native" in printed
    assert (tmp_path / "resnet50.keras").exists()


def test_quick_loop_learns(run_alone):
    printed = run_alone("quick_loop.py")
    first, *_, last = map(float, re.findall(r"Epoch \d+: loss (\S+)", printed))
    assert last < first
    assert "native" in printed


def test_finetune_reads_a_messy_folder_and_ends_on_its_accuracy_and_its_file(tmp_path):
    files = {f"{split}/{name}/1.png": encode() for split in ("train", "val") for name in "ab"}
    files |= {"train/a/2.webp": encode("WEBP"), "train/b/empty.jpg": b"", "val/b/empty.jpg": b""}
    files |= dict.fromkeys(["train/a/._0.jpg", "__MACOSX/train/a/._1.png"], b"\0\5\26\7")
    write_files(tmp_path / "images", files)
    flags = ("--model=MobileNetV3Small", "--weights=none", "--image_size=32", "--epochs=1")
    result = finetune(tmp_path, "--data_dir=images", "--output=m.keras", *flags)

    assert "4 training images; 3 for validation, from images/val" in result.stdout
    assert "in order: ['a', 'b']" in result.stdout
    assert result.stderr.count("empty.jpg") == 2
    assert "norms 34 native" in result.stderr
    assert "Warning" not in result.stderr
    assert "hard_silu" in result.stdout
    # The two readable validation images are the same, in different classes.
    assert result.stdout.endswith("\nValidation accuracy: 0.500. Saved m.keras\n")
    assert keras.saving.load_model(tmp_path / "m.keras", compile=False).output_shape == (None, 2)


@pytest.mark.slow
def test_finetune_names_a_missing_folder(tmp_path):
    result = finetune(tmp_path, "--data_dir=nowhere", status=1)
    assert "nowhere" in result.stderr.splitlines()[-1]
