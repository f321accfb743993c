"""y = activation(normalize(x) * gamma + beta + residual), for x of [rows, channels].

Each direction takes two passes. A program has WIDTH channels of a chunk of `span` rows, and walks
it in tiles of HEIGHT rows. The first pass leaves each chunk's sums in `parts`. There are at most
HEIGHT chunks, so in the second pass each program merges its channels' sums as one tile. No program
waits for another, and the order of every sum follows from the shape alone.

The channel count comes as `groups * ALIGN`, which shows the compiler how wide a load may be.
`residual` may be None. Loops are `while`s, since the interpreter of
Triton 3.6 can't run a `for` to a bound that is an argument.
"""

import triton
import triton.language as tl

from keras_fastnorm.backends.torch.triton import activations

# One compiled kernel serves every size, and vectors that start anywhere.
_kernel = triton.jit(
    do_not_specialize=["rows", "groups", "span"],
    do_not_specialize_on_alignment=["mean", "variance", "gamma", "beta"],
)


@triton.jit
def _share(
    rows: tl.tensor, groups: tl.tensor, span: tl.tensor, ALIGN: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """The channel count; and this program's channels, its chunk, and that chunk's rows."""
    channels = groups.to(tl.int64) * ALIGN
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(channels, WIDTH)
    chunk = program // blocks
    c = program % blocks * WIDTH + tl.arange(0, WIDTH)
    return channels, c, chunk, chunk * span, tl.minimum(chunk * span + span, rows)


@triton.jit
def tile(
    start: tl.tensor, stop: tl.tensor, c: tl.tensor, channels: tl.tensor, HEIGHT: tl.constexpr
) -> tuple:
    """A tile's offsets, and which of them exist."""
    row = start + tl.arange(0, HEIGHT)[:, None]
    return row * channels + c[None, :], (row < stop) & (c < channels)[None, :]


@triton.jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def _affine(
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
) -> tuple:
    """1 / deviation, and the scale and offset of z = fma(x - mean, scale, offset) in all passes."""
    inverse = tl.div_rn(tl.full(c.shape, 1.0, tl.float32), tl.sqrt_rn(variance + epsilon))
    scale = read(gamma + c, c < channels) * inverse
    return inverse, scale[None, :], read(beta + c, c < channels)[None, :]


@_kernel
def moments(
    x: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    groups: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Each chunk's moments, summed about the mean of its first tile to avoid cancellation."""
    channels, c, chunk, start, stop = _share(rows, groups, span, ALIGN, WIDTH)
    count = (stop - start).to(tl.float32)
    at, there = tile(start, stop, c, channels, HEIGHT)
    shift = tl.sum(read(x + at, there), 0) / tl.minimum(count, HEIGHT)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    squares = tl.zeros((HEIGHT, WIDTH), tl.float32)
    while start < stop:
        at, there = tile(start, stop, c, channels, HEIGHT)
        shifted = tl.where(there, read(x + at, there) - shift[None, :], 0.0)
        total += shifted
        squares += shifted * shifted
        start += HEIGHT
    drift = tl.div_rn(tl.sum(total, 0), count)
    # abs, since rounding can leave a constant channel's variance just below zero.
    variance = tl.abs(tl.div_rn(tl.sum(squares, 0), count) - drift * drift)
    own = parts + chunk * 3 * channels + c
    tl.store(own, shift, c < channels)
    tl.store(own + channels, drift, c < channels)
    tl.store(own + 2 * channels, variance, c < channels)


@triton.jit
def _merged_moments(
    parts: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tuple:
    """The batch's mean and variance."""
    chunk = tl.arange(0, HEIGHT)[:, None].to(tl.int64)
    count = tl.maximum(tl.minimum(rows - chunk * span, span), 0)
    weight = tl.div_rn(count.to(tl.float32), rows.to(tl.float32))
    at, there = parts + chunk * 3 * channels + c[None, :], (count > 0) & (c < channels)[None, :]
    shifts = read(at, there)
    center = tl.sum(shifts * weight, 0)
    means = tl.where(there, shifts - center[None, :], 0.0) + read(at + channels, there)
    drift = tl.sum(means * weight, 0)
    apart = means - drift[None, :]
    return center + drift, tl.sum((read(at + 2 * channels, there) + apart * apart) * weight, 0)


@_kernel
def forward(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.float32,
    parameter: tl.float32,
    rows: tl.int64,
    groups: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Normalizes. With `parts` it merges and writes the statistics; without, it reads them."""
    channels, c, chunk, start, stop = _share(rows, groups, span, ALIGN, WIDTH)
    if parts is None:
        center, spread = read(mean + c, c < channels), read(variance + c, c < channels)
    else:
        center, spread = _merged_moments(parts, rows, span, c, channels, HEIGHT)
        writes = c < tl.where(chunk == 0, channels, 0)
        tl.store(mean + c, center, writes)
        tl.store(variance + c, spread, writes)
    _, scale, offset = _affine(spread, gamma, beta, epsilon, c, channels)
    while start < stop:
        at, there = tile(start, stop, c, channels, HEIGHT)
        z = tl.fma(read(x + at, there) - center[None, :], scale, offset)
        if residual is not None:
            z += read(residual + at, there)
        tl.store(y + at, activations.value(z, parameter, ACTIVATION), there)
        start += HEIGHT


@_kernel
def gradient_sums(
    dy: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    dz: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.float32,
    parameter: tl.float32,
    lower_slope: tl.float32,
    upper_slope: tl.float32,
    rows: tl.int64,
    groups: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Sums g and g * (x - mean), where g is the gradient before the activation.

    `y`, if given, stands in for z. `dz`, if given, gets g, which is the residual's gradient. `dx`
    is given for a frozen norm, whose input gradient needs no sums.
    """
    channels, c, chunk, start, stop = _share(rows, groups, span, ALIGN, WIDTH)
    center, spread = read(mean + c, c < channels), read(variance + c, c < channels)
    _, scale, offset = _affine(spread, gamma, beta, epsilon, c, channels)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    while start < stop:
        at, there = tile(start, stop, c, channels, HEIGHT)
        centered = tl.where(there, read(x + at, there) - center[None, :], 0.0)
        z = tl.fma(centered, scale, offset) if y is None else read(y + at, there)
        if residual is not None:
            z += read(residual + at, there)
        g = activations.backward(
            read(dy + at, there), z, parameter, lower_slope, upper_slope, ACTIVATION
        )
        if dz is not None:
            tl.store(dz + at, g, there)
        if dx is not None:
            tl.store(dx + at, g * scale, there)
        total += g
        products += g * centered
        start += HEIGHT
    own = parts + chunk * 2 * channels + c
    tl.store(own, tl.sum(total, 0), c < channels)
    tl.store(own + channels, tl.sum(products, 0), c < channels)


@_kernel
def gradients(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    parts: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.float32,
    parameter: tl.float32,
    lower_slope: tl.float32,
    upper_slope: tl.float32,
    rows: tl.int64,
    groups: tl.int64,
    span: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """dx = scale * (g - mean(g) - unit * mean(g * unit)), where unit is the normalized x.

    A frozen norm passes no `dx`.
    """
    channels, c, chunk, start, stop = _share(rows, groups, span, ALIGN, WIDTH)
    center, spread = read(mean + c, c < channels), read(variance + c, c < channels)
    inverse, scale, offset = _affine(spread, gamma, beta, epsilon, c, channels)
    each = tl.arange(0, HEIGHT)[:, None].to(tl.int64)
    at = each * 2 * channels + c[None, :]
    there = (each * span < rows) & (c < channels)[None, :]
    total = tl.sum(read(parts + at, there), 0)
    products = tl.sum(read(parts + at + channels, there), 0) * inverse
    writes = c < tl.where(chunk == 0, channels, 0)
    tl.store(dgamma + c, products, writes)
    tl.store(dbeta + c, total, writes)
    if dx is not None:
        slope = tl.div_rn(products * inverse, rows.to(tl.float32))
        level = tl.div_rn(total, rows.to(tl.float32))
        while start < stop:
            at, there = tile(start, stop, c, channels, HEIGHT)
            centered = read(x + at, there) - center[None, :]
            z = tl.fma(centered, scale, offset)
            g = activations.backward(
                read(dy + at, there), z, parameter, lower_slope, upper_slope, ACTIVATION
            )
            tl.store(dx + at, (g - level[None, :] - centered * slope[None, :]) * scale, there)
            start += HEIGHT
