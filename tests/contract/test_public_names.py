"""What a release promises to keep."""

import importlib.metadata
import inspect

import pytest

import keras_fastnorm

SIGNATURES = {
    "FastNormCallback": "precision persistent conv_workspace_mb * convert fuse_optimizer",
    "FusedBatchNormalization": "args * activation fused kwargs",
    "FusedOptimizer": "optimizer",
    "Predictor": "model",
    "benchmark": "model x y * sample_weight batch_size work rounds",
    "convert": "model",
    "find_batch_size": "model x y memory_limit_mb max_batch_size * sample_weight",
    "fold": "model",
    "recalibrate": "model x * batch_size steps",
    "report": "model",
    "revert": "model",
    "setup": "precision persistent conv_workspace_mb",
    "to_stock": "model",
}


def test_only_these_are_exported():
    assert sorted(keras_fastnorm.__all__) == sorted(SIGNATURES)


def test_the_version_is_the_installed_one():
    assert keras_fastnorm.__version__ == importlib.metadata.version("keras-fastnorm")


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    public = getattr(keras_fastnorm, name)
    function = public.__init__ if inspect.isclass(public) else public
    words = []
    for parameter in inspect.signature(function).parameters.values():
        words += ["*"] * (parameter.kind == parameter.KEYWORD_ONLY and "*" not in words)
        words += [parameter.name] * (parameter.name != "self")
    assert " ".join(words) == SIGNATURES[name]
