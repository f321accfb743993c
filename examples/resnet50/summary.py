"""summary.json, the record that a run leaves in its model folder."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from resnet50 import folder


def write(model_dir: Path, fields: Mapping[str, object]) -> Path:
    """Replaces summary.json in one step. JSON has no NaN or infinity: they become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
    path = model_dir / "summary.json"
    with folder.replacing(path) as draft:
        draft.write_text(json.dumps(strict, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return path
