"""Adds a step's sparse cross-entropy to the model's graph, so that its head can run in chunks.

In Keras' own steps only the loss and the metrics read a model's output. If those need no more than
each label's loss and the argmax, the model returns just that pair in place of the
logits. Weights, masks and reductions stay Keras' own code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api, loss_api, trainer_api
from keras_fastnorm.graph import guards, reading
from keras_fastnorm.graph.recorder import Lazy, Recorder
from keras_fastnorm.ops.base import Output
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.ops.tensors import is_dense, known
from keras_fastnorm.patching import undo_log

LEAST_CLASSES = 1024  # with fewer, the logits are no larger than any other layer's output
_local = threading.local()


class Loss:
    """Stands for a model's loss among the recorded calls, so that `report` finds how it ran."""


class _Step(NamedTuple):
    model: keras.Model
    data: Any
    cleanup: contextlib.ExitStack


def may_have_a_large_head(model: keras.Layer) -> bool:
    def classes(layer: keras.Layer) -> int:
        if isinstance(layer, layers.EinsumDense):
            return int(layer.partial_output_shape[-1] or 0)
        # An embedding may be tied to the head.
        size = "input_dim" if isinstance(layer, layers.Embedding) else "units"
        return (
            int(getattr(layer, size)) if isinstance(layer, layers.Dense | layers.Embedding) else 0
        )

    return any(classes(layer) >= LEAST_CLASSES for layer in keras_api.all_layers(model))


def loss_of(model: keras.Layer) -> Loss:
    found: Loss = undo_log.memory(model).setdefault("loss", Loss())
    return found


def step(model: keras.Model, name: str, *args: Any, **kwargs: Any) -> Any:
    """Runs Keras' `train_step` or `test_step`, and saves its batch for `ending_in_loss`."""
    stock = undo_log.stock(model, name)
    if BACKEND.reads_python() or kwargs or not keras_api.is_inherited(model, name):
        return stock(*args, **kwargs)
    with contextlib.ExitStack() as cleanup:
        _local.step = _Step(model, args[-1], cleanup)
        cleanup.callback(setattr, _local, "step", None)
        return stock(*args)


