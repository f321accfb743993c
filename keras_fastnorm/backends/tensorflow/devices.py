"""TensorFlow's devices and their memory."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm.backends.base import Devices, Snapshots
from keras_fastnorm.backends.tensorflow import binding, compat
from keras_fastnorm.compat import trainer_api


class TensorFlowDevices(Devices):
    exhaustion = (MemoryError, tf.errors.ResourceExhaustedError)
    general_errors = (tf.errors.OpError,)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        # Neither call initializes the devices, so the user can still configure them.
        cards = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return [
            (d.get("device_name", "GPU"), tuple(d.get("compute_capability") or ())) for d in cards
        ]

    def uses_cpu_bfloat16(self) -> bool:
        # Only through oneDNN, which is on by default where those instructions are.
        return os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in ("0", "false")

    def onednn_is_on(self) -> bool:
        return compat.onednn_is_on()

    def on_gpu(self, model: keras.Model) -> bool:
        places = ["GPU:" in variable.value.device for variable in model.weights]
        return any(places) if places else bool(self.gpus())

    def spans_processes(self, model: keras.Model) -> bool:
        return trainer_api.spans_workers(model.distribute_strategy)

    def release(self) -> None:
        binding.release_memory()

    def peak_during(self, work: Callable[[], object]) -> float:
        names = [device.name for device in tf.config.list_logical_devices("GPU")]
        for name in names:
            tf.config.experimental.reset_memory_stats(name)
        work()
        return float(max(tf.config.experimental.get_memory_info(n)["peak"] for n in names) / 2**20)


class TensorFlowSnapshots(Snapshots):
    def traced(self, function: Callable[..., Any]) -> Any:
        return tf.function(function, autograph=False)

    def parts(self, variable: keras.Variable) -> Sequence[Any]:
        value = variable.value
        return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]
