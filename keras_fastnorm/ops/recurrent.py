"""An LSTM or a GRU over whole sequences. The input projection is a dense node before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras import ops

from keras_fastnorm.compat import recurrent_api
from keras_fastnorm.ops.base import (
    Attributes,
    Launch,
    Op,
    Output,
    Pullback,
    Run,
    Upstream,
    plus,
)
from keras_fastnorm.ops.tensors import UNKNOWN, sizes_of

_MASKED_OUTPUTS = ("zeros", "repeats", "state")  # as csrc/fastnorm.h numbers them


@dataclass(frozen=True, kw_only=True)
class Recurrent(Op):
    """Inputs: the projected x, the recurrent kernel and bias, h, c, the mask, dropout's factors.

    csrc/fastnorm.h gives their shapes and the formulas, and says which may be None. A GRU has no c.
    Only y has a gradient, so the last states are further rows of it.
    """

    name = "recurrent"

    relu: bool = False  # or else tanh
    reset_after: bool = False
    backwards: bool = False
    sequences: bool = False  # whether y has every step's output
    states: int = 0  # how many final states follow the outputs, as rows of y
    masked_output: str = "zeros"
    keeps_trace: bool = False  # whether the gates are a second output, for the backward pass

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        (batch, steps, width), units = shape, others[0].shape[0]
        rows = steps if self.sequences else 1
        if self.states:
            rows = UNKNOWN if isinstance(rows, str) else rows + self.states
        trace = [Output((batch, steps, width + 2 * units))] if self.keeps_trace else []
        return Output((batch, rows, units)), *trace

    def reference(self, x: Any, *others: Any) -> Sequence[Any]:
        """The saved gates (the trace) are zeros here: the plain gradients don't read them."""
        weights, bias, h, c, mask, factors = others
        trace = [ops.zeros(y.shape, x.dtype) for y in self.outputs(sizes_of(x), weights)[1:]]
        is_seen = ops.ones_like(x[..., 0]) if mask is None else ops.cast(mask, x.dtype)

        def step(given: Any, carried: Any) -> Any:
            shown, *old = carried
            new = self._cell(given[:, :-1], weights, bias, factors, *old)
            seen = given[:, -1:] > 0
            hidden = {"zeros": ops.zeros_like(shown), "repeats": shown, "state": old[0]}
            shown = ops.where(seen, new[0], hidden[self.masked_output])
            return shown, [shown, *[ops.where(seen, a, b) for a, b in zip(new, old, strict=True)]]

        last, y, carried = recurrent_api.scan(
            step,
            ops.concatenate([x, is_seen[..., None]], -1),
            [ops.zeros_like(h), h, *([] if c is None else [c])],
            go_backwards=self.backwards,
        )
        rows = [y if self.sequences else last[:, None]]
        rows += [state[:, None] for state in carried[1 : 1 + self.states]]
        return [ops.concatenate(rows, 1), *trace]

    def _cell(self, x: Any, weights: Any, bias: Any, factors: Any, h: Any, c: Any = None) -> Any:
        count, activation = 3 if c is None else 4, ops.relu if self.relu else ops.tanh
        xs, kernels = ops.split(x, count, -1), ops.split(weights, count, -1)
        biases = [None] * count if bias is None else ops.split(bias, count)

        def product(gate: int, operand: Any) -> Any:
            operand = operand if factors is None else operand * factors[gate]
            return plus(ops.matmul(operand, kernels[gate]), biases[gate])

        first, second = [ops.sigmoid(xs[gate] + product(gate, h)) for gate in (0, 1)]
        if c is None:
            inner = second * product(2, h) if self.reset_after else product(2, second * h)
            return [first * h + (1 - first) * activation(xs[2] + inner)]
        c = second * c + first * activation(xs[2] + product(2, h))
        return [ops.sigmoid(xs[3] + product(3, h)) * activation(c), c]

    def attributes(self) -> Attributes:
        flags = ("relu", self.relu), ("reset_after", self.reset_after), ("states", self.states)
        order = ("backwards", self.backwards), ("sequences", self.sequences)
        return *flags, *order, ("masked_output", _MASKED_OUTPUTS.index(self.masked_output))

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return *inputs, outputs[1] if self.keeps_trace else None

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        *inputs, trace = saved
        x, weights, bias, h, c, *_ = inputs
        if trace is None:  # no gradient was expected
            trace = run(replace(self, keeps_trace=True).forward(*inputs), [up.dy])[1]
        given, found = (*inputs, up.dy, trace), []
        dx, *dstates = run(Launch(self, "recurrent_backward", given, _like(x, h, c)))
        if up.needed[1] or up.needed[2]:
            outputs = _like(weights, bias)
            found = run(Launch(self, "recurrent_weight_gradient", (*given, dx), outputs))
        return dx, *[*found, None, None][:2], *dstates

    def recurrent_backward(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        return self._gradients(pullback, inputs, (0, 3, 4))

    def recurrent_weight_gradient(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        return self._gradients(pullback, inputs, (1, 2))

    def _gradients(self, pullback: Pullback, inputs: Any, places: Sequence[int]) -> Any:
        places = [place for place in places if inputs[place] is not None]

        def forward(*sources: Any) -> Any:
            given = dict(enumerate(inputs[:7])) | dict(zip(places, sources, strict=True))
            return self.reference(*given.values())[0]

        return pullback(forward, [inputs[place] for place in places], inputs[7])


def _like(*tensors: Any) -> tuple[Output, ...]:
    return tuple([Output(sizes_of(x)) for x in tensors if x is not None])
