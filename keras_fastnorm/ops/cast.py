"""A change of dtype, which is also where half precision's gradients are scaled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.tensors import dtype_of, read

# (function, gradient, x, scale) gives function(x), whose gradient is gradient(dy, scale).
WithGradient = Callable[[Callable[[Any], Any], Callable[[Any, Any], Any], Any, Any], Any]


@dataclass(frozen=True, kw_only=True)
class Cast(Op):
    """Inputs: x, and the loss scale or None.

    Small gradients vanish in float16. So they are multiplied by the scale on their way into a
    float16 part of the graph, and divided by it on their way out. No one else sees the scale.
    """

    name = "cast"

    dtype: str
    enters: bool = True  # whether the float16 part comes after it

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(shape, self.dtype),)

    def reference(self, x: Any, scale: Any = None) -> Sequence[Any]:
        return [read(x, self.dtype)]

    def scaled(self, with_gradient: WithGradient, x: Any, scale: Any) -> Any:
        """Casts x, and scales its gradient by another such cast, so second derivatives work too."""
        back = Cast(dtype=dtype_of(x), enters=not self.enters)

        def cast(x: Any) -> Any:
            y = read(x, self.dtype)
            # An overflow leaves as a NaN, since a tanh or a clip would hide an infinity.
            return y if self.enters else y + (y - y)

        def gradient(dy: Any, scale: Any) -> Any:
            if self.enters:
                return back.scaled(with_gradient, dy, scale) / read(scale, back.dtype)
            return back.scaled(with_gradient, dy * read(scale, self.dtype), scale)

        return with_gradient(cast, gradient, x, scale)
