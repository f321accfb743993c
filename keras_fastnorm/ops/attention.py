"""Attention that never holds all its scores. `passes/attention.py` finds it in a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.dropout import Noise
from keras_fastnorm.ops.tensors import sizes_of

MOST_MASKS = 4


def causal_mask(query: Any, value: Any) -> Any:
    """The attention layers' causal mask, built without an integer tensor of the scores' size."""
    rows, columns = (ops.arange(sizes_of(x)[1]) for x in (query, value))
    return ops.greater_equal(rows[None, :, None], columns[None, None, :])


@dataclass(frozen=True, kw_only=True)
class AsMask(Op):
    """Makes a mask that is True for attended keys, from 0s and 1s or by inverting a mask."""

    name = "as_mask"

    inverts: bool

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(shape, "bool"),)

    def reference(self, x: Any) -> Sequence[Any]:
        return [ops.logical_not(x) if self.inverts else ops.greater(x, 0.5)]


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """`dropout(softmax(where(seen, q @ k.T * scale + bias, fill))) @ v`, for each head.

    Inputs: q, k and v as [batch, tokens, heads, width]; then the bias, dropout's random state and
    four masks, each of which may be None. Several of q's heads may share one of k's.
    """

    name = "attention"

    scale: float = 1.0
    fill: float = 0.0
    causal: bool = False
    zeroes_unseen: bool = False  # whether a query that sees no key gives zeros
    noise: Noise | None = None
    # If set, q is a packed QKV tensor, and k and v are None. It lists q's heads, k's heads, k's
    # width and v's width.
    split: tuple[int, ...] = ()

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        last = self.split[::3] or (shape[2], others[1].shape[-1])
        return (Output((*shape[:2], *last)),)

    def reference(self, q: Any, k: Any, v: Any, *others: Any) -> Sequence[Any]:
        bias, state, *masks = others
        q, k, v = self._apart(q) if self.split else (q, k, v)
        k, v = (ops.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = plus(ops.einsum("bthd,bshd->bhts", q, k) * self.scale, bias)
        masks = [x for x in masks if x is not None] + ([causal_mask(q, v)] if self.causal else [])
        for mask in masks:
            scores = ops.where(mask, scores, self.fill)
        if self.zeroes_unseen:
            masks.append(scores != float("-inf"))
            scores = ops.maximum(scores, -3e38)
        weights = ops.softmax(scores)
        for mask in masks if self.zeroes_unseen else ():
            weights = ops.where(mask, weights, 0.0)
        weights = self.noise.applied(weights, state) if self.noise else weights
        return [ops.einsum("bhts,bshd->bthd", weights, v)]

    def attributes(self) -> Attributes:
        own = ("scale", self.scale), ("fill", self.fill), ("causal", self.causal)
        noise = self.noise.attributes() if self.noise else ()
        return *own, ("zeroes_unseen", self.zeroes_unseen), ("split", self.split), *noise

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return tuple(inputs)

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        shapes = [sizes_of(x) for x in saved[:3] if x is not None]
        inputs, dbias = (*saved, up.dy), None
        found = run(Launch(self, "attention_backward", inputs, tuple(map(Output, shapes))))
        if up.needed[3]:  # needs all the scores, so it is a launch that a trace can prune
            whole = Output(
                (*up.shape[:1], (self.split or up.shape[2:])[0], up.shape[1], shapes[-1][1])
            )
            (dscores,) = run(Launch(self, "attention_score_gradient", inputs, (whole,)))
            dbias = _summed_like(dscores, saved[3])
        return *[*found, None, None][:3], dbias

    def attention_backward(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        count = len(shapes)
        *others, dy = inputs[count:]
        return pullback(lambda *xs: self.reference(*xs, *others)[0], inputs[:count], dy)

    def attention_score_gradient(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        q, k, v, bias, *others, dy = inputs
        whole = ops.zeros(shapes[0], "float32") + bias
        return pullback(lambda bias: self.reference(q, k, v, bias, *others)[0], [whole], dy)

    def _apart(self, x: Any) -> list[Any]:
        heads, key_heads, width, value_width = self.split
        parts = ops.split(x, [heads * width, (heads + key_heads) * width], -1)
        sizes = (heads, width), (key_heads, width), (key_heads, value_width)
        return [ops.reshape(y, (*sizes_of(x)[:2], *n)) for y, n in zip(parts, sizes, strict=True)]


def _summed_like(gradient: Any, bias: Any) -> Any:
    """Sums `gradient` over the bias's broadcast axes. An unknown size may turn out to be 1."""
    for axis, size in enumerate(sizes_of(bias)):
        if not isinstance(size, int):
            total = ops.sum(gradient, axis, keepdims=True)
            gradient = ops.where(size == 1, total, gradient)[(*[slice(None)] * axis, slice(size))]
        elif size == 1:
            gradient = ops.sum(gradient, axis, keepdims=True)
    return gradient
