"""Reads from a program how each layer ran: its route, its fusions, and what stopped them."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras

from keras_fastnorm.graph.program import Step
from keras_fastnorm.graph.recorder import Run
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.passes.fold import FOLDED
from keras_fastnorm.patching import undo_log

_NORMS = ("batch_norm", "sample_norm")


class Stop(NamedTuple):
    """The layer or op that is not fused into a norm, and why."""

    callee: Any
    why: str  # a phrase to follow the callee's name, such as "has a hook"


class Choice(NamedTuple):
    route: Route
    fused_with: tuple[str, ...] = ()
    host: Any = None  # the layer in whose kernel it runs
    stop: Stop | None = None
    dtype: str = ""  # the compute dtype
    run: Run | None = None


class Finding(NamedTuple):
    layer: keras.Layer
    choice: Choice

    def reason(self, by_type: bool = False) -> str:
        """Why the layer isn't faster. `by_type` names types, not layers, so that cases group."""
        operation, why = self.choice.stop or (None, "")
        if operation is self.layer:
            why = f"it {why}"
        elif operation is not None:
            subject = f"the {type_name(operation)} after it" if by_type else name_of(operation)
            why = f"{subject} {why}"
        return self.choice.route.noting(why).reason


def type_name(operation: object) -> str:
    if not isinstance(operation, keras.Operation):
        return f"`{name_of(operation)}`"
    # Not `__name__`, which the fused layer shares with Keras' own.
    return type(operation).__qualname__.rpartition(".")[2]


def name_of(callee: object) -> str:
    return str(getattr(callee, "name", None) or getattr(callee, "__name__", ""))


def runs_of(findings: Iterable[Finding]) -> list[Run]:
    """The distinct program runs in which the layers last ran."""
    return list({id(run): run for x in findings if (run := x.choice.run) is not None}.values())


def last(layer: keras.Layer) -> Choice | None:
    """How the layer last ran, or None if it has not run since it was converted."""
    return last_of([layer]).get(id(layer))


def last_of(layers: list[Any]) -> dict[int, Choice]:
    """How each layer last ran, by the layer's id."""
    found, by_run = {}, {}
    for layer in layers:
        noted = undo_log.last(layer)
        if isinstance(noted, Route):
            found[id(layer)] = Choice(noted)
        elif noted is not None:
            run, call = noted
            if id(run) not in by_run:
                by_run[id(run)] = of_run(run)
            found[id(layer)] = by_run[id(run)][call]
    return found


def of_run(run: Run) -> list[Choice]:
    """How each recorded call of a program's run was executed, in order."""
    program, callees = run.program, run.callees
    steps: dict[int, list[Step]] = collections.defaultdict(list)
    labels: dict[int, list[str]] = collections.defaultdict(list)
    hosts, stops = {}, {}
    for step in program.steps:
        steps[step.node.call].append(step)
    for call, other, text, fused in sorted(program.graph.notes, key=lambda note: note.other):
        if not fused:
            stops[call] = Stop(callees[other], text)
            continue
        labels[call] += [text] if text else []
        if text == FOLDED:
            steps[call] = steps[other]
        elif other != call:
            hosts[other] = call
    for call in run.ended_by.calls if run.ended_by else ():
        host = hosts.get(call, call)
        if run.ended_by and (FOLDED in labels[host] or any(map(_is_norm, steps[host]))):
            stops.setdefault(host, Stop(run.ended_by.callee, run.ended_by.why))

    def choice(call: int) -> Choice:
        own = [step for step in steps[hosts.get(call, call)] if step.node.outputs]
        main = next((step for step in own if step.forward), own[-1])
        dtype = "bfloat16" if getattr(main.node.op, "tile", "") else main.node.outputs[0].dtype
        if call in hosts:
            host = run.callers.get(hosts[call], callees[hosts[call]])
            return Choice(Route(main.route.name), (), host, None, dtype, run)
        route = main.route if main.forward else max((s.route for s in own), key=lambda r: r.reason)
        if route == Route("stock") and (why := getattr(main.node.op, "unfused", "")):
            route = route.noting(f"it {why}")
        return Choice(route, tuple(labels[call]), None, stops.get(call), dtype, run)

    return list(map(choice, range(len(callees))))


def _is_norm(step: Step) -> bool:
    return step.node.op.name in _NORMS
