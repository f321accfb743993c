"""The examples of one file each, copied out of the repository and run as a user would."""

import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image
from tiny_trainer import EXAMPLES


def run(name, folder, *flags, status=0):
    command = [sys.executable, shutil.copy(EXAMPLES / name, folder), *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def test_quick_fit_learns_and_saves(tmp_path):
    printed = run("quick_fit.py", tmp_path).stdout
    assert float(re.search(r"Test accuracy: (\d\.\d+)", printed)[1]) > 0.5  # chance is 0.25
    assert "native" in printed
    assert (tmp_path / "resnet50.keras").exists()


def test_quick_loop_learns(tmp_path):
    printed = run("quick_loop.py", tmp_path).stdout
    first, *_, last = map(float, re.findall(r"Epoch \d+: loss (\S+)", printed))
    assert last < first
    assert "native" in printed


def test_finetune_ends_on_its_accuracy_and_its_file_with_no_warning(tmp_path):
    for index in range(10):
        folder = tmp_path / "images" / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((40, 40, 3), 20 * index, "uint8")).save(folder / f"{index}.png")
    flags = ("--model=MobileNetV3Small", "--weights=none", "--image_size=32", "--epochs=1")
    result = run("finetune.py", tmp_path, "--data_dir=images", "--output=m.keras", *flags)
    assert "norms 34 native" in result.stderr
    assert "Warning" not in result.stderr
    assert "hard_silu" in result.stdout
    assert re.search(r"\nValidation accuracy: \d\.\d+\. Saved m\.keras\n$", result.stdout)
    assert keras.saving.load_model(tmp_path / "m.keras", compile=False).output_shape == (None, 2)


@pytest.mark.slow
def test_finetune_names_a_missing_folder(tmp_path):
    result = run("finetune.py", tmp_path, "--data_dir=nowhere", status=1)
    assert "nowhere" in result.stderr.splitlines()[-1]
