"""The example that fine-tunes a pretrained text classifier. It downloads DistilBERT."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import BACKEND

pytestmark = [pytest.mark.slow, pytest.mark.skipif(BACKEND != "tensorflow", reason="one is enough")]
SCRIPT = Path(__file__).parents[2] / "examples" / "classify_text.py"
WORDS = {
    "good": ["great", "superb", "lovely", "a delight", "wonderful", "excellent"],
    "bad": ["awful", "dull", "terrible", "a mess", "dreadful", "boring"],
}


def classify(folder, status):
    flags = ["--data_dir=.", "--tokens=16", "--epochs=3", "--batch_size=8"]
    result = subprocess.run(
        [sys.executable, SCRIPT, *flags], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr[-3000:]
    return result


def test_it_learns_and_names_a_file_that_it_cannot_read(tmp_path):
    for name, words in WORDS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "._0.txt").write_bytes(b"\0\5\26\7\xff")
        for thing, word in itertools.product(["film", "café", "book", "plot", "meal"], words):
            text = f"The {thing} was {word}.\r\n"
            (tmp_path / name / f"{thing} {word}.txt").write_text(text, "utf-8-sig")
    printed = classify(tmp_path, 0).stdout
    assert float(re.search(r"Validation accuracy: (\d\.\d+)", printed)[1]) > 0.9
    assert re.search(r"\d\d +(Einsum)?Dense +native", printed)
    assert (tmp_path / "classifier.keras").exists()

    (tmp_path / "good" / "wide.txt").write_text("Fine.", "utf-16")
    assert "wide.txt with --encoding" in classify(tmp_path, 1).stderr
