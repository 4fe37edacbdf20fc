"""Slow, plain NumPy statements of each order. They share no code with jnpu's executor."""

import math

import jax
import numpy as np
import orders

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


def philox(key, counter):
    """Philox4x32-10 on Python integers."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def arrival(key, count):
    """Item `i` arrives at the time that is the first word of the key's block `i`."""
    words = np.asarray(jax.random.key_data(key)).tolist()
    return sorted(range(count), key=lambda item: philox(words, (item, 0, 0, 0))[0])


@quiet
def stepped(terms, step, total):
    for i in range(0, len(terms), step):
        group = [term.astype(F64) for term in terms[i : i + step]] + [0.0] * 16
        q = [((group[j] + group[j + 1]) + group[j + 2]) + group[j + 3] for j in (0, 4, 8, 12)]
        total = flush(((q[0] + q[1]) + (q[2] + q[3])) + np.asarray(total, F64))
    return total


def cuts(count, order):
    """For each slice, the ranges of its pieces."""
    slices, begin = [], 0
    while begin < count:
        extra = order.inner_span if len(slices) < order.longer else 0
        end = min(count, begin + (order.span or count) + extra)
        edges = list(range(begin, end, order.inner_span or count))
        if order.join and len(edges) > 1 and end - edges[-1] < order.inner_span:
            edges.pop()
        slices.append(list(zip(edges, [*edges[1:], end])))
        begin = end
    return slices


def in_order(terms, order, key=None, dtype=F32, initial=None):
    """Adds a list of arrays. `initial` marks them as cube products, and starts the first chain."""
    partials = []
    for pieces in cuts(len(terms), order):
        inner_partials = []
        for begin, end in pieces:
            part = terms[begin:end]
            if order.start:
                part = part + [np.zeros_like(part[0])] * (
                    -len(part) % (order.step if initial is None else min(16, 4 * order.step))
                )
                part = part[order.start % len(part) :] + part[: order.start % len(part)]
            lanes = [part[lane :: order.lanes] for lane in range(min(order.lanes, len(part)))]
            if initial is not None or order.step > 1:
                first = initial if initial is not None and begin == 0 else F32(0)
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
def products(a, b, order, initial=F32(0), key=None):  # noqa: B008
    a, b = a.astype(F64), b.astype(F64)
    terms = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return in_order(terms, order, key, initial=initial) if terms else (a @ b).astype(F32) + initial


def through_float16(x, saturate=False):
    return store(x, np.float16, saturate).astype(F32)


def matmul(a, b, device, bias=None, out_dtype=None, layout="plain", key=None):
    """`a[..., M, K] @ b[..., K, N]`, which the chip finds stored as `layout` says."""
    cube, dtype, form = device.soc.cube, out_dtype or a.dtype, a.dtype.name
    a, b = flush(a.astype(F32)), flush(b.astype(F32))
    if form == "float32" and device.hf32:
        form = "hf32"
        a, b = (hf32(x, cube.hf32_bits, cube.hf32_ties) for x in (a, b))
    elif form == "float32" and "float32" not in device.soc.aicore.matmul:
        form = "float16"
        a, b = (through_float16(x, device.saturates) for x in (a, b))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    one_tall_matrix = math.prod(b.shape[:-2]) == 1
    sizes = (1, math.prod(batch) * m, k, n) if one_tall_matrix else (math.prod(batch), m, k, n)
    by_tile = orders.matmul(device, form, sizes, layout, bias is not None)
    tiles = orders.tile_numbers(sizes, device.soc.matmul.tile).reshape(*batch, m, n)
    initial = F32(0) if bias is None else flush(bias.astype(F32))
    result = np.zeros(tiles.shape, F32)
    for order in set(by_tile):
        takes_it = np.array([other == order for other in by_tile])[tiles]
        result = np.where(takes_it, products(a, b, order, initial, key), result)
    return store(result, dtype, device.saturates)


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
