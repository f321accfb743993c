"""y = activation(normalize(x + addend) * gamma + beta + residual), by each sample's own statistics.

Layer and RMS norms hold whole rows in a tile, so each direction takes one pass. A group norm's
program walks one group of one sample twice. Backward, each program leaves its sums for gamma and
beta in `parts`, so none waits for another, and the order of every sum follows from the shape alone.

Widths come as `units * ALIGN`, as in norm.py. `statistics` holds a mean and an inverse deviation
for each row or group. `residual`, `addend`, `total`, `skip` and `dresidual` may be None.
"""

import triton
import triton.language as tl

from keras_fastnorm.backends.torch.triton import activations
from keras_fastnorm.backends.torch.triton.norm import read, tile

_kernel = triton.jit(
    do_not_specialize=["rows", "units", "span", "groups"],
    do_not_specialize_on_alignment=["gamma", "beta"],
)


@triton.jit
def _summed(x: tl.tensor, addend: tl.tensor, at: tl.tensor, there: tl.tensor) -> tl.tensor:
    """x + addend, rounded to x's dtype, since the backward pass reads the stored sum."""
    values = read(x + at, there)
    if addend is not None:
        values = (values + read(addend + at, there)).to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _z(
    unit: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    residual: tl.tensor,
    at: tl.tensor,
    there: tl.tensor,
) -> tl.tensor:
    z = tl.fma(unit, scale, offset)
    if residual is not None:
        z += read(residual + at, there)
    return z


@triton.jit
def _write(target: tl.tensor, values: tl.tensor, at: tl.tensor, there: tl.tensor) -> None:
    if target is not None:
        tl.store(target + at, values.to(target.dtype.element_ty), there)


@triton.jit
def _affine(gamma: tl.tensor, beta: tl.tensor, c: tl.tensor, end: tl.tensor) -> tuple:
    return read(gamma + c, c < end)[None, :], read(beta + c, c < end)[None, :]


@_kernel
def rows_forward(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    total: tl.tensor,
    epsilon: tl.float32,
    p: tl.float32,
    rows: tl.int64,
    units: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    NAME: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    width, c = units.to(tl.int64) * ALIGN, tl.arange(0, WIDTH)
    start = tl.program_id(0).to(tl.int64) * span
    at, there = tile(start, rows, c, width, HEIGHT)
    values = _summed(x, addend, at, there)
    _write(total, values, at, there)
    count, mean = width.to(tl.float32), tl.zeros((HEIGHT,), tl.float32)
    if CENTERED:
        mean = tl.div_rn(tl.sum(values, 1), count)
        # A second pass over the centered values corrects the first mean's rounding error.
        mean += tl.div_rn(tl.sum(tl.where(there, values - mean[:, None], 0.0), 1), count)
        values = tl.where(there, values - mean[:, None], 0.0)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(values * values, 1), count) + epsilon))
    row = start + tl.arange(0, HEIGHT)
    tl.store(statistics + 2 * row, mean, row < rows)
    tl.store(statistics + 2 * row + 1, inverse, row < rows)
    scale, offset = _affine(gamma, beta, c, width)
    z = _z(values * inverse[:, None], scale, offset, residual, at, there)
    _write(y, activations.value(z, p, NAME), at, there)


