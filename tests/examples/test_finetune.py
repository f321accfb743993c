"""The fine-tuning example, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from PIL import Image

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune.py"


def run(*flags):
    return subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)


def test_it_trains_reports_and_saves(tmp_path):
    for index in range(10):
        folder = tmp_path / "images" / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((40, 40, 3), 20 * index, "uint8")).save(folder / f"{index}.png")
    result = run(
        *(f"--data_dir={tmp_path / 'images'}", f"--output={tmp_path / 'm.keras'}", "--epochs=1"),
        *("--model=MobileNetV3Small", "--weights=none", "--image_size=32"),
    )
    assert result.returncode == 0, result.stderr
    assert "norms 34 native" in result.stderr
    assert "hard_silu" in result.stdout
    assert keras.saving.load_model(tmp_path / "m.keras", compile=False).output_shape == (None, 2)


def test_a_missing_folder(tmp_path):
    result = run(f"--data_dir={tmp_path / 'nowhere'}")
    assert result.returncode == 1
    assert "nowhere" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
