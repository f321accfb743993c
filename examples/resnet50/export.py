"""model.keras, the trained network in stock layers."""

from pathlib import Path

import keras

from resnet50 import folder
from resnet50.messages import RunError

_NAME = "model.keras"


def check_absent(model_dir: Path) -> None:
    """Refuses to start a new run that would overwrite an earlier run's model."""
    if (model_dir / _NAME).exists():
        raise RunError(
            f"--model_dir {model_dir} holds the {_NAME} of another run and no checkpoint; "
            "choose another folder"
        )


def write(model_dir: Path, network: keras.Model, *, fastnorm: bool) -> Path:
    if fastnorm:
        from keras_fastnorm import to_stock

        network = to_stock(network)
    with folder.replacing(model_dir / _NAME) as draft:
        network.save(draft)
    return model_dir / _NAME
