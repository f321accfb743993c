"""Runs a trainer on a network of one narrow block: python tiny_trainer.py fit|ctl [flags].

TINY_FAULT=<signal>:<place>:<n> makes the process signal itself on the nth time at a place:
`step` is the end of a loop, `save` the middle of a checkpoint and `export` that of model.keras.
TINY_CPUS splits the CPU into that many logical devices.
"""

import contextlib
import itertools
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def tiny():
    """One block, and a learning rate at which five steps move every weight."""
    with (
        mock.patch("resnet50.model._STAGES", [(4, 1, 2)]),
        mock.patch("resnet50.recipe._SGD_RATE", 8),
    ):
        yield


def plant_fault(name, place, count):
    import numpy as np
    from keras.src.saving import saving_lib
    from resnet50.progress import Progress

    owner, method = {
        "step": (Progress, "record"),
        "save": (np.lib.format, "write_array"),
        "export": (saving_lib.H5IOStore, "close"),
    }[place]
    original, calls = getattr(owner, method), itertools.count(1)

    def faulty(*args, **kwargs):
        if next(calls) == int(count):
            os.kill(os.getpid(), signal.Signals[name])
        return original(*args, **kwargs)

    setattr(owner, method, faulty)


if __name__ == "__main__":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.path.insert(0, str(EXAMPLES))
    import tensorflow as tf

    if cpus := os.environ.get("TINY_CPUS"):
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * int(cpus),
        )
    if fault := os.environ.get("TINY_FAULT"):
        plant_fault(*fault.split(":"))
    with tiny():
        runpy.run_path(str(EXAMPLES / f"resnet50_{sys.argv.pop(1)}.py"), run_name="__main__")
