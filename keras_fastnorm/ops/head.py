"""A model's last dense layer with its sparse cross-entropy, which never holds all the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.tensors import sizes_of


@dataclass(frozen=True, kw_only=True)
class Head(Op):
    """Inputs: x, the kernel, the bias or None, the labels, and each loss's expected dy (factor).

    The first output holds each label's loss and likeliest class. To compute the logits only once,
    the forward pass also guesses the gradients, from those expected factors. The factors and the
    guesses are the other outputs. If the real dy is a multiple of the factors, the backward pass
    only scales the guesses; otherwise it computes the logits again.
    """

    name = "head"

    transposed: bool  # whether the kernel is [classes, width]
    bounds: tuple[float, float] = (-math.inf, math.inf)  # that a loss is clipped to
    skips_other_labels: bool = False  # whether an out-of-range label is skipped, or is an error
    guesses: tuple[bool, ...] = (False,) * 3  # whether to guess dx, dkernel and dbias

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        shapes: Any = shape, *[x if x is None else tuple(x.shape) for x in others[:2]]
        guessed = [Output(x) for x, guess in zip(shapes, self.guesses, strict=True) if guess]
        return Output((*shape[:-1], 2)), Output(shape[:-1]), *guessed

    def reference(self, x: Any, kernel: Any, bias: Any, labels: Any, _: Any) -> Sequence[Any]:
        """In plain ops, the factors and the guessed gradients are all zeros."""
        logits = plus(ops.matmul(x, ops.transpose(kernel) if self.transposed else kernel), bias)
        losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        likeliest = ops.cast(ops.argmax(logits, -1), "float32")
        pairs = ops.stack([ops.clip(losses, *self.bounds), likeliest], -1)
        guess = self.outputs(sizes_of(x), kernel, bias)[1:]
        return [pairs, *[ops.zeros(y.shape, "float32") for y in guess]]

    def attributes(self) -> Attributes:
        flags = ("transposed", self.transposed), ("skips_other_labels", self.skips_other_labels)
        return *flags, ("bounds", self.bounds), ("guesses", tuple(map(int, self.guesses)))

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        guessed = iter(outputs[2:])
        return *inputs[:4], outputs[1], *[next(guessed) if x else None for x in self.guesses]

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        (_, kernel, bias, _), (factors, dx, *dweights) = saved[:4], saved[4:]
        inputs, found = (*saved[:4], up.dy, factors), []
        if up.needed[0]:
            (dx,) = run(Launch(self, "head_input_gradient", (*inputs, dx), (Output(up.shape),)))
        if up.needed[1] or up.needed[2]:
            outputs = tuple([Output(tuple(w.shape)) for w in (kernel, bias) if w is not None])
            reuses = ((6, 0),) if self.guesses[1] else ()
            found = run(
                Launch(self, "head_weight_gradient", (*inputs, *dweights), outputs, None, reuses)
            )
        return dx, *found

    def head_input_gradient(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        return self._gradients(pullback, *inputs[:5])[:1]

    def head_weight_gradient(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        return self._gradients(pullback, *inputs[:5])[1:]

    def _gradients(self, pullback: Pullback, *inputs: Any) -> Any:
        *sources, labels, dy = inputs

        def forward(x: Any, kernel: Any, bias: Any = None) -> Any:
            return self.reference(x, kernel, bias, labels, None)[0]

        return pullback(forward, [x for x in sources if x is not None], dy)
