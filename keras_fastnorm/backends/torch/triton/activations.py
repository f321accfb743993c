"""Activations that run inside the norm's kernels, by their names in ops/activations.py.

`p` is the activation's one parameter. A NaN in z must reach the value. csrc/fastnorm.h says where
the kinks are.
"""

import triton
import triton.language as tl

_ROOT = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _clamped(z: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, tl.where(z > cap, cap, z))


@triton.jit
def _below(z: tl.tensor) -> tl.tensor:
    """The normal distribution function."""
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _near_below(z: tl.tensor) -> tl.tensor:
    """The tanh approximation of the normal distribution function, written as a sigmoid."""
    return 1 / (1 + tl.exp(-_ROOT * z * (1 + _CUBIC * z * z)))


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
    elif NAME == "gelu":
        z = z * _below(z)
    elif NAME == "approximate_gelu":
        z = z * _near_below(z)
    else:
        tl.static_assert(NAME == "linear")
    return z


@triton.jit
def backward(
    dy: tl.tensor,
    z: tl.tensor,
    p: tl.tensor,
    lower_slope: tl.tensor,
    upper_slope: tl.tensor,
    NAME: tl.constexpr,
) -> tl.tensor:
    """dy times the derivative at z. The two slopes are those exactly at the kinks."""
    if NAME == "relu":
        dy = tl.where(z > 0, dy, 0.0)
    elif NAME == "capped_relu":
        slope = tl.where(z == 0, lower_slope, tl.where(z == p, upper_slope, 0.0))
        # An infinite dy must give no NaN on a flat part.
        dy = tl.where((z > 0) & (z < p), dy, tl.where(slope == 0, 0.0, dy * slope))
    elif NAME == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * tl.where(z == 0, lower_slope, p))
    elif NAME == "silu":
        sigmoid = 1 / (1 + tl.exp(-z))
        dy = dy * sigmoid * (1 + z * (1 - sigmoid))
    elif NAME == "hard_silu":
        slope = tl.where(z == -3, lower_slope, tl.where(z == 3, upper_slope, z * (1 / 3) + 0.5))
        dy = tl.where(z < -3, 0.0, tl.where(z > 3, dy, dy * slope))
    elif NAME == "gelu":
        dy = dy * (_below(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif NAME == "approximate_gelu":
        share = _near_below(z)
        dy = dy * share * (1 + z * (1 - share) * _ROOT * (1 + 3 * _CUBIC * z * z))
    else:
        tl.static_assert(NAME == "linear")
    return dy
