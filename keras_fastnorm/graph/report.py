"""`report`: how much of a step our kernels run, and why they don't run the rest."""

import linecache

import keras
from keras.layers import RNN, BatchNormalization, Bidirectional

from keras_fastnorm import optimizers
from keras_fastnorm.compat import graph_api, keras_api, recurrent_api
from keras_fastnorm.graph import causes, choices, dry_run, losses, parts, reading, subclassed
from keras_fastnorm.graph.choices import Choice, Finding
from keras_fastnorm.graph.parts import Estimate
from keras_fastnorm.graph.summary import Report
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.patching import half_precision, held_optimizers, traces, undo_log
from keras_fastnorm.patching.convert import check_model, owners_in
from keras_fastnorm.predictor import Predictor

_CAPTURED = "its `call` is captured, and the layers in it have their own rows"
_MOST_LINES = 3  # at which a `call` is cut, in one note


def report(model: "keras.Layer | Predictor") -> Report:
    """Tells how a model ran in its last call, or how it will train if it has not been called.

    It also takes a `Predictor`, and then describes its last call.

    Returns:
        A list with a row for each layer. A row has `layer` (its name), `route` ("native",
        "triton", "framework", "portable", or "stock" where the layer is left to Keras),
        `fused_with` (such as `("add", "relu")`) and `reason` (why it is not fused further, or not
        on the fastest route). Its `share` is the estimated share of the step's work that our
        kernels run, its `layers` are the same rows, and its `programs` are the nodes that ran.
        Printed, it gives that share, and the largest parts of the step.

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
    estimate = estimate_of(model, findings)
    return Report(findings, estimate, _basis(model, estimate), notes)


def findings_of(model: keras.Layer, for_training: bool = False) -> list[Finding]:
    """With `for_training`, it passes over calls that were made for inference."""
    layers = keras_api.layers_in_order(model)
    # A recurrent layer's row also stands for its cell, and for the `Bidirectional` around it.
    cells = {id(x.cell) for x in layers if type(x) in recurrent_api.CELLS}
    layers = [x for x in layers if id(x) not in cells and type(x) is not Bidirectional]
    left = {id(x): why for x in layers if (why := causes.by_settings(x)) is not None}
    found = choices.last_of(layers)
    if for_training:
        found = {key: x for key, x in found.items() if x.run is None or x.run.is_training}
    context = dry_run.training_context(keras_api.steps_are_compiled(model))
    for layer in layers:  # the outer ones come first, and reach those inside them
        inner = (
            x for x in keras_api.all_layers(layer) if reading.has_kernel(x) or isinstance(x, RNN)
        )
        if any(id(x) not in found and id(x) not in left for x in inner):
            found = dry_run.choices_under(layer, context) | found
    methods = ("call", graph_api.RUN)
    is_converted = any(undo_log.is_changed(x, name) for x in owners_in(model) for name in methods)
    findings = []
    for layer in (x for x in layers if not isinstance(x, keras.Model | keras.layers.InputLayer)):
        choice = found.get(id(layer), Choice(Route("stock")))
        if id(layer) in left:
            choice = Choice(Route("stock", left[id(layer)]))
        elif _only_holds_layers(layer) and id(layer) not in found:
            choice = Choice(Route("stock", _CAPTURED))
        elif choice.route == Route("stock"):
            cause = causes.by_kind(layer, id(layer) in found, is_converted)
            choice = choice._replace(route=Route("stock", cause))
        if isinstance(layer, BatchNormalization) and "compiled by XLA" in choice.route.reason:
            choice = choice._replace(route=choice.route.noting("the persistent mode has no effect"))
        findings.append(Finding(layer, choice))
    return findings


def estimate_of(model: keras.Layer, findings: list[Finding]) -> Estimate:
    compiled = keras_api.steps_are_compiled(model)
    held = [(x, optimizer_route(x, compiled)) for x in held_optimizers.by_name(model).values()]
    return parts.estimate(findings, held, model.trainable_weights)


def _basis(model: keras.Layer, estimate: Estimate) -> str:
    if not estimate.parts:
        return ""
    has_run = any(undo_log.last(x) is not None for x in keras_api.all_layers(model))
    which = "the last call" if has_run else "the next step"
    if not estimate.is_training:
        which += ", which was for inference, as in validation"
    text = f"This describes {which}. It is estimated from shapes, at batch {estimate.batch_size}"
    text += "; `benchmark` measures the gain."
    if estimate.is_training or not held_optimizers.by_name(model):
        return text
    in_training = estimate_of(model, findings_of(model, for_training=True))
    return f"{text} In a training step the share is about {in_training.share:.0%}."


def _only_holds_layers(layer: keras.Layer) -> bool:
    is_captured = undo_log.is_changed(layer, "call") and not reading.has_kernel(layer)
    return is_captured and not keras_api.has_weights(layer)


def optimizer_route(optimizer: keras.Optimizer, compiled: bool) -> Route:
    if not optimizers.is_fused(inner := getattr(optimizer, "inner_optimizer", optimizer)):
        last = undo_log.last(inner)
        return last if isinstance(last, Route) else Route("stock")
    return optimizers.route_of(optimizer, dry_run.training_context(True) if compiled else None)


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
