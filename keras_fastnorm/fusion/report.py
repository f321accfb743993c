"""`report`: what runs fused, on which route, and why the rest doesn't."""

import collections

import keras
from keras.layers import BatchNormalization

from keras_fastnorm import optimizers
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.fusion import patterns, plan, producers, roles, specs
from keras_fastnorm.fusion.patterns import Block, Call, Stop
from keras_fastnorm.fusion.roles import Kind
from keras_fastnorm.fusion.summary import Finding, Report
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.ops.conv import SMALL_MAP
from keras_fastnorm.ops.epilogue import Epilogue
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.patching import loss_scaling, precision, traces, undo_log
from keras_fastnorm.patching.convert import Depth, check_model, trusted_depth, unseen_obstacle
from keras_fastnorm.patching.undo_log import Choice

_NO_GRAPH = "in a subclassed call, only add and activation layers merge, and only when traced"


def report(model: keras.Layer) -> Report:
    """Tells how each layer ran in its last call, or will train if it has not been called.

    Returns:
        A list with a row for each norm, and for each convolution of a small map. A row has `layer`
        (its name), `route` ("native", "triton", "framework", "portable", or "stock" where the
        layer is left alone), `fused_with` (such as `("add", "relu")`) and `reason` (why it is not
        fused further, or not on the fastest route). Its `layers` has such a row for every layer
        that computes. Printed, it is a summary by type of layer.

    Example:
        >>> print(report(convert(model)))
    """
    check_model(model)
    notes = traces.notes(model) + precision.notes(model)
    compiled = keras_api.steps_are_compiled(model)
    for name, optimizer in loss_scaling.all_optimizers(model).items():
        notes.append(f"{name}: {optimizer_route(optimizer, compiled)}")
    return Report.of(findings_of(model), notes)


def findings_of(model: keras.Layer) -> list[Finding]:
    layers = keras_api.layers_in_order(model)
    compiled = keras_api.steps_are_compiled(model)
    planned = _planned_blocks(layers)
    choices = {layer: _choice(layer, planned.get(layer, []), compiled) for layer in layers}
    hosts = {id(x): layer for layer, choice in choices.items() for x in choice.merged}
    for layer, blocks in planned.items():  # a shared norm's choice tells only of its last call
        if isinstance(layer, BatchNormalization) and choices[layer].merged:
            hosts |= {id(call.operation): layer for block in blocks for call in block.followers}

    findings = []
    for layer, choice in choices.items():
        if (host := hosts.get(id(layer))) is not None:
            findings.append(Finding(layer, Choice(Route(choices[host].route.name)), host))
        elif not isinstance(layer, keras.Model | keras.layers.InputLayer):
            listed = isinstance(layer, BatchNormalization) or SMALL_MAP in choice.route.reason
            findings.append(Finding(layer, choice, None, listed))
    return findings


def optimizer_route(optimizer: keras.Optimizer, compiled: bool) -> Route:
    if not optimizers.is_fused(inner := getattr(optimizer, "inner_optimizer", optimizer)):
        return (undo_log.last_choice(inner) or Choice(Route("stock"))).route
    return optimizers.route_of(optimizer, _training_context(True) if compiled else None)


def _training_context(compiled: bool, remark: str = "") -> Context:
    here = BACKEND.context([None], True)
    compiler = f"compiled by {BACKEND.compiler}{remark}" if compiled else here.compiled
    return here._replace(compiled=compiler, differentiated=True)


def _planned_blocks(layers: list[keras.Layer]) -> dict[keras.Layer, list[Block]]:
    """For each norm and producer that a converted graph calls, the blocks that it runs in."""
    found = collections.defaultdict(list)
    graphs = filter(None, map(graph_api.inner_graph, layers))
    for graph in (graph for graph in graphs if undo_log.is_changed(graph, graph_api.RUN)):
        for step in plan.plan_of(graph):
            alone = None if step.calls[0].role.kind is Kind.GATE else patterns.begin(step.calls[0])
            if block := step.block or alone:
                for call in filter(None, (block.producer, block.norm)):
                    found[call.operation].append(block)
    return {layer: found[layer] for layer in layers if layer in found}


