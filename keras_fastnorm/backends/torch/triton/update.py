"""An optimizer's passes over many float32 variables at once, in place.

A program has one chunk of CHUNK elements. `chunks` holds each chunk's variable, and `table` has a
row of int64s for each variable, with the columns below. `scalars` has the step's own, and then the
rule's. Sums are made for each chunk and then merged in order, so they need no atomics.
"""

import triton
import triton.language as tl

from keras_fastnorm.backends.torch.triton import rules

CHUNK = tl.constexpr(2048)

# The first four are numbers, and the rest addresses. ALIGNED: whether all are multiples of 16.
SIZE, FIRST_CHUNK, DECAYS, ALIGNED, GRADIENT, WEIGHTS, AVERAGE, STATE = map(tl.constexpr, range(8))
COLUMNS = tl.constexpr(10)

RATE, LOSS_SCALE, DECAY, CLIP, EMA_MOMENTUM, OVERWRITE, RULE = map(tl.constexpr, range(7))

_kernel = triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["parts"])


@triton.jit
def _share(table: tl.tensor, chunks: tl.tensor) -> tuple:
    """This program's variable and its row; where the chunk starts; and whether it is whole."""
    variable = tl.load(chunks + tl.program_id(0))
    row = table + variable * COLUMNS
    start = (tl.program_id(0) - tl.load(row + FIRST_CHUNK)) * CHUNK
    whole = (start + CHUNK <= tl.load(row + SIZE)) & (tl.load(row + ALIGNED) != 0)
    return variable, row, start, whole


@triton.jit
def _elements(row: tl.tensor, column: tl.tensor, start: tl.tensor, WHOLE: tl.constexpr) -> tuple:
    """A chunk's pointers and their mask. Only a whole chunk can be read 16 bytes at a time."""
    first = tl.load(row + column).to(tl.pointer_type(tl.float32))
    at = start + tl.arange(0, CHUNK)
    if WHOLE:
        first, there = tl.multiple_of(first, 16), tl.full((CHUNK,), True, tl.int1)
    else:
        there = at < tl.load(row + SIZE)
    return first + at, there


