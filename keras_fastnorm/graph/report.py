"""`report`: what runs fused, on which route, and why the rest doesn't."""

import linecache

import keras
from keras.layers import RNN, BatchNormalization, Bidirectional

from keras_fastnorm import optimizers
from keras_fastnorm.compat import graph_api, keras_api, recurrent_api
from keras_fastnorm.graph import choices, dry_run, guards, losses, reading, recurrent, subclassed
from keras_fastnorm.graph.choices import Choice
from keras_fastnorm.graph.recorder import NO_KERNELS
from keras_fastnorm.graph.summary import CAPTURED, Finding, Report
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.ops.windows import SMALL_MAP
from keras_fastnorm.patching import half_precision, held_optimizers, traces, undo_log
from keras_fastnorm.patching.convert import check_model, unseen_reason
from keras_fastnorm.predictor import Predictor

_MOST_LINES = 3  # at which a `call` is cut, in one note


def report(model: "keras.Layer | Predictor") -> Report:
    """Tells how each layer ran in its last call, or will train if it has not been called.

    It also takes a `Predictor`, and then describes its last call.

    Returns:
        A list with a row for each norm, and for each convolution of a small map. A row has `layer`
        (its name), `route` ("native", "triton", "framework", "portable", or "stock" where the
        layer is left alone), `fused_with` (such as `("add", "relu")`) and `reason` (why it is not
        fused further, or not on the fastest route). Its `layers` has such a row for every layer
        that computes, and its `programs` are the nodes that ran. Printed, it is a summary by
        type of layer.

    Example:
        >>> print(report(convert(model)))
    """
    notes = []
    if isinstance(model, Predictor):
        model, notes = model._model, [f"Predictor: {model._note()}"]
    check_model(model)
    findings = findings_of(model)
    notes += [*_capture_notes(model), *traces.notes(model), *_precision_notes(model, findings)]
    notes += _loss_notes(model)
    compiled = keras_api.steps_are_compiled(model)
    for name, optimizer in held_optimizers.by_name(model).items():
        notes.append(f"{name}: {optimizer_route(optimizer, compiled)}")
    return Report.of(findings, notes)


def findings_of(model: keras.Layer) -> list[Finding]:
    layers = keras_api.layers_in_order(model)
    # A recurrent layer's row also stands for its cell, and for the `Bidirectional` around it.
    cells = {id(x.cell) for x in layers if type(x) in recurrent_api.CELLS}
    layers = [x for x in layers if id(x) not in cells and type(x) is not Bidirectional]
    left = {id(x): why for x in layers if (why := _why_left_alone(x)) is not None}
    found = choices.last_of(layers)
    context = dry_run.training_context(keras_api.steps_are_compiled(model))
    for layer in layers:  # the outer ones come first, and reach those inside them
        inner = (
            x for x in keras_api.all_layers(layer) if reading.has_kernel(x) or isinstance(x, RNN)
        )
        if any(id(x) not in found and id(x) not in left for x in inner):
            found = dry_run.choices_under(layer, context) | found
    findings = []
    for layer in (x for x in layers if not isinstance(x, keras.Model | keras.layers.InputLayer)):
        if id(layer) in left:
            choice = Choice(Route("stock", left[id(layer)]))
        elif _only_holds_layers(layer) and id(layer) not in found:
            choice = Choice(Route("stock", CAPTURED))
        else:
            reason = "" if layer.built else "it has not been built"
            choice = found.get(id(layer), Choice(Route("stock", reason)))
        is_norm = isinstance(layer, BatchNormalization)
        if is_norm and "compiled by XLA" in choice.route.reason:
            choice = choice._replace(route=choice.route.noting("the persistent mode has no effect"))
        findings.append(Finding(layer, choice, is_norm or SMALL_MAP in choice.route.reason))
    return findings


def _only_holds_layers(layer: keras.Layer) -> bool:
    is_captured = undo_log.is_changed(layer, "call") and not reading.has_kernel(layer)
    return is_captured and not keras_api.has_weights(layer)


def optimizer_route(optimizer: keras.Optimizer, compiled: bool) -> Route:
    if not optimizers.is_fused(inner := getattr(optimizer, "inner_optimizer", optimizer)):
        last = undo_log.last(inner)
        return last if isinstance(last, Route) else Route("stock")
    return optimizers.route_of(optimizer, dry_run.training_context(True) if compiled else None)


def _why_left_alone(layer: keras.Layer) -> str | None:
    """For a layer of a kind that we have kernels for."""
    if isinstance(layer, RNN):
        is_converted = undo_log.is_changed(layer, recurrent_api.LOOP)
        if why := recurrent.why_stock(layer):
            return why
        return None if is_converted else unseen_reason(layer, type(layer)) or "not converted"
    if not isinstance(layer, tuple(reading.WITH_KERNELS)):
        return None
    if not reading.has_kernel(layer):
        return f"a subclass ({type(layer).__name__})"
    if undo_log.is_changed(layer, NO_KERNELS) and undo_log.last(layer) is None:
        return "not converted"
    if alteration := guards.alteration(layer):
        return f"it {alteration}"
    if undo_log.is_foreign(layer, "call") and undo_log.last(layer) is None:
        return f"it {guards.watcher(layer)}"
    if type(layer) in reading.WITH_KERNELS and not undo_log.is_changed(layer, "call"):
        return unseen_reason(layer, type(layer)) or "not converted"
    return getattr(layer, "_unseen_reason", "") or None


def _capture_notes(model: keras.Layer) -> list[str]:
    """For each class of a user's whose `call` is not one graph."""
    notes = {}
    for layer in keras_api.layers_in_order(model):
        name, inner = type(layer).__name__, keras_api.all_layers(layer)[1:]
        is_users = not keras_api.is_stock(type(layer).call) and graph_api.graph_of(layer) is None
        if not is_users or not any(undo_log.is_changed(x, "call") for x in inner):
            continue
        if why := subclassed.why_not_captured(layer):
            notes[name] = f"{name}.call {why}, so its layers run one by one."
        elif cuts := sorted(undo_log.memory(layer).get("cuts", ()))[:_MOST_LINES]:
            lines = ", ".join(f"{n} (`{linecache.getline(path, n).strip()}`)" for path, n in cuts)
            notes[name] = f"{name}.call needs real tensors, so nothing fuses across line {lines}."
    return list(notes.values())


def _loss_notes(model: keras.Layer) -> list[str]:
    """For a model with a large head that has taken a step."""
    if not undo_log.is_changed(model, "train_step") or not (
        ran := choices.last(losses.loss_of(model))
    ):
        return []
    if ran.route.name == "stock":
        return [f"loss: from the whole logits, since {ran.route.reason}"]
    return [f"loss: {ran.route.name}, in chunks with the model's head"]


def _precision_notes(model: keras.Layer, findings: list[Finding]) -> list[str]:
    if (state := half_precision.state_of(model)) is None:
        return []
    if state.given_up:
        return [f"precision: the model's own, since {state.given_up}"]
    count = sum(finding.choice.dtype == state.dtype for finding in findings)
    scale = f", with a loss scale of {state.scale:g}" * (state.dtype == "float16")
    return [f"precision: {state.policy} in Keras' steps{scale}; {count} layers last ran in it"]
