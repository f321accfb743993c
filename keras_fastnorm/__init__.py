"""Fused norms, convolutions and optimizer steps for Keras 3: the same results, faster."""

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