@triton.jit
def _read(row: tl.tensor, column: tl.tensor, start: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    pointers, there = _elements(row, column, start, WHOLE)
    return tl.load(pointers, there, 0.0)


@triton.jit
def _write(
    row: tl.tensor, column: tl.tensor, start: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr
) -> None:
    pointers, there = _elements(row, column, start, WHOLE)
    tl.store(pointers, values, there)


@_kernel
def squares(table: tl.tensor, chunks: tl.tensor, scalars: tl.tensor, parts: tl.tensor) -> None:
    """Sums the squares of each chunk's unscaled gradients into `parts`."""
    _, row, start, whole = _share(table, chunks)
    g = _read(row, GRADIENT, start, True) if whole else _read(row, GRADIENT, start, False)
    g = tl.div_rn(g, tl.load(scalars + LOSS_SCALE))
    tl.store(parts + tl.program_id(0), tl.sum(g * g))


@_kernel
def norms(table: tl.tensor, parts: tl.tensor, roots: tl.tensor, count: tl.int64) -> None:
    """The root of the sum of each variable's `parts`; with no `table`, of all `count` of them."""
    if table is None:
        start, stop = count.to(tl.int64) * 0, count.to(tl.int64)
    else:
        row = table + tl.program_id(0) * COLUMNS
        start = tl.load(row + FIRST_CHUNK)
        stop = start + tl.cdiv(tl.load(row + SIZE), CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    while start < stop:
        at = start + tl.arange(0, CHUNK)
        total += tl.load(parts + at, at < stop, 0.0)
        start += CHUNK
    tl.store(roots + tl.program_id(0), tl.sqrt_rn(tl.sum(total)))


@triton.jit
def _clipped(
    g: tl.tensor, limit: tl.tensor, roots: tl.tensor, variable: tl.tensor, CLIPPING: tl.constexpr
) -> tl.tensor:
    if CLIPPING == "value":
        g = tl.where(g < -limit, -limit, tl.where(g > limit, limit, g))
    elif CLIPPING == "norm":
        norm = tl.load(roots + variable)
        g = tl.div_rn(g * limit, tl.where(norm < limit, limit, norm))
    elif CLIPPING == "global_norm":
        norm = tl.load(roots)
        # As in Keras, a norm that is not finite spoils every gradient.
        g *= tl.where(norm > limit, tl.div_rn(limit, norm), 1.0) + (norm - norm)
    return g


@triton.jit
def _finish(
    row: tl.tensor,
    start: tl.tensor,
    w: tl.tensor,
    scalars: tl.tensor,
    EMA: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Stores the new weights, and moves their average toward them."""
    if EMA:
        momentum = tl.load(scalars + EMA_MOMENTUM)
        average = momentum * _read(row, AVERAGE, start, WHOLE) + (1 - momentum) * w
        _write(row, AVERAGE, start, average, WHOLE)
        w = tl.where(tl.load(scalars + OVERWRITE) != 0, average, w)
    _write(row, WEIGHTS, start, w, WHOLE)


@triton.jit
def _update_chunk(
    variable: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    scalars: tl.tensor,
    roots: tl.tensor,
    trust_parts: tl.tensor,
    NAME: tl.constexpr,
    SLOTS: tl.constexpr,
    CLIPPING: tl.constexpr,
    EMA: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    # All loads come first: the compiler can't move a load past a store that may alias it.
    g, w = _read(row, GRADIENT, start, WHOLE), _read(row, WEIGHTS, start, WHOLE)
    first = _read(row, STATE, start, WHOLE) if SLOTS > 0 else g
    second = _read(row, STATE + 1, start, WHOLE) if SLOTS > 1 else g
    third = _read(row, STATE + 2, start, WHOLE) if SLOTS > 2 else g
    rate = tl.load(scalars + RATE)
    g = tl.div_rn(g, tl.load(scalars + LOSS_SCALE))
    g = _clipped(g, tl.load(scalars + CLIP), roots, variable, CLIPPING)
    w = tl.where(tl.load(row + DECAYS) != 0, w - w * tl.load(scalars + DECAY) * rate, w)
    change, first, second, third = rules.step(g, first, second, third, rate, scalars + RULE, NAME)
    if trust_parts is None:
        _finish(row, start, w - change, scalars, EMA, WHOLE)
    else:
        _write(row, WEIGHTS, start, w, WHOLE)
        change = tl.where(_elements(row, WEIGHTS, start, WHOLE)[1], change, 0.0)
        tl.store(trust_parts + tl.program_id(0), tl.sum(w * w))
        tl.store(trust_parts + tl.num_programs(0) + tl.program_id(0), tl.sum(change * change))
    if SLOTS > 0:
        _write(row, STATE, start, first, WHOLE)
    if SLOTS > 1:
        _write(row, STATE + 1, start, second, WHOLE)
    if SLOTS > 2:
        _write(row, STATE + 2, start, third, WHOLE)


@_kernel
def update(
    table: tl.tensor,
    chunks: tl.tensor,
    scalars: tl.tensor,
    roots: tl.tensor,
    trust_parts: tl.tensor,
    NAME: tl.constexpr,
    SLOTS: tl.constexpr,
    CLIPPING: tl.constexpr,
    EMA: tl.constexpr,
) -> None:
    """Unscales, clips, decays, updates and averages. `roots` are the norms that clipping needs.

    With `trust_parts` (Lamb), it only sums the squares that `trust` needs to update and average.
    """
    variable, row, start, whole = _share(table, chunks)
    if whole:
        _update_chunk(
            variable, row, start, scalars, roots, trust_parts, NAME, SLOTS, CLIPPING, EMA, True
        )
    else:
        _update_chunk(
            variable, row, start, scalars, roots, trust_parts, NAME, SLOTS, CLIPPING, EMA, False
        )


@triton.jit
def _trust_chunk(
    row: tl.tensor,
    start: tl.tensor,
    rate: tl.tensor,
    scalars: tl.tensor,
    EMA: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    m, v = _read(row, STATE, start, WHOLE), _read(row, STATE + 1, start, WHOLE)
    w = _read(row, WEIGHTS, start, WHOLE) - rate * rules.lamb_direction(m, v, scalars + RULE)
    _finish(row, start, w, scalars, EMA, WHOLE)


@_kernel
def trust(
    table: tl.tensor,
    chunks: tl.tensor,
    scalars: tl.tensor,
    weight_norms: tl.tensor,
    direction_norms: tl.tensor,
    EMA: tl.constexpr,
) -> None:
    """Lamb's last pass: w -= rate * |w| / |direction| * direction, over each whole variable."""
    variable, row, start, whole = _share(table, chunks)
    weights, direction = tl.load(weight_norms + variable), tl.load(direction_norms + variable)
    ratio = tl.where((weights > 0) & (direction > 0), tl.div_rn(weights, direction), 1.0)
    rate = ratio * tl.load(scalars + RATE)
    if whole:
        _trust_chunk(row, start, rate, scalars, EMA, True)
    else:
        _trust_chunk(row, start, rate, scalars, EMA, False)
