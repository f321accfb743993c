"""How a tensor can be made from others that are kept anyway, so that it needn't be itself."""

from typing import Any, NamedTuple

from keras_fastnorm.ops.epilogue import LINEAR, Activation


class Steps(NamedTuple):
    """The part of a recipe that holds no tensor."""

    epsilon: float = 0.0
    activation: Activation = LINEAR
    batch_statistics: bool = False  # whether the mean and the variance are x's own


class Recipe(NamedTuple):
    """`activation(normalize(x) + residual) * gate`, with channels last."""

    steps: Steps
    x: Any
    mean: Any = None  # the four vectors are float32, or all None
    variance: Any = None
    gamma: Any = None
    beta: Any = None
    residual: Any = None
    gate: Any = None  # [images, channels]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return tuple(self[1:])

    @property
    def vectors(self) -> tuple[Any, ...]:
        return self.mean, self.variance, self.gamma, self.beta


TENSORS = len(Recipe._fields) - 1


class Part(NamedTuple):
    """An input of a concatenation."""

    x: Any
    recipe: Recipe | None
