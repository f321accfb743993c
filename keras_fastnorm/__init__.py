"""Fused kernels for Keras 3 models: the same results, faster."""

import importlib.metadata as _metadata

from keras_fastnorm.callbacks import FastNormCallback
from keras_fastnorm.graph.report import report
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.optimizers import FusedOptimizer
from keras_fastnorm.patching.convert import convert, revert
from keras_fastnorm.predictor import Predictor
from keras_fastnorm.runtime import setup
from keras_fastnorm.tools.batch_size.find import find_batch_size
from keras_fastnorm.tools.fold import fold
from keras_fastnorm.tools.recalibration import recalibrate
from keras_fastnorm.tools.timing.live import benchmark
from keras_fastnorm.tools.to_stock import to_stock

try:
    __version__ = _metadata.version("keras-fastnorm")
except _metadata.PackageNotFoundError:  # a checkout that has not been installed
    __version__ = "0+unknown"

__all__ = [
    "FastNormCallback",
    "FusedBatchNormalization",
    "FusedOptimizer",
    "Predictor",
    "benchmark",
    "convert",
    "find_batch_size",
    "fold",
    "recalibrate",
    "report",
    "revert",
    "setup",
    "to_stock",
]
