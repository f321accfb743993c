"""JAX's profiler. It names XLA's instructions, whose scopes are in the compiled program's text."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.extend import backend

from keras_fastnorm.backends.base import Profiler, Span

_INSTRUCTION = re.compile(r'%?([\w.-]+) = .*op_name="([^"]*)"')
_SPANS_OTHERS = ("while", "call", "conditional")


class JaxProfiler(Profiler):
    def label(self, name: str) -> Any:
        return jax.named_scope(name)

    def run(self, step: Callable[[], object]) -> list[Span]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                step()
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        # With a GPU, the host's events time only the launches.
        planes = [plane for plane in data.planes if "/device:" in plane.name] or data.planes
        events = [(dict(e.stats), e) for p in planes for line in p.lines for e in line.events]
        ran = [(stats, e) for stats, e in events if "hlo_op" in stats and e.name[:4] != "end:"]
        paths = _paths({stats.get("hlo_module") for stats, _ in ran})
        return [
            Span(paths.get((stats.get("hlo_module"), stats["hlo_op"]), ""), e.duration_ns / 1e9)
            for stats, e in ran
            if stats["hlo_op"].partition(".")[0] not in _SPANS_OTHERS
        ]


def _paths(names: set[Any]) -> dict[tuple[Any, str], str]:
    """Each instruction's scopes. Of several programs with one name, the most labelled one ran."""
    modules = (m for x in backend.get_backend().live_executables() for m in x.hlo_modules())
    texts = [(module.name, module.to_string()) for module in modules if module.name in names]
    chosen = dict(sorted(texts, key=lambda item: item[1].count(Profiler.PREFIX)))
    return {(n, op): path for n, text in chosen.items() for op, path in _INSTRUCTION.findall(text)}
