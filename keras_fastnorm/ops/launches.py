"""Runs an op's forward and backward launches with its prologue, or any launch in plain ops."""

from collections.abc import Sequence
from typing import Any

from keras_fastnorm.ops.base import (
    PROLOGUE_INPUTS,
    Launch,
    Op,
    Prologue,
    Pullback,
    Run,
    Upstream,
    plus,
)
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.gate import Gate


def split(op: Op, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Splits a node's inputs into the op's own and its prologue's."""
    if op.prologue is None:
        return inputs, ()
    return inputs[:-PROLOGUE_INPUTS], inputs[-PROLOGUE_INPUTS:]


def forward(op: Op, inputs: Sequence[Any], prunes: bool) -> Launch:
    """The forward launch. If the framework `prunes` unused ops, the prologue computes x."""
    own, tensors = split(op, inputs)
    # With a residual, x is also the next sum's residual, so it is made anyway.
    if not prunes or op.prologue is None or tensors[5] is not None:
        return op.forward(*own)
    return op.forward(tensors[0], *own[1:]).recomputing(op.prologue, tensors)


def saved(op: Op, inputs: Sequence[Any], outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
    """The tensors to save: the op's own, with the prologue's inputs in place of x."""
    own, tensors = split(op, inputs)
    kept = op.saved(own, outputs, needed)
    if op.prologue is None:
        return kept
    return None, *kept[1:], *(tensors if kept[0] is not None else [None] * PROLOGUE_INPUTS)


def backward(op: Op, run: Run, kept: Sequence[Any], up: Upstream) -> list[Any]:
    """A gradient or None for each of the op's own inputs. `kept` is what `saved` returned."""
    if op.prologue is None:
        found = op.backward(run, kept, up)
    else:
        own, tensors = split(op, kept)

        def recomputing(launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
            return run(launch.recomputing(op.prologue, tensors), after)

        found = op.backward(recomputing, (tensors[0], *own[1:]), up)
    return only_needed(found, up.needed)


def only_needed(gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    pairs = zip([*gradients, *[None] * len(needed)], needed, strict=False)
    return [gradient if need else None for gradient, need in pairs]


def norm_of(prologue: Prologue) -> BatchNorm:
    epsilon, activation, training = prologue
    return BatchNorm(axis=-1, epsilon=epsilon, activation=activation, training=training)


def recomputed(prologue: Prologue, tensors: Sequence[Any]) -> Any:
    """What a prologue gives, in plain ops."""
    x, mean, *_, residual, gate = tensors
    if mean is None:
        x = prologue.activation(plus(x, residual))
    else:
        (x,) = norm_of(prologue).reference(*tensors[:6])
    return x if gate is None else Gate().reference(x, gate)[0]


def run_plainly(pullback: Pullback, launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
    """Runs a launch in plain ops, which can be differentiated to any order."""
    op, inputs = launch.op, launch.inputs
    if launch.prologue is not None:
        inputs = recomputed(launch.prologue, inputs[:PROLOGUE_INPUTS]), *inputs[PROLOGUE_INPUTS:]
    if launch.name == op.name:
        return list(op.reference(*inputs))
    shapes = [output.shape for output in launch.outputs]
    return list(getattr(op, launch.name)(pullback, shapes, *inputs))[: len(shapes)]