def _choice(layer: keras.Layer, blocks: list[Block], compiled: bool) -> Choice:
    is_gate = type(layer) is keras.layers.Multiply and blocks
    if not is_gate and (reason := _why_left_alone(layer)) is not None:
        return Choice(Route("stock", reason))
    choice = undo_log.last_choice(layer)
    if choice is None and (undo_log.is_foreign(layer, "call") or roles.alteration(layer)):
        return Choice(Route("stock", f"it {roles.watcher(layer)}"))
    if choice is None or compiled:
        predicted = _predict(layer, blocks, compiled)
        choice = (choice or predicted)._replace(route=predicted.route)
    if isinstance(layer, BatchNormalization) and not choice.stop and not roles.alteration(layer):
        return choice._replace(stop=_norm_stop(layer, choice, blocks))
    return choice


def _why_left_alone(layer: keras.Layer) -> str | None:
    """None for a layer that we run. Empty for a type that we have nothing for."""
    kind, ours = type(layer), (BatchNormalization, *roles.PRODUCERS)
    if kind.call is FusedBatchNormalization.call:
        return unseen_obstacle(layer, BatchNormalization, trusted_depth()) or None
    if kind in ours and roles.is_converted(layer):
        return None
    if not isinstance(layer, ours):
        return ""
    if kind not in ours:
        return f"a subclass ({kind.__name__})"
    if kind in roles.PRODUCERS and not BACKEND.producers:
        return f"our kernels for it don't run on the {keras.backend.backend()} backend"
    if "call" in vars(layer):
        return "its `call` has been replaced"
    return unseen_obstacle(layer, kind, trusted_depth()) or "not converted"


def _norm_stop(layer: keras.Layer, choice: Choice, blocks: list[Block]) -> Stop | None:
    call = blocks[-1].norm if blocks else None
    if obstacle := call.obstacle if call else roles.role_of(layer).obstacle:
        return Stop(layer, obstacle)
    if blocks and blocks[-1].followers and not choice.merged:
        return Stop(layer, "last ran by itself, as it does where a tensor has a mask")
    told = blocks or choice.fused_with or isinstance(layer, FusedBatchNormalization)
    unseen = trusted_depth() is Depth.LAYERS
    return None if told else Stop(None, "this Keras runs its own graphs" if unseen else _NO_GRAPH)


def _predict(layer: keras.Layer, blocks: list[Block], compiled: bool) -> Choice:
    """Asks the tables about a training step, on a stand-in for the input."""
    node, is_norm = graph_api.last_node(layer), isinstance(layer, BatchNormalization)
    read = roles.READERS.get(type(layer), roles.READERS[FusedBatchNormalization])
    alone = Call(layer, read(layer), graph_api.operands(node) if node else [])
    block = blocks[-1] if blocks else patterns.begin(alone)
    assert block is not None
    operands = (block.norm if is_norm and block.norm else block.calls[0]).operands
    shape = operands[0].shape if operands else keras_api.built_shape(layer)
    if not is_norm and not (shape and layer.built):
        return Choice(Route("stock", "it has not been built"))
    sizes = [size or (64 if axis else 2) for axis, size in enumerate(shape or (None, None))]
    x = keras.KerasTensor(sizes, layer.compute_dtype)
    if is_norm:
        context = _training_context(compiled, ": the persistent mode has no effect")
        norm = specs.norm_of(layer, x, True, None, Epilogue())
        return block.norm_choice(specs.choose_norm(norm, context)[1])
    kernel, _, route = producers.choose(block, x, _training_context(compiled))
    return block.producer_choice(route, kernel is not None)
