"""PyTorch's profiler. A backward node has the sequence number of the op that made it."""

from collections.abc import Callable
from typing import Any

import torch

from keras_fastnorm.backends.base import Profiler, Span

_BACKWARD = "autograd::engine::evaluate_function"


class TorchProfiler(Profiler):
    is_on = False

    def label(self, name: str) -> Any:
        return torch.profiler.record_function(name)

    def run(self, step: Callable[[], object]) -> list[Span]:
        self.is_on = True
        try:
            with torch.profiler.profile() as profile, self.label("step"):
                step()
        finally:
            self.is_on = False
        events = profile.events()
        # An op with no backward node shares the next op's sequence number, so the last one wins.
        forward = {
            e.sequence_nr: e for e in events if not _lineage(e)[-1].name.startswith(_BACKWARD)
        }

        def path(event: Any) -> str:
            top = _lineage(event)[-1]
            source = forward.get(top.sequence_nr, top) if top.name.startswith(_BACKWARD) else event
            return "/".join(each.name for each in reversed(_lineage(source)))

        on_gpu = any(event.self_device_time_total for event in events)
        return [
            Span(path(e), (e.self_device_time_total if on_gpu else e.self_cpu_time_total) / 1e6)
            for e in events
            if e.device_type == torch.autograd.DeviceType.CPU
        ]


def _lineage(event: Any) -> list[Any]:
    """The event and its ancestors, up to the first backward node."""
    found = [event]
    while found[-1].cpu_parent is not None and not found[-1].name.startswith(_BACKWARD):
        found.append(found[-1].cpu_parent)
    return found


PROFILER = TorchProfiler()
