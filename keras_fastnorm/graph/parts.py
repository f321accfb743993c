"""Divides a step's estimated work among the layers and optimizers that do it."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_fastnorm.graph import causes, choices, work
from keras_fastnorm.graph.choices import Choice, Finding, type_name
from keras_fastnorm.graph.losses import Loss
from keras_fastnorm.graph.recorder import Run
from keras_fastnorm.graph.types import OBJECT
from keras_fastnorm.graph.work import Work
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.ops.tensors import Shape, usual

# The `portable` route is plain ops, as stock's are.
_OUR_ROUTES = ("native", "triton", "framework")
_SMALL_GAIN = 0.25  # the share of the step that we run, not counting matrix products
_PLAIN_OPS = "we have no kernel for these ops"


class Part(NamedTuple):
    """Layers of one type that run in the same way and for the same reason, or other such work."""

    name: str
    route: Route
    work: Work
    fused_with: tuple[str, ...] = ()
    layers: int = 0

    @property
    def is_ours(self) -> bool:
        return self.route.name in _OUR_ROUTES


class Estimate(NamedTuple):
    parts: list[Part]  # the largest first. Empty if no layer's shapes are known.
    is_training: bool
    batch_size: int

    @property
    def share(self) -> float:
        return self.share_of(sum(part.work.total for part in self.parts if part.is_ours))

    @property
    def product_share(self) -> float:
        return self.share_of(sum(part.work.products for part in self.parts if part.is_ours))

    def share_of(self, amount: float) -> float:
        return amount / (sum(part.work.total for part in self.parts) or 1)

    def __str__(self) -> str:
        if not self.parts:
            return "The share of the work that our kernels run is unknown until the model is built."
        step = "a training step" if self.is_training else "a prediction"
        text = f"Our kernels run about {self.share:.0%} of the work of {step}."
        if self.product_share >= _SMALL_GAIN:
            text += (
                f" But {self.product_share:.0%} of the work is matrix products, which the "
                "framework runs nearly as fast."
            )
        return text + " Expect little gain." * (self.share - self.product_share < _SMALL_GAIN)


def estimate(
    findings: Sequence[Finding], optimizers: Sequence[tuple[keras.Optimizer, Route]], weights: Any
) -> Estimate:
    """`weights` are those that the optimizers update."""
    runs = choices.runs_of(findings)
    is_training = not runs or any(run.is_training for run in runs)
    by_id, sizes = {id(found.layer): found for found in findings}, _input_sizes(runs)
    owned: dict[int, list[Work]] = collections.defaultdict(list)
    labels: dict[int, tuple[str, ...]] = collections.defaultdict(tuple)
    parts, seen = [], set()
    for run in runs:
        for callee, owner, (route, fused_with, *_), amount in _calls_of(run, by_id):
            seen |= {id(callee), id(owner)}
            if id(owner) in by_id and by_id[id(owner)].choice.route.name == route.name:
                owned[id(owner)].append(amount)
                labels[id(owner)] += fused_with
            else:
                route = Route("stock", _PLAIN_OPS) if route == Route("stock") else route
                parts.append(Part(_name_of_ops(owner), route, amount))
    for key, found in by_id.items():
        own = owned[key] if key in seen else [work.of_layer(found.layer, sizes, is_training)]
        if (amount := work.summed([Work(), *own])).total:
            route = Route(found.choice.route.name, found.reason(by_type=True))
            parts.append(Part(type_name(found.layer), route, amount, labels[key], 1))
    if not parts:
        return Estimate([], is_training, sizes[0])
    for optimizer, route in optimizers if is_training else ():
        route = Route("stock", causes.NOT_FUSED) if route == Route("stock") else route
        amount = work.of_optimizer(optimizer, weights).times(1 / len(optimizers))
        parts.append(Part("optimizer", route, amount))
    loop = Route("stock", "it costs the same for any model. A larger batch spreads it")
    parts.append(Part("Keras' loop", loop, work.LOOP))
    return Estimate(_merged(parts), is_training, sizes[0])


def _name_of_ops(owner: Any) -> str:
    if isinstance(owner, keras.Layer):
        return f"ops in {type_name(owner)}"
    return "loss" if isinstance(owner, Loss) else "ops between layers"


def _calls_of(run: Run, by_id: dict[int, Finding]) -> Iterator[tuple[Any, Any, Choice, Work]]:
    """Each callee, the layer or function whose kernel runs it, how that runs, and its work."""
    amounts: dict[int, list[Work]] = collections.defaultdict(list)
    for node in run.program.recorded:
        amounts[node.call].append(work.of_node(node, run.is_training))
    for call, choice in enumerate(choices.of_run(run)):
        callee = run.callees[call]
        if id(callee) in by_id and by_id[id(callee)].choice.run is not run:
            continue  # it has run again since
        owner = run.callers.get(call, callee) if choice.host is None else choice.host
        yield callee, owner, choice, work.summed([Work(), *amounts[call]])


def _input_sizes(runs: Sequence[Run]) -> Shape:
    """Of the first tensor that any program was given, without its channels."""
    for node in (node for run in runs for node in run.program.recorded):
        for x in node.inputs:
            if x and x.dtype != OBJECT and not x.is_weight and len(x.shape) > 1:
                return usual(x.shape[:-1])
    return usual((None,))


def _merged(parts: list[Part]) -> list[Part]:
    groups = collections.defaultdict(list)
    for part in parts:
        groups[part.name, part.route].append(part)
    merged = []
    for (name, route), group in groups.items():
        labels = tuple(dict.fromkeys(label for part in group for label in part.fused_with))
        amount = work.summed(part.work for part in group)
        merged.append(Part(name, route, amount, labels, sum(part.layers for part in group)))
    return sorted(merged, key=lambda part: -part.work.total)
