"""TensorFlow's profiler. In a graph an op's name holds its scopes, and so does its gradient's."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.base import Profiler, Span

# Excludes function calls, loops and branches, whose times include the ops inside them.
_OP = re.compile(r"[\w/.^>-]+:(?!\w*PartitionedCall|(Stateless)?(While|If)$|EagerExecute)\w+")


class TensorFlowProfiler(Profiler):
    def label(self, name: str) -> Any:
        return tf.name_scope(name)

    def run(self, step: Callable[[], object]) -> list[Span]:
        from tensorflow.tsl.profiler.protobuf import xplane_pb2

        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        with tempfile.TemporaryDirectory() as folder:
            with tf.profiler.experimental.Profile(folder, options):
                step()
            trace = next(Path(folder).rglob("*.xplane.pb")).read_bytes()
        planes = xplane_pb2.XSpace.FromString(trace).planes
        # With a GPU, the host's events time only the launches.
        kernels = [span for p in planes if "/device:GPU" in p.name for span in _kernels(p)]
        return kernels or [span for plane in planes for span in _ops(plane)]


def _ops(plane: Any) -> list[Span]:
    events = (event for line in plane.lines for event in line.events)
    spans = (Span(plane.event_metadata[e.metadata_id].name, e.duration_ps / 1e12) for e in events)
    return [span for span in spans if _OP.fullmatch(span.path)]


def _kernels(plane: Any) -> list[Span]:
    def path(event: Any) -> str:
        named = plane.stat_metadata
        texts = (named[s.ref_value].name if s.ref_value else s.str_value for s in event.stats)
        return " ".join(texts)

    return [Span(path(e), e.duration_ps / 1e12) for line in plane.lines for e in line.events]
