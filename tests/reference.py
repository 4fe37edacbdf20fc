"""Slow, plain NumPy statements of each order. They share no code with jnpu's executor."""

import jax
import numpy as np

from jnpu._numerics.philox import arrival_order

F32, F64 = np.float32, np.float64
TINY = 2.0**-126
quiet = np.errstate(all="ignore")


@quiet
def flush(x):
    return np.where(np.abs(x) < TINY, 0, x).astype(F32)


@quiet
def store(x, dtype, saturate=False):
    """Rounds float32 to `dtype`, with one NaN."""
    y = np.asarray(x, F32).astype(dtype)
    wide = y.astype(F32)
    if saturate:
        top = float(jax.numpy.finfo(dtype).max)
        return np.nan_to_num(wide, nan=0, posinf=top, neginf=-top).astype(dtype)
    return np.where(np.isnan(wide), F32(np.nan), wide).astype(dtype)


@quiet
def add(a, b, dtype=F32):
    return flush(flush(a + b).astype(dtype).astype(F32))


def chain(items, dtype=F32):
    total = items[0]
    for item in items[1:]:
        total = add(total, item, dtype)
    return total


def pairs(items, dtype=F32):
    while len(items) > 1:
        items = [chain(items[i : i + 2], dtype) for i in range(0, len(items), 2)]
    return items[0]


def fold(items, dtype=F32):
    items = list(items)
    while len(items) > 1:
        p = 1
        while 2 * p < len(items):
            p *= 2
        items = [
            add(items[i], items[i + p], dtype) if i + p < len(items) else items[i] for i in range(p)
        ]
    return items[0]


def arrival(key, count):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(arrival_order, static_argnums=1)(jax.random.key_data(key), count))


@quiet
def stepped(terms, step, total):
    for i in range(0, len(terms), step):
        group = [term.astype(F64) for term in terms[i : i + step]] + [0.0] * 16
        q = [((group[j] + group[j + 1]) + group[j + 2]) + group[j + 3] for j in (0, 4, 8, 12)]
        total = flush(((q[0] + q[1]) + (q[2] + q[3])) + np.asarray(total, F64))
    return total


def in_order(terms, order, key=None, dtype=F32, initial=None):
    """Adds a list of arrays. `initial` starts the first chain; it marks the terms as cube products."""
    partials = []
    span = order.span or len(terms)
    for begin in range(0, len(terms), span):
        piece, inner_partials = terms[begin : begin + span], []
        inner = order.inner_span or len(piece)
        for inner_begin in range(0, len(piece), inner):
            part = piece[inner_begin : inner_begin + inner]
            if order.start:
                part = part + [np.zeros_like(part[0])] * (
                    -len(part) % (order.step if initial is None else min(16, 4 * order.step))
                )
                part = part[order.start % len(part) :] + part[: order.start % len(part)]
            lanes = [part[lane :: order.lanes] for lane in range(min(order.lanes, len(part)))]
            if initial is not None or order.step > 1:
                first = initial if initial is not None and begin == inner_begin == 0 else F32(0)
                sums = [stepped(lane, order.step, first) for lane in lanes]
            else:
                sums = [(fold if order.tree == "fold" else chain)(lane, dtype) for lane in lanes]
            inner_partials.append(pairs(sums, dtype))
        partials.append(chain(inner_partials, dtype))
    if order.merge == "arrival" and len(partials) > 2:
        partials = [partials[i] for i in arrival(key, len(partials))]
    return flush((fold if order.merge == "fold" else chain)(partials, dtype))


def total(x, axis, order, key=None, dtype=F32):
    terms = list(np.moveaxis(flush(x.astype(F32)), axis, 0))
    return in_order(terms, order, key, dtype) if terms else np.zeros(np.delete(x.shape, axis), F32)


@quiet
def hf32(x, mantissa_bits, ties):
    fraction, exponent = np.frexp(x.astype(F64))
    scaled = np.ldexp(fraction, mantissa_bits + 1)
    whole = np.rint(scaled) if ties == "even" else np.trunc(scaled + np.copysign(0.5, scaled))
    return np.ldexp(whole, exponent - mantissa_bits - 1).astype(F32)


@quiet
def products(a, b, order, initial=F32(0)):  # noqa: B008
    a, b = a.astype(F64), b.astype(F64)
    terms = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return in_order(terms, order, initial=initial) if terms else (a @ b).astype(F32) + initial


def matmul(a, b, plan, bias=None):
    device = plan.device
    a, b = flush(a.astype(F32)), flush(b.astype(F32))
    if plan.inputs[0].dtype == F32 and device.hf32:
        a, b = (hf32(x, device.soc.cube.hf32_bits, device.soc.cube.hf32_ties) for x in (a, b))
    elif plan.inputs[0].dtype == F32 and "float32" not in device.soc.aicore.matmul:
        a, b = (store(x, np.float16, device.saturates).astype(F32) for x in (a, b))
    stage, shape = plan.stages[0], plan.output.shape
    initial = F32(0) if bias is None else flush(bias.astype(F32))
    each = [products(a, b, order, initial) for order in dict.fromkeys(stage.orders)]
    if len(each) > 1:
        tiles, number = np.zeros(stage.grid, int), 0
        for matrix in range(stage.grid[0]):
            for row in range(0, stage.grid[1], stage.tile[0]):
                for column in range(0, stage.grid[2], stage.tile[1]):
                    tiles[matrix, row : row + stage.tile[0], column : column + stage.tile[1]] = (
                        number
                    )
                    number += 1
        choice = tiles >= number - stage.tail if stage.tail else tiles % len(stage.orders)
        distinct = np.array(
            [list(dict.fromkeys(stage.orders)).index(order) for order in stage.orders]
        )
        each = [np.choose(distinct[choice * 1].reshape(shape), each)]
    return store(each[0], plan.output.dtype, device.saturates)


def scatter(x, index, updates, sequence, saturate=False):
    out = x.astype(F32)
    for i in sequence:
        out[index[i]] = add(flush(out[index[i]]), flush(updates[i].astype(F32)), x.dtype)
    return store(out, x.dtype, saturate)


def sklansky(items):
    if len(items) < 2:
        return items
    half = 1
    while 2 * half < len(items):
        half *= 2
    left, right = sklansky(items[:half]), sklansky(items[half:])
    return left + [add(item, left[-1]) for item in right]


def cumsum(x, span):
    items = list(np.moveaxis(flush(x.astype(F32)), -1, 0))
    slices = [
        sklansky(items[i : i + (span or len(items))])
        for i in range(0, len(items), span or len(items))
    ]
    before = [F32(0), *sklansky([piece[-1] for piece in slices])]
    return np.stack(
        [add(item, offset) for piece, offset in zip(slices, before) for item in piece], -1
    )


@quiet
def rounded(fn, *operands):
    """One float32 operation of a fused kernel, which flushes to a zero of the right sign."""
    exact = fn(*(np.asarray(x, F32).astype(F64) for x in operands))
    return np.where(np.abs(exact) < TINY, np.copysign(0, exact), exact).astype(F32)
