from pathlib import Path
from typing import NamedTuple

import pytest
from example_runs import noise_flags, train_here


class Reference(NamedTuple):
    flags: tuple[str, ...]
    model_dir: Path


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An uninterrupted run of stock `fit` on one device, which other runs must reproduce."""
    root = tmp_path_factory.mktemp("reference")
    flags = noise_flags(root / "data")
    train_here("fit", root / "run", *flags, "--nofastnorm")
    return Reference(flags, root / "run")
