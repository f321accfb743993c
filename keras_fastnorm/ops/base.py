"""What every op defines, and the launches through which our own kernels run one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.tensors import sizes_of

Attributes = tuple[tuple[str, Any], ...]
# A vector-Jacobian product: (function, arguments, dy) gives the arguments' gradients.
Pullback = Callable[[Callable[..., Any], Sequence[Any], Any], Sequence[Any]]


class Output(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str | None = None  # None for the first input's dtype


class Prologue(NamedTuple):
    """How a kernel recomputes its first input: `activation(batch_norm(x) + residual) * gate`.

    Its tensors are x, mean, variance, gamma, beta, residual and gate. All but x may be None.
    """

    epsilon: float = 0.0
    activation: Activation = LINEAR
    training: bool = False  # whether the mean and the variance are x's own


PROLOGUE_INPUTS = 7


class Launch(NamedTuple):
    """One call of a kernel by its name, on tensors of any framework."""

    op: "Op"
    name: str
    inputs: tuple[Any, ...]  # None for one that is left out
    outputs: tuple[Output, ...]
    prologue: Prologue | None = None  # if set, the inputs start with its tensors
    overwrites: tuple[tuple[int, int], ...] = ()  # (input, output) pairs that may share a buffer

    @property
    def attributes(self) -> Attributes:
        if self.prologue is None:
            return self.op.attributes()
        epsilon, activation, _ = self.prologue
        own = ("prologue_epsilon", epsilon), *activation.attributes("prologue_")
        return *own, *self.op.attributes()

    @property
    def tensors(self) -> list[Any]:
        return [x for x in self.inputs if x is not None]

    @property
    def absent(self) -> int:
        return sum([1 << index for index, x in enumerate(self.inputs) if x is None])

    @property
    def given_overwrites(self) -> list[tuple[int, int]]:
        """`overwrites`, with each input's index counted among `tensors`."""
        given = [x is not None for x in self.inputs]
        return [(sum(given[:source]), target) for source, target in self.overwrites]

    def recomputing(self, prologue: Prologue | None, tensors: Sequence[Any]) -> "Launch":
        """A copy whose first input is computed from `tensors`, if the kernel takes a prologue."""
        if prologue is None or self.prologue is None:
            return self
        inputs = *tensors, *self.inputs[PROLOGUE_INPUTS:]
        return Launch(self.op, self.name, inputs, self.outputs, prologue)

    def without_tensors(self) -> "Launch":
        """A hashable copy, with True in place of each tensor."""
        return self._replace(inputs=presence(self.inputs))

    def with_tensors(self, tensors: Sequence[Any]) -> "Launch":
        return self._replace(inputs=filled(self.inputs, tensors))


def with_prologue(op: "Op", name: str, inputs: Sequence[Any], *outputs: Output) -> Launch:
    """A launch of a kernel that takes a prologue, with an empty one that passes x through."""
    slots = (inputs[0], *[None] * (PROLOGUE_INPUTS - 1), *inputs[1:])
    return Launch(op, name, slots, outputs, _NO_PROLOGUE)


_NO_PROLOGUE = Prologue()


def presence(items: Sequence[Any]) -> tuple[bool | None, ...]:
    return tuple([None if x is None else True for x in items])


def filled(places: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
    """Undoes `presence`: the tensors in order, with None wherever `places` has None."""
    rest = iter(tensors)
    return tuple([None if place is None else next(rest) for place in places])


class Run(Protocol):
    def __call__(self, launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
        """Runs a launch. In a traced graph, it waits until the tensors `after` are computed."""


class Upstream(NamedTuple):
    """What a backward pass is given."""

    dy: Any
    skip: Any  # the gradient from the later uses of x, or None
    shape: tuple[Any, ...]  # x's
    needed: Sequence[bool]  # for each input, whether its gradient is needed


@dataclass(frozen=True, kw_only=True)
class Op:
    """A computation and its attributes. Its first input is x, and its first output y.

    Every op has `outputs` and `reference`. An op that our kernels run also has `saved`, `backward`,
    and for each backward kernel a method of the same name, which computes it in plain ops.
    """

    name: ClassVar[str]
    has_prologue: ClassVar[bool] = False  # whether its kernels can recompute x
    can_accumulate: ClassVar[bool] = False
    follows_dtype: ClassVar[bool] = True  # whether it runs in half precision when its inputs are

    activation: Activation = LINEAR  # applied as the kernel's epilogue
    # If set, the prologue's tensors follow the op's own inputs.
    prologue: Prologue | None = None
    # If set, the op passes x through as its last output, and later ops read x from there. The
    # backward kernel then gets their gradient, and adds it to its own dx in the same pass.
    accumulates: bool = False

    def outputs(self, shape: tuple[Any, ...], *others: Any) -> tuple[Output, ...]:
        """The outputs' shapes and dtypes. x's sizes may be numbers, symbols or scalar tensors."""
        return (Output(shape),)

    def reference(self, *inputs: Any) -> Sequence[Any]:
        """The outputs, in plain ops that can be differentiated to any order."""
        raise NotImplementedError

    def attributes(self) -> Attributes:
        """The fields that the kernel needs, as (name, value) pairs for the C interface."""
        return ()

    def saved(self, inputs: Sequence[Any], outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        """The tensors to keep for `backward`. With `has_prologue`, the first is x or None."""
        raise NotImplementedError

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        """The inputs' gradients, in order. Missing ones at the end count as None."""
        raise NotImplementedError

    @property
    def returns_x(self) -> bool:
        """Whether its last output is x itself, which no kernel writes."""
        return self.accumulates

    def forward(self, *inputs: Any) -> Launch:
        outputs = self.outputs(sizes_of(inputs[0]), *inputs[1:])
        if self.has_prologue:
            return with_prologue(self, self.name, inputs, *outputs)
        return Launch(self, self.name, inputs, outputs)


def plus(x: Any, other: Any) -> Any:
    return x if other is None else x + other
