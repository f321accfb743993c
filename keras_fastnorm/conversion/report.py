"""`report`: what runs fused, on which route, and why the rest doesn't."""

import collections
from typing import NamedTuple

import keras

from keras_fastnorm import model_optimizer, norm_call, optimizers, patches
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import convolutions, graphs, norms, pending
from keras_fastnorm.conversion.convert import check_model
from keras_fastnorm.conversion.pending import Outcome
from keras_fastnorm.layers import FusedBatchNormalization, given_residual
from keras_fastnorm.ops import activations
from keras_fastnorm.ops.routes import Route

_NO_GRAPH = "in a subclassed call, only add and activation layers merge, and only when traced"


class Row(NamedTuple):
    layer: str
    route: str
    fused_with: tuple[str, ...]
    reason: str


class Report(list[Row]):
    """A list of rows that prints as a table, with `notes` below it."""

    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        cells = [Row._fields]
        cells += [(r.layer, r.route, " + ".join(r.fused_with) or "-", r.reason) for r in self]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*(lines if self else ["No batch normalization."]), *self.notes])


def report(model: keras.Layer) -> Report:
    """Tells how each norm ran in its last call, or will run if it has not been called.

    Returns:
        Rows of `layer` (its name), `route` ("native", "framework", "portable", or "stock" for a
        norm that was left alone), `fused_with` (such as `("add", "relu")`) and `reason` (why it
        is not fused further, or not on the fastest route). Convolutions of small maps have
        rows too. Printed, it is a table, with other convolutions and the optimizer below it.

    Example:
        >>> print(report(convert(model)))
    """
    check_model(model)
    xla = keras_api.steps_are_compiled(model)
    layers = keras_api.all_layers(model)
    predicted: dict[keras.Layer, Outcome] = {}
    for graph in filter(None, map(graph_api.inner_graph, layers)):
        if patches.installed(graph, graph_api.RUN):
            predicted |= dict.fromkeys(graph.operations, Outcome()) | dict(graphs.predict(graph))
    rows = Report()
    for layer in keras_api.layers_in_order(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            rows.append(_norm_row(layer, predicted.get(layer), xla))
        elif not xla and (form := convolutions.small_map_form(layer)):
            rows.append(Row(layer.name, "portable", (), f"a map smaller than its kernel: {form}"))
    kinds = collections.Counter(filter(None, map(convolutions.describe, layers)))
    rows.notes = tuple(f"{count} {kind}" for kind, count in kinds.items())
    optimizer = model_optimizer.optimizer_of(model)
    if optimizer is not None:
        rows.notes += (f"optimizer: {describe_optimizer(optimizer, xla)}",)
    return rows


def describe_optimizer(optimizer: keras.Optimizer, xla: bool) -> str:
    if not optimizers.is_fused(getattr(optimizer, "inner_optimizer", optimizer)):
        return "stock"
    route = (
        Route("portable", f"compiled by {_compiler()}") if xla else optimizers.route_of(optimizer)
    )
    return str(route)


def _compiler() -> str:
    return "torch.compile" if keras.backend.backend() == "torch" else "XLA"


def _norm_row(layer: keras.Layer, predicted: Outcome | None, xla: bool) -> Row:
    if type(layer).call is FusedBatchNormalization.call:
        outcome = _built_in(layer)
    elif not norms.is_converted(layer):
        return Row(layer.name, "stock", (), norms.obstacle(layer) or "not converted")
    else:
        outcome = pending.outcomes.get(layer) or predicted or Outcome()
        if graph_api.is_observed(layer):
            outcome = outcome._replace(reason="it has a hook, an activity regularizer or remat")
        elif predicted is None and outcome == Outcome():
            outcome = Outcome(reason=_NO_GRAPH)
    route = norm_call.route_of(layer)
    if xla and keras.backend.backend() != "jax":
        route = Route("portable", f"compiled by {_compiler()}: the persistent mode has no effect")
    reason = "; ".join(filter(None, (route.reason, outcome.reason)))
    return Row(layer.name, route.name, outcome.fused_with, reason)


def _built_in(layer: FusedBatchNormalization) -> Outcome:
    parts = ("add",) * (layer in given_residual)
    kernel = activations.from_function(layer.activation)
    if kernel is None:
        return Outcome(parts, "its activation has no kernel, and runs after it")
    return Outcome(parts if kernel == activations.LINEAR else (*parts, str(kernel)))
