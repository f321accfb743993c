"""Runs the trainers: in this process, which is quick, or as commands."""

import copy
import csv
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from example_files import idx_bytes, write_files
from resnet50 import data, flag_table, folder, options, outcome
from resnet50.distribution import Cluster
from resnet50.run import Run
from resnet50.tf_config import Task
from tiny_trainer import EXAMPLES, tiny

both_trainers = pytest.mark.parametrize("trainer", ["fit", "ctl"])


def noise_flags(root, validation=9):
    """Writes noise in eight classes, and returns the flags of five steps on it."""
    random, files = np.random.default_rng(0), {}
    for name, count in (("train", 20), ("t10k", validation)):
        files[f"{name}-images-idx3-ubyte"] = idx_bytes(random.integers(0, 256, (count, 16, 16, 3)))
        files[f"{name}-labels-idx1-ubyte"] = idx_bytes(np.arange(count) % 8)
    write_files(root, files)
    return (
        f"--data_dir={root}",
        "--image_size=16",
        "--batch_size=8",
        "--train_steps=5",
        "--dtype=fp32",
    )


def parse(*arguments):
    given = flags.FlagValues()
    for flag in flags.FLAGS.get_flags_for_module(flag_table):
        given[flag.name] = copy.deepcopy(flag)
    given(["trainer", *arguments])
    return options.from_flags(given)


def load(*arguments):
    """The data set, as the trainers read it with these flags."""
    chosen = parse(*arguments)
    return data.load(chosen.data_dir, chosen.data_choices, with_validation=not chosen.skip_eval)


def prepare(model_dir, *arguments, strategy=None):
    """A run on the tiny network, not yet started."""
    chosen, source = parse(*arguments), load(*arguments)
    cluster = Cluster(strategy or tf.distribute.get_strategy(), Task())
    with tiny():
        return Run(chosen, source, cluster, model_dir)


def train_here(trainer, model_dir, *arguments, strategy=None):
    """Trains the tiny network, and returns the summary."""
    with folder.claimed(model_dir):
        run = prepare(model_dir, *arguments, strategy=strategy)
        outcome.execute(run, importlib.import_module(f"resnet50_{trainer}").train)
    return summary_of(model_dir)


def command(trainer, *arguments, on_tiny=False, python_flags=()):
    tiny_trainer = Path(__file__).with_name("tiny_trainer.py")
    script = [tiny_trainer, trainer] if on_tiny else [EXAMPLES / f"resnet50_{trainer}.py"]
    return [sys.executable, *python_flags, *map(str, script), *arguments]


def start(trainer, *arguments, env=None, **kind):
    return subprocess.run(
        command(trainer, *arguments, **kind),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=1200,
    )


def summary_of(model_dir):
    return json.loads((model_dir / "summary.json").read_text())


def history_of(model_dir):
    """Each column's values by step, without its empty cells."""
    with (model_dir / "history.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: {int(r["step"]): float(r[name]) for r in rows if r[name]} for name in rows[0]}


def weights_of(model_dir):
    saved = keras.saving.load_model(model_dir / "model.keras")
    return {weight.path: weight.numpy() for weight in saved.weights}


def assert_same_run(found_dir, expected_dir):
    """The saved weights, moving statistics and reported figures agree to rounding."""
    found, expected = weights_of(found_dir), weights_of(expected_dir)
    assert found.keys() == expected.keys()
    for path, values in expected.items():
        np.testing.assert_allclose(found[path], values, rtol=1e-4, atol=1e-6, err_msg=path)
    found, expected = summary_of(found_dir), summary_of(expected_dir)
    assert found["status"] == expected["status"]
    for name in ("steps", "loss", "cross_entropy", "validation_cross_entropy", "top1", "top5"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5), name