@_kernel
def rows_backward(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    residual: tl.tensor,
    statistics: tl.tensor,
    dy: tl.tensor,
    skip: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    dresidual: tl.tensor,
    p: tl.float32,
    lower_slope: tl.float32,
    upper_slope: tl.float32,
    rows: tl.int64,
    units: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    NAME: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    """With h = dz * gamma: dx = inverse * (h - mean(h) - unit * mean(h * unit))."""
    width, c, program = (
        units.to(tl.int64) * ALIGN,
        tl.arange(0, WIDTH),
        tl.program_id(0).to(tl.int64),
    )
    start, count = program * span, width.to(tl.float32)
    stop = tl.minimum(start + span, rows)
    scale, offset = _affine(gamma, beta, c, width)
    dgamma, dbeta = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    while start < stop:
        at, there = tile(start, stop, c, width, HEIGHT)
        row = start + tl.arange(0, HEIGHT)
        mean = read(statistics + 2 * row, row < stop)[:, None]
        inverse = read(statistics + 2 * row + 1, row < stop)[:, None]
        unit = tl.where(there, (read(x + at, there) - mean) * inverse, 0.0)
        z = _z(unit, scale, offset, residual, at, there)
        dz = activations.backward(read(dy + at, there), z, p, lower_slope, upper_slope, NAME)
        _write(dresidual, dz, at, there)
        dgamma += dz * unit
        dbeta += dz
        h = dz * scale
        own = h - unit * (tl.sum(h * unit, 1) / count)[:, None]
        if CENTERED:
            own -= (tl.sum(h, 1) / count)[:, None]
        own *= inverse
        if skip is not None:
            own += read(skip + at, there)
        _write(dx, own, at, there)
        start += HEIGHT
    tl.store(parts + 2 * program * width + c, tl.sum(dgamma, 0), c < width)
    tl.store(parts + (2 * program + 1) * width + c, tl.sum(dbeta, 0), c < width)


@triton.jit
def _group(
    units: tl.tensor, span: tl.tensor, groups: tl.tensor, ALIGN: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """The channel count; this program's channels and their end; its first row; and its size."""
    width, program = units.to(tl.int64) * ALIGN, tl.program_id(0).to(tl.int64)
    left = program % groups * width
    size = (span * width).to(tl.float32)
    return width * groups, left + tl.arange(0, WIDTH), left + width, program // groups * span, size


@triton.jit
def _group_tile(
    start: tl.tensor,
    stop: tl.tensor,
    c: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tuple:
    row = start + tl.arange(0, HEIGHT)[:, None]
    return row * channels + c[None, :], (row < stop) & (c < end)[None, :]


@_kernel
def groups_forward(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    total: tl.tensor,
    epsilon: tl.float32,
    p: tl.float32,
    groups: tl.int64,
    units: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """A group norm. It sums about the mean of the first tile, to avoid cancellation."""
    channels, c, end, first, size = _group(units, span, groups, ALIGN, WIDTH)
    start, stop = first, first + span
    at, there = _group_tile(start, stop, c, end, channels, HEIGHT)
    shift = tl.sum(_summed(x, addend, at, there)) / tl.sum(there.to(tl.float32))
    sums, squares = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    while start < stop:
        at, there = _group_tile(start, stop, c, end, channels, HEIGHT)
        shifted = tl.where(there, _summed(x, addend, at, there) - shift, 0.0)
        sums += shifted
        squares += shifted * shifted
        start += HEIGHT
    drift = tl.div_rn(tl.sum(sums), size)
    variance = tl.abs(tl.div_rn(tl.sum(squares), size) - drift * drift)
    mean, inverse = shift + drift, tl.div_rn(1.0, tl.sqrt_rn(variance + epsilon))
    tl.store(statistics + 2 * tl.program_id(0).to(tl.int64), mean)
    tl.store(statistics + 2 * tl.program_id(0).to(tl.int64) + 1, inverse)
    scale, offset = _affine(gamma, beta, c, end)
    start = first
    while start < stop:
        at, there = _group_tile(start, stop, c, end, channels, HEIGHT)
        values = _summed(x, addend, at, there)
        _write(total, values, at, there)
        z = _z((values - mean) * inverse, scale, offset, residual, at, there)
        _write(y, activations.value(z, p, NAME), at, there)
        start += HEIGHT


@_kernel
def groups_backward(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    residual: tl.tensor,
    statistics: tl.tensor,
    dy: tl.tensor,
    skip: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    dresidual: tl.tensor,
    p: tl.float32,
    lower_slope: tl.float32,
    upper_slope: tl.float32,
    groups: tl.int64,
    units: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """As `rows_backward`, with the means over a group."""
    channels, c, end, first, size = _group(units, span, groups, ALIGN, WIDTH)
    program, start, stop = tl.program_id(0).to(tl.int64), first, first + span
    mean, inverse = tl.load(statistics + 2 * program), tl.load(statistics + 2 * program + 1)
    scale, offset = _affine(gamma, beta, c, end)
    dgamma, dbeta = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    while start < stop:
        at, there = _group_tile(start, stop, c, end, channels, HEIGHT)
        unit = tl.where(there, (read(x + at, there) - mean) * inverse, 0.0)
        z = _z(unit, scale, offset, residual, at, there)
        dz = activations.backward(read(dy + at, there), z, p, lower_slope, upper_slope, NAME)
        dgamma += dz * unit
        dbeta += dz
        start += HEIGHT
    own = parts + program // groups * 2 * channels + c
    tl.store(own, tl.sum(dgamma, 0), c < end)
    tl.store(own + channels, tl.sum(dbeta, 0), c < end)
    slope, level = tl.sum(dgamma * scale) / size, tl.sum(dbeta * scale) / size
    start = first
    while start < stop:
        at, there = _group_tile(start, stop, c, end, channels, HEIGHT)
        unit = (read(x + at, there) - mean) * inverse
        z = _z(unit, scale, offset, residual, at, there)
        dz = activations.backward(read(dy + at, there), z, p, lower_slope, upper_slope, NAME)
        _write(dresidual, dz, at, there)
        values = (dz * scale - level - unit * slope) * inverse
        if skip is not None:
            values += read(skip + at, there)
        _write(dx, values, at, there)
        start += HEIGHT
