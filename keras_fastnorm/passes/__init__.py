"""Functions from graph to graph. Each asks whether a kernel supports a node before it makes it."""

from collections.abc import Callable
from functools import partial

from keras_fastnorm.graph.types import Graph
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.dropout import Dropout
from keras_fastnorm.passes import (
    accumulate,
    attention,
    concatenate,
    copies,
    dropout,
    fold,
    fuse,
    head,
    projections,
    recompute,
    statistics,
    written_out,
)
from keras_fastnorm.passes.editor import Target

_PASSES: tuple[Callable[[Graph, Target], Graph], ...] = (
    statistics.merge_updates,
    head.with_loss,
    dropout.draws,
    attention.attention,
    projections.as_one_product,
    written_out.rms_norms,
    written_out.gated_units,
    fuse.padding,
    fuse.epilogues,
    partial(fuse.adds_after, Dropout),
    fuse.adds_before_norms,
    fold.frozen_norms,
    partial(fuse.adds_after, Conv),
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
