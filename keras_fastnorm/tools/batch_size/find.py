"""The largest batch that trains within memory."""

import contextlib
import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api, trainer_api
from keras_fastnorm.patching import undo_log
from keras_fastnorm.tools import trial
from keras_fastnorm.tools.batch_size import memory, size_search

# Two steps, since the second runs beside the memory that the first has kept, as later ones do.
_STEPS = 2
# The host holds a batch, its tensor, and the next ones that `fit` fetches ahead.
_HOST_COPIES = 4
# GPU kernels index with 32 bits, and TensorFlow's abort on overflow. The 0.89 leaves room for the
# search, which tries sizes up to a ninth above its cap.
_MOST_ELEMENTS = 0.89 * 2**31


def find_batch_size(
    model: keras.Model,
    x: Any,
    y: Any = None,
    memory_limit_mb: float | None = None,
    max_batch_size: int | None = None,
    *,
    sample_weight: Any = None,
) -> int:
    """Returns the largest batch size that trains within memory, less a margin.

    It takes real training steps and undoes them: weights, statistics, optimizer state, metrics
    and seeds are as before, also after an error. On a GPU it grows the batch until the memory is
    exhausted. On a CPU that would kill the process, so it measures each size and predicts the
    next. Convert the model and set its precision first, since both change what fits.

    Args:
        model: A compiled model. Under a `tf.distribute` strategy the answer is the global size.
        x: What `fit` takes: a few samples as arrays, or a data set, of which it reads the first
            batch. The samples are repeated to fill a batch.
        y: Their targets, if the model needs any.
        memory_limit_mb: The most MiB to use: the whole process's resident memory on a CPU, or
            each device's memory on a GPU. The free memory and the cgroup's limit always apply.
        max_batch_size: The largest answer wanted.
        sample_weight: The samples' weights, if you train with any.

    Raises:
        MemoryError: If one sample doesn't fit.

    Example:
        >>> batch_size = find_batch_size(model, images[:4], labels[:4], max_batch_size=1024)
    """
    _check_model(model)
    _check_positive("memory_limit_mb", memory_limit_mb, numbers.Real, "number")
    _check_positive("max_batch_size", max_batch_size, numbers.Integral, "integer")
    samples = trial.as_arrays(x, y, sample_weight)
    trial.check_targets(model, samples[1])
    replicas, unit = _replicas(model), _shards()

    if max_batch_size is not None and max_batch_size < unit:
        raise ValueError(
            f"Expected `max_batch_size` to give each of the distribution's {unit} shards a sample. "
            f"Received: max_batch_size={max_batch_size}"
        )

    sample_mb = sum(array[:1].nbytes for array in trial.leaves(samples)) / memory.MB
    cap = min(memory.available_mb() / max(_HOST_COPIES * sample_mb * unit, 1e-6), 2**30)
    cap = min(cap, (max_batch_size or math.inf) / (replicas * unit))

    def batch(size: int) -> Any:
        return _batch(samples, size * unit)

    try:
        with trial.undone(model, batch(1)) as restore:
            if BACKEND.devices.on_gpu(model):
                cap = min(cap, _MOST_ELEMENTS / _largest_tensor(model, _batch(samples, 1)))
            size = _search(model, batch, restore, memory_limit_mb or math.inf, max(1, int(cap)))
    finally:
        memory.release()
        BACKEND.devices.release()
    return int(min(size * replicas * unit, max_batch_size or math.inf))


def _search(
    model: keras.Model,
    make_batch: Callable[[int], Any],
    restore: Callable[[], None],
    limit: float,
    cap: int,
) -> int:
    """Finds the batch size for one replica, since `train_on_batch` gives each the whole batch."""
    on_gpu = BACKEND.devices.on_gpu(model)
    meter = BACKEND.devices.peak_during if on_gpu else memory.peak_during
    failure = ""

    def fits(size: int) -> bool:
        nonlocal failure
        try:
            batch = make_batch(size)
            for _ in range(_STEPS):
                model.train_on_batch(*batch)
            return True
        except Exception as error:
            if not BACKEND.devices.is_exhaustion(error):
                raise
            failure = type(error).__name__
        finally:
            # A second size would make TensorFlow trace for any size. That is not the graph that
            # `fit` runs, and it can take less memory.
            model.train_function = None
        # Only here has the traceback let go of the step's tensors.
        memory.release()
        BACKEND.devices.release()
        restore()
        return False

    def peak_at(size: int) -> float:
        memory.release()
        outcome: list[bool] = []
        peak = meter(lambda: outcome.append(fits(size)))
        return peak if outcome[0] else math.inf

    if on_gpu and math.isinf(limit):
        if not fits(1):
            raise _too_large(f"the GPU ran out of memory ({failure})")
        return size_search.by_failing(fits, cap)

    idle, fatal = 0.0, math.inf
    if not on_gpu:
        memory.release()
        idle = memory.resident_mb()
        fatal = idle + memory.available_mb()
        limit = min(limit, fatal)
        if (least := idle + _least_step_mb(model)) > limit:
            raise _too_large(f"a step needs at least {least:.0f} MiB, of {limit:.0f} MiB allowed")
    base = peak_at(1)
    if math.isinf(base):
        raise _too_large(f"memory ran out ({failure})")
    if base > limit:
        raise _too_large(f"a step took {base:.0f} MiB, of {limit:.0f} MiB allowed")
    return size_search.by_measuring(peak_at, cap, base=base, limit=limit, idle=idle, fatal=fatal)


