"""Where a step's time goes, by type of layer, from the backend's own profiler."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.graph import choices, report, summary
from keras_fastnorm.patching import held_optimizers, traces, undo_log

_LABEL = BACKEND.profiler.PREFIX + "{}x"
_REST = ("loss, and ops between layers", "stock")
_LEAST_SHOWN = 0.005


class Share(TypedDict):
    type: str
    route: str
    share: float


class Shares(TypedDict):
    rows: list[Share]  # the largest first
    left_to_stock: float | None
    note: str  # why there are no rows


def measure(model: keras.Model, step: Callable[[], object]) -> Shares:
    """Profiles a step by type of layer, in a temporary trace with a label around each layer."""
    layers = [x for x in keras_api.all_layers(model) if not isinstance(x, keras.Model)]
    optimizers = list(held_optimizers.by_name(model).values())
    try:
        with _labelled(model, layers, optimizers):
            step()
            spans = BACKEND.profiler.run(step)
    except Exception as error:  # as when the user has a profiler running
        return Shares(rows=[], left_to_stock=None, note=f"profiling failed ({error})")

    routes = {id(found.layer): found.choice.route.name for found in report.findings_of(model)}
    groups = [(choices.type_name(x), routes.get(id(x), "stock")) for x in layers]
    compiled = keras_api.steps_are_compiled(model)
    groups += [("optimizer", report.optimizer_route(x, compiled).name) for x in optimizers]
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for path, duration in spans:
        found = re.findall(_LABEL.format(r"(\d+)"), path)
        seconds[groups[int(found[-1])] if found else _REST] += duration
    if not seconds.keys() - {_REST}:
        note = "the profiler names no layer in this mode; it does in a plain graph"
        return Shares(rows=[], left_to_stock=None, note=note)
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    rows = [Share(type=name, route=route, share=own / total) for (name, route), own in ranked]
    left = sum(row["share"] for row in rows if row["route"] == "stock")
    return Shares(rows=rows, left_to_stock=left, note="")


@contextlib.contextmanager
def _labelled(model: keras.Model, layers: list[Any], optimizers: list[Any]) -> Iterator[None]:
    @contextlib.contextmanager
    def scope(label: str, own: Callable[[], Any]) -> Iterator[None]:
        with BACKEND.profiler.label(label), own():
            yield

    def apply(label: str, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with BACKEND.profiler.label(label):
            return own(*args, **kwargs)

    hooks: list[Any] = [(x, keras_api.NAME_SCOPE, scope) for x in layers]
    hooks += [(x, "apply", apply) for x in optimizers]
    with contextlib.ExitStack() as stack:
        for index, (owner, name, hook) in enumerate(hooks):
            labelled = functools.partial(hook, _LABEL.format(index), getattr(owner, name))
            stack.enter_context(undo_log.replaced(owner, name, labelled))
        stack.enter_context(traces.unshared(model))
        stack.callback(vars(model).update, trainer_api.take_steps(model))
        yield


def table(shares: Shares) -> list[str]:
    if shares["left_to_stock"] is None:
        return [f"No times by type of layer: {shares['note']}."]
    shown = [row for row in shares["rows"] if row["share"] >= _LEAST_SHOWN]
    cells = [(f"{row['share']:5.0%}", row["type"], row["route"]) for row in shown]
    return [
        "The fused step's time. What runs inside another layer's kernel counts there.",
        *summary.aligned([("share", "type", "route"), *cells]),
        f"Left to stock: {shares['left_to_stock']:.0%}.",
    ]