def ending_in_loss(owner: Any, recorder: Recorder, body: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `body` to record the loss too, if `owner` is the model of the running step."""
    found: _Step | None = getattr(_local, "step", None)
    if found is None or owner is not (graph_api.graph_of(found.model) or found.model):
        return body
    _local.step = None  # the model may call itself

    def with_loss(*args: Any) -> Any:
        y = body(*args)
        if owner is found.model and graph_api.graph_of(owner) is None:
            return _pairs_or_logits(found, recorder, y)
        return [_pairs_or_logits(found, recorder, y[0])] if graph_api.has_one_output(owner) else y

    return with_loss


def _pairs_or_logits(step: _Step, recorder: Recorder, y_pred: Any) -> Any:
    is_lazy = type(y_pred) is Lazy
    if not is_lazy and not ops.is_tensor(y_pred):
        return y_pred
    shape = known(y_pred.type[0]) if is_lazy else BACKEND.shape_of(y_pred)
    if not shape or len(shape) < 2 or (shape[-1] or 0) < LEAST_CLASSES:
        return y_pred
    y, sample_weight = (
        ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x
        for x in loss_api.targets(step.data)
    )
    found = _options(step.model, y, sample_weight, y_pred)
    if isinstance(found, str):
        undo_log.note_route(loss_of(step.model), Route("stock", found))
        return y_pred
    from_logits, ignored = found
    labels, mask = _labels(y, len(shape)), y_pred.mask
    counts = ops.cast(_counts(labels, ignored), "float32")
    factors = loss_api.weighted(counts, sample_weight, recorder.real(mask))
    factors = factors if tuple(factors.shape) == tuple(counts.shape) else counts
    operands = recorder.operands([y_pred, ops.where(counts > 0, labels, 0.0), factors], True)
    assert operands
    own = functools.partial(_pairs, from_logits, bool(loss_api.metrics(step.model)))
    call = Call(
        results=(Output((*y_pred.type[0][:-1], 2), "float32"),),
        function="CrossEntropy",
        options=(("from_logits", from_logits),),
    )
    undo_log.record_of(loss_of(step.model))
    pairs = recorder.record(
        loss_of(step.model), reading.of_call(call, own, tuple(x.type for x in operands)), operands
    )
    pairs.mask = mask
    step.cleanup.enter_context(
        loss_api.computing(step.model, functools.partial(_losses, ignored), _matches)
    )
    return pairs


def _options(model: keras.Model, y: Any, sample_weight: Any, y_pred: Any) -> tuple[bool, Any] | str:
    """The loss's `from_logits` and `ignore_class`, or why it can't be fused with the head."""
    context = BACKEND.context([None], True)
    for name in loss_api.READERS_OF_OUTPUTS:
        if not keras_api.is_inherited(model, name) or undo_log.is_foreign(model, name):
            return f"the model has its own `{name}`"
    if watched := guards.watcher(model) or guards.watcher_of_all():
        return f"the model {watched}"
    if not context.on_cpu or trainer_api.has_replicas(model):
        return "no kernel for a GPU or for several replicas"
    if type(y_pred) is not Lazy or y_pred.tensor is not None:
        return "the logits come from a call that could not be captured"
    (shape, dtype), given = y_pred.type, [x for x in (y, sample_weight) if x is not None]
    stand_in = BACKEND.stand_in(known(shape), dtype)
    is_plain = y is not None and all(ops.is_tensor(x) and is_dense(x) for x in given)
    if not is_plain or stand_in is None or dtype != "float32":
        return "the logits are not float32, or the labels are not one tensor"
    if not _fit(BACKEND.shape_of(y), known(shape)[:-1]):
        return "the labels are not one for each row of the logits"
    loss_api.build(model, y, stand_in)
    options = loss_api.sparse_options(model)
    if options is None:
        return "the loss is not a plain sparse cross-entropy"
    if other := next((x for x in loss_api.metrics(model) if not loss_api.is_accuracy(x)), None):
        return f"the metric {other.name} needs the logits"
    if loss_api.RECOVERS_LOGITS and not options[0] and options[1] is not None:
        return "with `ignore_class`, Keras takes this loss from the clipped probabilities"
    return options


def _fit(labels: Any, rows: tuple[int | None, ...]) -> bool:
    if labels is not None and len(labels) == len(rows) + 1 and labels[-1] == 1:
        labels = labels[:-1]
    pairs = zip(labels or (), rows, strict=False)
    return len(labels or ()) == len(rows) and all(n == m or None in (n, m) for n, m in pairs)


def _labels(y: Any, rank: int) -> Any:
    """The labels as float32, with one axis fewer than logits of this rank."""
    labels = ops.cast(y, "float32")
    return ops.squeeze(labels, -1) if len(labels.shape) == rank else labels


def _counts(labels: Any, ignored: Any) -> Any:
    """A mask of the labels that count toward the loss."""
    found = ops.ones_like(labels, "bool")
    for label in (ignored, loss_api.SKIPPED_LABEL):
        found = found if label is None else found & ops.not_equal(labels, label)
    return found


def _pairs(from_logits: bool, has_metrics: bool, y_pred: Any, labels: Any, _: Any) -> Any:
    """Each label's loss and argmax in Keras' own ops: the fallback when the head isn't fused."""
    losses = keras.losses.sparse_categorical_crossentropy(labels, y_pred, from_logits)
    likeliest = ops.argmax(y_pred, -1) if has_metrics else ops.zeros_like(labels)
    return ops.stack([losses, ops.cast(likeliest, "float32")], -1)


def _losses(ignored: Any, y: Any, pairs: Any) -> Any:
    labels = _labels(y, len(pairs.shape))
    losses = ops.where(_counts(labels, ignored), pairs[..., 0], 0.0)
    if ignored is not None:
        keras_api.set_mask(losses, ops.not_equal(labels, ignored))
    return losses


def _matches(y: Any, pairs: Any) -> Any:
    """Accuracy from the pairs. Keras' metric runs on two fake classes, to give its usual shape."""
    is_right = ops.cast(ops.equal(_labels(y, len(pairs.shape)), pairs[..., 1]), "float32")
    scores = ops.stack([is_right, 1 - is_right], -1)
    return keras.metrics.sparse_categorical_accuracy(ops.zeros_like(y, "float32"), scores)
