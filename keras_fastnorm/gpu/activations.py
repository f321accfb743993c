"""Activations that run inside the norm's kernels, by their names in ops/epilogue.py.

`p` is the activation's one parameter. A NaN in z must reach the value.
"""

import triton
import triton.language as tl


@triton.jit
def _clamped(z: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, tl.where(z > cap, cap, z))


@triton.jit
def value(z: tl.tensor, p: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif NAME == "capped_relu":
        z = _clamped(z, p)
    elif NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * p)
    elif NAME == "silu":
        z = z / (1 + tl.exp(-z))
    elif NAME == "hard_silu":
        z = z * (_clamped(z + 3, 6.0) * (1 / 6))
    else:
        tl.static_assert(NAME == "linear")
    return z


@triton.jit
def backward(dy: tl.tensor, z: tl.tensor, p: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """dy times the derivative at z."""
    if NAME == "relu":
        dy = tl.where(z > 0, dy, 0.0)
    elif NAME == "capped_relu":
        dy = tl.where((z > 0) & (z < p), dy, 0.0)
    elif NAME == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * p)
    elif NAME == "silu":
        sigmoid = 1 / (1 + tl.exp(-z))
        dy = dy * sigmoid * (1 + z * (1 - sigmoid))
    elif NAME == "hard_silu":
        dy = tl.where(z <= -3, 0.0, tl.where(z >= 3, dy, dy * (z * (1 / 3) + 0.5)))
    else:
        tl.static_assert(NAME == "linear")
    return dy
