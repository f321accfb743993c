"""PyTorch's devices and their memory."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_fastnorm.backends.base import Devices


class TorchDevices(Devices):
    exhaustion = (MemoryError, torch.cuda.OutOfMemoryError)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [(card.name, (card.major, card.minor)) for card in cards]

    def uses_cpu_bfloat16(self) -> bool:
        return True

    def on_gpu(self, model: keras.Model) -> bool:
        return any(variable.value.is_cuda for variable in model.weights)

    def spans_processes(self, model: keras.Model) -> bool:
        return bool(torch.distributed.is_available() and torch.distributed.is_initialized())

    def peak_during(self, work: Callable[[], object]) -> float:
        torch.cuda.reset_peak_memory_stats()
        work()
        return float(torch.cuda.max_memory_allocated() / 2**20)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def same_random_state(self) -> Any:
        in_use = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return torch.random.fork_rng(devices=range(in_use))
