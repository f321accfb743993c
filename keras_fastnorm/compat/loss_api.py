"""How a compiled model holds its loss and its metrics, checked on 3.12 to 3.16."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.losses import loss as reductions
from keras.src.losses import losses
from keras.src.trainers.data_adapters import data_adapter_utils

_BACKEND = keras.backend.backend()
# Whether the loss of a softmax is taken from its logits. If not, the probabilities are clipped.
RECOVERS_LOGITS = _BACKEND == "tensorflow"
# On JAX any label out of range has no loss. On PyTorch only -100 has none.
SKIPS_OTHER_LABELS = _BACKEND == "jax"
SKIPPED_LABEL = -100 if _BACKEND == "torch" else None

STEPS = ("train_step", "test_step")
# The methods to which Keras' own steps pass a model's outputs.
READERS_OF_OUTPUTS = (
    *("compute_loss", "_compute_loss", "compute_metrics", "stateless_call"),
    *("stateless_compute_loss", "compute_loss_and_updates", "_update_metrics_variables"),
)
_USUAL_OPTIONS = {"axis": -1, "label_smoothing": 0.0}


def targets(data: Any) -> tuple[Any, Any]:
    """A batch's labels and sample weights."""
    _, y, sample_weight = data_adapter_utils.unpack_x_y_sample_weight(data)
    return y, sample_weight


def build(model: keras.Model, y: Any, y_pred: Any) -> None:
    """Builds the compiled loss and metrics. Only the shape of `y_pred` is read."""
    for compiled in (model._compile_loss, model._compile_metrics):
        if compiled is not None and not compiled.built:
            compiled.build(y, y_pred)


def sparse_options(model: keras.Model) -> tuple[bool, Any] | None:
    """`from_logits` and `ignore_class`, if the one loss is Keras' plain sparse cross-entropy."""
    entries = model._compile_loss._flat_losses if model._compile_loss else []
    loss = entries[0].loss if len(entries) == 1 else None
    kinds = keras.losses.SparseCategoricalCrossentropy, losses.LossFunctionWrapper
    if loss is None or type(loss) not in kinds or "call" in vars(loss) or loss.dtype != "float32":
        return None
    options = dict(loss._fn_kwargs)
    found = bool(options.pop("from_logits", False)), options.pop("ignore_class", None)
    is_plain = options.items() <= _USUAL_OPTIONS.items()
    return found if is_plain and loss.fn is keras.losses.sparse_categorical_crossentropy else None


def metrics(model: keras.Model) -> list[Any]:
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def is_accuracy(metric: Any) -> bool:
    kinds = keras.metrics.SparseCategoricalAccuracy, keras.metrics.MeanMetricWrapper
    is_plain = type(metric) in kinds and "update_state" not in vars(metric)
    return is_plain and metric._fn is keras.metrics.sparse_categorical_accuracy


def weighted(values: Any, sample_weight: Any, mask: Any) -> Any:
    """`values` with the sample weights and the mask applied, as a loss does before reducing."""
    return reductions.reduce_weighted_values(values, sample_weight, mask, "none", "float32")


@contextlib.contextmanager
def computing(
    model: keras.Model, loss: Callable[..., Any], accuracy: Callable[..., Any]
) -> Iterator[None]:
    """A context in which these functions compute the model's per-sample loss and accuracy."""
    entries, own = model._compile_loss._flat_losses, metrics(model)
    first = entries[0]
    # Other models may share the loss itself.
    twin = losses.LossFunctionWrapper(loss, first.loss.reduction, first.loss.name, "float32")
    entries[0] = first._replace(loss=twin)
    for metric in own:
        vars(metric)["_fn"] = accuracy
    try:
        yield
    finally:
        entries[0] = first
        for metric in own:
            vars(metric)["_fn"] = keras.metrics.sparse_categorical_accuracy
