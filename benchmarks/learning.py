"""Both trainers on Fashion-MNIST, with and without the package."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import page

_EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
# Where Debian's dataset-fashion-mnist puts it.
_DATA = os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist")
_FLAGS = (f"--data_dir={_DATA}", "--image_size=32", "--batch_size=64", "--train_steps=300")


def _top1(trainer: str, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(_EXAMPLES / trainer), *_FLAGS, f"--model_dir={folder}", flag]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return f"{json.loads(Path(folder, 'summary.json').read_text())['top1']:.3f}"


def table() -> str:
    if not Path(_DATA).is_dir():
        sys.exit(f"{_DATA} is missing. Install dataset-fashion-mnist, or set FASHION_MNIST_DIR.")
    runs = [("resnet50_fit.py", "--nofastnorm")]
    runs += [(trainer, "--fastnorm") for trainer in ("resnet50_fit.py", "resnet50_ctl.py")]
    return page.table(["command", "top-1"], [[f"`{' '.join(run)}`", _top1(*run)] for run in runs])
