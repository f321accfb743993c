"""Functions from graph to graph. Each asks whether a kernel supports a node before it makes it."""

from keras_fastnorm.graph.types import Graph
from keras_fastnorm.passes import (
    accumulate,
    concatenate,
    copies,
    fold,
    fuse,
    recompute,
    statistics,
)
from keras_fastnorm.passes.editor import Target

_PASSES = (
    statistics.merge_updates,
    fuse.padding,
    fuse.epilogues,
    fuse.adds_before_norms,
    fold.frozen_norms,
    concatenate.into_convolutions,
    statistics.from_convolutions,
    statistics.cancel_biases,
    copies.around_saved_tensors,
    recompute.inputs,
    accumulate.gradients,
)


def optimize(graph: Graph, target: Target) -> Graph:
    for each in _PASSES:
        graph = each(graph, target)
    return graph