def _too_large(cause: str) -> MemoryError:
    return MemoryError(
        f"Not even one sample fits: {cause}. Allow more memory, or use a smaller model, smaller "
        "inputs or mixed precision."
    )


def _least_step_mb(model: keras.Model) -> float:
    """A lower bound on one step's memory, known before a real step might kill the process."""
    gradients = sum(map(_size_mb, model.trainable_weights))
    return max(gradients, _kept_for_backward_mb(model))


def _kept_for_backward_mb(model: keras.Layer) -> float:
    graph = graph_api.graph_of(model)
    nested, kept = 0.0, {}
    for node in [] if graph is None else graph_api.nodes_of(graph):
        layer = node.operation
        if trainer_api.recomputes(layer) or not getattr(layer, "trainable_weights", None):
            continue
        if isinstance(layer, keras.Model):
            nested += _kept_for_backward_mb(layer)
        else:
            kept.update({id(tensor): _size_mb(tensor) for tensor in node.input_tensors})
    return nested + sum(kept.values())


def _largest_tensor(model: keras.Model, batch: Any) -> int:
    """The most elements that one sample puts into a layer's input or output, at any depth."""
    sizes = [array.size for array in trial.leaves(batch)]

    def measuring(call: Callable[..., Any]) -> Callable[..., Any]:
        def measure(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            shapes = (y.shape for y in keras.tree.flatten(outputs) if keras.ops.is_tensor(y))
            sizes.extend(math.prod(n or 1 for n in shape) for shape in shapes)
            return outputs

        return measure

    with contextlib.ExitStack() as stack:
        for layer in keras_api.all_layers(model)[1:]:
            stack.enter_context(undo_log.replaced(layer, "call", measuring(layer.call)))
        keras_api.trial_call(model, batch[0])
    return max(*sizes, 1)


def _size_mb(tensor: Any) -> float:
    """A tensor's MiB. An unknown size counts as 1, and a dtype with no width as one byte."""
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    width = next((bits // 8 for bits in (64, 32, 16) if dtype.endswith(str(bits))), 1)
    return float(math.prod(n or 1 for n in tensor.shape) * width / memory.MB)


def _batch(samples: Any, size: int) -> Any:
    return keras.tree.map_structure(
        lambda array: None if array is None else array[np.arange(size) % len(array)], samples
    )


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a `keras.Model`. Received: {type(model).__name__}")
    if not model.compiled:
        raise ValueError(
            "Expected a compiled model, since the optimizer and the loss take memory too. "
            f"Received: {model.name!r}, on which `compile` has not been called"
        )


def _check_positive(name: str, value: Any, kind: type, noun: str) -> None:
    message = f"Expected `{name}` to be a positive {noun} or None. Received: {name}={value!r}"
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(message)
    if not value > 0:  # type: ignore[operator]
        raise ValueError(message)


def _shards() -> int:
    """Into how many equal parts a `keras.distribution` cuts each batch."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    return int(dict(zip(mesh.axis_names, mesh.shape, strict=True))[distribution.batch_dim_name])


def _replicas(model: keras.Model) -> int:
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is None:
        return 1
    if trainer_api.spans_workers(strategy):
        raise ValueError(
            "Expected a model on one machine: workers that tried different sizes would wait for "
            "each other forever. Find the size with one worker's devices, and multiply it by the "
            f"number of workers. Received: a model under {type(strategy).__name__}"
        )
    return int(strategy.num_replicas_in_sync)
