"""What every op defines, and the launches through which our own kernels run one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.tensors import sizes_of

Attributes = tuple[tuple[str, Any], ...]
# (function, its arguments, its result's gradient) gives the arguments' gradients.
Pullback = Callable[[Callable[..., Any], Sequence[Any], Any], Sequence[Any]]


class Output(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str | None = None  # None for the first input's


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
    overwrites: tuple[tuple[int, int], ...] = ()  # an input, and the output that may take its place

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
        """With each input numbered among those that are not left out."""
        given = [x is not None for x in self.inputs]
        return [(sum(given[:source]), target) for source, target in self.overwrites]

    def recomputing(self, prologue: Prologue | None, tensors: Sequence[Any]) -> "Launch":
        """With its first input made by a prologue, if its kernel has one."""
        if prologue is None or self.prologue is None:
            return self
        inputs = *tensors, *self.inputs[PROLOGUE_INPUTS:]
        return Launch(self.op, self.name, inputs, self.outputs, prologue)

    def without_tensors(self) -> "Launch":
        """It is hashable."""
        return self._replace(inputs=presence(self.inputs))

    def with_tensors(self, tensors: Sequence[Any]) -> "Launch":
        return self._replace(inputs=filled(self.inputs, tensors))


def with_prologue(op: "Op", name: str, inputs: Sequence[Any], *outputs: Output) -> Launch:
    """For a kernel that has a prologue. This one does nothing."""
    slots = (inputs[0], *[None] * (PROLOGUE_INPUTS - 1), *inputs[1:])
    return Launch(op, name, slots, outputs, _NO_PROLOGUE)


_NO_PROLOGUE = Prologue()


def presence(items: Sequence[Any]) -> tuple[bool | None, ...]:
    return tuple([None if x is None else True for x in items])


def filled(places: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The tensors in turn, with None where `places` has it."""
    rest = iter(tensors)
    return tuple([None if place is None else next(rest) for place in places])


class Run(Protocol):
    def __call__(self, launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
        """Where the framework chooses the order, it starts once `after` have been computed."""


class Upstream(NamedTuple):
    """What a backward pass is given."""

    dy: Any
    skip: Any  # the gradient from the later uses of x, or None
    shape: tuple[Any, ...]  # x's
    needed: Sequence[bool]  # for each input, whether its gradient is


@dataclass(frozen=True, kw_only=True)
class Op:
    """A computation and its attributes. Its first input is x, and its first output y.

    Every op has `outputs` and `reference`. One that our kernels run also has `saved`, `backward`,
    and a method with the formula of each launch that `backward` makes, named as that launch is.
    """

    name: ClassVar[str]
    has_prologue: ClassVar[bool] = False  # whether its kernels can recompute x
    can_accumulate: ClassVar[bool] = False
    follows_dtype: ClassVar[bool] = True  # whether it runs in half precision when its inputs are

    activation: Activation = LINEAR  # of its epilogue
    # With a prologue, that one's tensors follow the op's own inputs.
    prologue: Prologue | None = None
    # If set, x is also its last output. The later uses of x read that, so that the backward
    # kernel can add their gradient to its own while that is in the cache.
    accumulates: bool = False

    def outputs(self, shape: tuple[Any, ...], *others: Any) -> tuple[Output, ...]:
        """From x's sizes, which may be numbers, symbols or scalar tensors, and the other inputs."""
        return (Output(shape),)

    def reference(self, *inputs: Any) -> Sequence[Any]:
        """The outputs, in plain ops that can be differentiated to any order."""
        raise NotImplementedError

    def attributes(self) -> Attributes:
        """As the C interface takes them."""
        return ()

    def saved(self, inputs: Sequence[Any], outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        """What `backward` needs. With `has_prologue`, the first is x or None."""
        raise NotImplementedError

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        """The inputs' gradients. It may leave out the last."""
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
