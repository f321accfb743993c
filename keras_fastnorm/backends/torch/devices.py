"""PyTorch's devices and their memory."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_fastnorm.backends.base import Devices, Snapshots
from keras_fastnorm.backends.torch import compat
from keras_fastnorm.compat import keras_api


class TorchDevices(Devices):
    exhaustion = (MemoryError, torch.cuda.OutOfMemoryError)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        # A card is counted even where CUDA can't use it, as under an old driver.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cards = map(torch.cuda.get_device_properties, range(count))
        return [(card.name, (card.major, card.minor)) for card in cards]

    def uses_cpu_bfloat16(self) -> bool:
        return True

    def on_gpu(self, model: keras.Model) -> bool:
        places = [variable.value.is_cuda for variable in model.weights]
        return any(places) if places else "cuda" in str(keras_api.default_device())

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


class TorchSnapshots(Snapshots):
    @torch.no_grad()
    def copy(self, tensors: Sequence[Any]) -> list[Any]:
        copies = list(map(torch.empty_like, tensors))
        compat.foreach.copy_(copies, tensors)
        return copies

    @torch.no_grad()
    def finite(self, tensors: Sequence[Any]) -> Any:
        largest = compat.foreach.norm(tensors, torch.inf)
        return torch.stack([each.to(largest[0]) for each in largest]) < torch.inf
