"""The native kernels as functions of tensors of any framework. A backend only runs a `Request`.

csrc/core/by_name.cc reads them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from keras_fastnorm.ops.recipe import TENSORS, Recipe, Steps


class Output(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str | None = None  # else it has the first input's


class Request(NamedTuple):
    op: Any  # is hashable, and has `numbers` and `text`
    name: str
    inputs: tuple[Any, ...]  # None for one that is left out
    outputs: tuple[Output, ...]
    steps: Steps | None = None  # if set, the first inputs are the tensors of a recipe
    overwrites: tuple[tuple[int, int], ...] = ()  # an input, and the output that may take its place

    @property
    def tensors(self) -> list[Any]:
        return [x for x in self.inputs if x is not None]

    @property
    def absent(self) -> int:
        return sum(1 << index for index, x in enumerate(self.inputs) if x is None)

    @property
    def numbers(self) -> tuple[float, ...]:
        own: tuple[float, ...] = self.op.numbers
        return (self.steps.epsilon, self.steps.activation.parameter, *own) if self.steps else own

    @property
    def text(self) -> str:
        own: str = self.op.text
        return f"{self.steps.activation.name} {own}" if self.steps else own

    @property
    def recipe(self) -> Recipe:
        assert self.steps is not None
        return Recipe(self.steps, *self.inputs[:TENSORS])

    @property
    def operands(self) -> tuple[Any, ...]:
        """The inputs, with a recipe's x in that recipe's place."""
        return (self.inputs[0], *self.inputs[TENSORS:]) if self.steps else self.inputs

    def through(self, recipe: Recipe | None) -> "Request":
        """With x made on the way, if its kernel can do that."""
        if recipe is None or self.steps is None:
            return self
        return self._replace(inputs=(*recipe.tensors, *self.inputs[TENSORS:]), steps=recipe.steps)

    def bare(self) -> "Request":
        """Hashable, with no tensors."""
        return self._replace(inputs=marks(self.inputs))

    def with_tensors(self, tensors: Sequence[Any]) -> "Request":
        return self._replace(inputs=filled(self.inputs, tensors))


def marks(items: Sequence[Any]) -> tuple[bool | None, ...]:
    return tuple(None if x is None else True for x in items)


def filled(places: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The tensors in turn, with None where `places` has it."""
    rest = iter(tensors)
    return tuple(None if place is None else next(rest) for place in places)


def reader(op: Any, name: str, inputs: Sequence[Any], *outputs: Output) -> Request:
    """For a kernel that can make its first input on the way."""
    slots = (inputs[0], *[None] * (TENSORS - 1), *inputs[1:])
    return Request(op, name, slots, outputs, Steps())


class Run(Protocol):
    def __call__(self, request: Request, after: Sequence[Any] = ()) -> list[Any]:
        """Where the framework chooses the order, it starts once `after` have been made."""


class Upstream(NamedTuple):
    """What a backward pass is asked."""

    dy: Any
    skip: Any  # the gradient of x's later uses, or None
    shape: tuple[Any, ...]  # x's
    needed: Sequence[bool]  # for each operand


class Function(Protocol):
    """A kernel with its gradient. It is hashable, and its first operand is x."""

    @property
    def name(self) -> str:
        """That of the forward request."""

    def forward(self, *operands: Any) -> Request:
        """Its `operands` are those given. y comes first, and other outputs have no gradient."""

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        """If its requests read x through a recipe, the first is x or None."""

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        """The operands' gradients. It may leave out the last."""


# An output at this index is x plus an addend. It is passed on in x's place, with its gradient.
SUM = 2


class Application(NamedTuple):
    """A function as a backend differentiates it. Its operands end with a recipe's tensors."""

    function: Function
    steps: Steps | None = None  # that recipe's
    passes_on: bool = False
    sums: bool = False

    def split(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], Recipe | None]:
        if self.steps is None:
            return tensors, None
        return tensors[:-TENSORS], Recipe(self.steps, *tensors[-TENSORS:])

    def request(self, operands: Sequence[Any], prunes: bool) -> Request:
        """Where the framework `prunes` what goes unused, x itself is never made."""
        own, recipe = self.split(operands)
        # With a residual, x has other uses.
        if not prunes or recipe is None or recipe.residual is not None:
            return self.function.forward(*own)
        return self.function.forward(recipe.x, *own[1:]).through(recipe)

    def keep(self, operands: Sequence[Any], outputs: Any, needed: Sequence[bool]) -> list[Any]:
        own, recipe = self.split(operands)
        kept = list(self.function.keep(own, outputs, needed))
        if recipe is None:
            return kept
        return [None, *kept[1:], *(recipe.tensors if kept[0] is not None else [None] * TENSORS)]

    def backward(self, run: Run, kept: Sequence[Any], up: Upstream) -> list[Any]:
        """Has an entry for each operand but the recipe's."""
        own, recipe = self.split(kept)

        def through(request: Request, after: Sequence[Any] = ()) -> list[Any]:
            return run(request.through(recipe), after)

        found = self.function.backward(through, (recipe.x, *own[1:]) if recipe else own, up)
        padded = [*found, *[None] * len(up.needed)]
        return [
            gradient if need else None for gradient, need in zip(padded, up.needed, strict=False)
        ]


class Binding(NamedTuple):
    """What a backend does for the kernels."""

    # (application, operands) gives the outputs, and x or its sum if that is passed on.
    apply: Callable[[Application, Sequence[Any]], tuple[Sequence[Any], Any]]
    # Whether a gradient is likely to be taken through any of some tensors, which may be None.
    differentiates: Callable[[Sequence[Any]], bool]

    def call(
        self,
        function: Function,
        operands: Sequence[Any],
        recipe: Recipe | None = None,
        passes_on: bool = False,
        sums: bool = False,
    ) -> tuple[Sequence[Any], Any]:
        passes_on = sums or (passes_on and self.differentiates(operands[:1]))
        application = Application(function, recipe.steps if recipe else None, passes_on, sums)
        return self.apply(application, (*operands, *(recipe.tensors if recipe else ())))
