"""Plain NumPy statements of the fused serving ops, written from the vendor's formulas alone.

They read a chip's name and core counts, never a plan.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orders
import pytest
import reference
from helpers import BF16, F16, F32
from reference import rounded

import jnpu
from jnpu import Device, Order

A2, A5, P310 = Device("Ascend910B3", 1), Device("ascend950", 1), Device("ascend310p", 1)
add = partial(rounded, np.add)
sub = partial(rounded, np.subtract)
mul = partial(rounded, np.multiply)
div = partial(rounded, np.divide)
wide = partial(rounded, np.positive)
LANES_OF_CHAINS = Order(lanes=64)
LANES_OF_FOLDS = Order(lanes=64, tree="fold")


def _elementary(fn, exact):
    """No last bit of exp or erfc is published, so jnpu's is taken, if within 1 ulp of NumPy's."""
    emulated, chunk = jax.jit(jnpu.emulate(fn, A5)), 4096

    def apply(x):
        chunks = np.resize(x, (orders.cdiv(x.size, chunk), chunk))  # One shape compiles once.
        y = np.concatenate([emulated(part) for part in chunks])[: x.size].reshape(x.shape)
        y, nearest = wide(y), rounded(exact, x)
        assert np.all((np.nextafter(nearest, y) == y) | (np.isnan(y) & np.isnan(nearest)))
        return y

    return reference.quiet(apply)


exp = _elementary(jnp.exp, np.exp)
erfc = _elementary(jax.lax.erfc, np.vectorize(math.erfc))


def cases(names, values):
    """Parametrizes a test, with chips and dtypes spelt out in its names."""

    def name(value):
        if isinstance(value, Device):
            return f"{value.soc.name}-{value.level}"
        return value.name if isinstance(value, np.dtype) else None

    return pytest.mark.parametrize(names, values, ids=name)


def is_950(device):
    return device.soc.name.startswith("Ascend950")


def store(x, dtype, device):
    return reference.store(x, dtype, device.saturates)


@reference.quiet
def ties_away(x, dtype):
    """To the nearest value of `dtype`, by arithmetic on its spacing."""
    info, x = jnp.finfo(dtype), x.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
    return reference.store(np.copysign(np.floor(abs(x) / spacing + 0.5) * spacing, x), dtype)


def row_sum(x, order):
    return reference.total(x, -1, order)[..., None]


def _rstd(mean_square, eps, device):
    z = add(mean_square, eps)
    if is_950(device):
        return rounded(lambda z: 1 / np.sqrt(z), z)
    return div(1, rounded(np.sqrt, z))


def rms_norm(x, gamma, device, eps=1e-6, dtype=None):
    """Gives y and rstd."""
    u, terms = wide(x), x.shape[-1]
    rstd = _rstd(mul(row_sum(mul(u, u), orders.norm(device, terms)), 1 / terms), eps, device)
    return store(mul(mul(u, rstd), wide(gamma)), dtype or x.dtype, device), rstd


def add_rms_norm(x1, x2, gamma, device, eps=1e-6):
    """Gives y, rstd and the sum x."""
    dtype, terms, rows = x1.dtype, x1.shape[-1], math.prod(x1.shape[:-1])
    unrounded = add(wide(x1), wide(x2))
    x = store(unrounded, dtype, device)
    if is_950(device):
        return *rms_norm(unrounded, gamma, device, eps, dtype), x

    longest_whole, tile = (10240, 9696) if dtype == F32 else (12288, 12096)
    summed = scaled = wide(x)
    order = LANES_OF_CHAINS
    if terms > longest_whole:
        order = Order(orders.cdiv(terms, orders.cdiv(terms, tile)), lanes=64)
        if dtype == BF16:
            summed = unrounded
    elif dtype == BF16 and terms > 2000 and rows > device.soc.vector_cores:
        summed = scaled = unrounded
    rstd = _rstd(row_sum(mul(mul(summed, summed), 1 / terms), order), eps, device)
    normalized = store(mul(scaled, rstd), dtype, device)
    return store(mul(wide(normalized), wide(gamma)), dtype, device), rstd, x


def sigmoid(x):
    return div(1, add(1, exp(-x)))


def swiglu(x, device, axis=-1):
    a, b = np.split(wide(x), 2, axis)
    by_reciprocal = x.dtype == F32 and not is_950(device)
    gate = mul(sigmoid(a), a) if by_reciprocal else div(a, add(1, exp(-a)))
    return store(mul(gate, b), x.dtype, device)


def gelu(x, device, approximate=False):
    u = wide(x)
    if approximate:
        inner = add(u, mul(0.044715, mul(mul(u, u), u)))
        y = div(u, add(1, exp(mul(-1.595769121, inner))))
    else:
        y = mul(mul(0.5, u), erfc(mul(-math.sqrt(0.5), u)))
    return store(y, x.dtype, device)


def rotary(x, cos, sin, device, mode="half"):
    cos, sin = (wide(table.astype(x.dtype)) for table in (cos, sin))
    u = wide(x)
    if mode == "half":
        first, second = np.split(u, 2, -1)
        turned = np.concatenate([-second, first], -1)
    else:
        turned = np.stack([-u[..., 1::2], u[..., ::2]], -1).reshape(u.shape)
    return store(add(mul(u, cos), mul(turned, sin)), x.dtype, device)


def best(scores, k):
    """The places of the `k` largest, largest first. Of equal scores the lower index wins."""
    return np.argsort(-scores, -1, kind="stable")[..., :k].astype(np.int32)


def _exponentials(logits):
    x = wide(logits)
    weights = exp(sub(x, x.max(-1, keepdims=True)))
    return weights, row_sum(weights, LANES_OF_CHAINS)


def softmax_gate(logits, k):
    """`npu_moe_gating_top_k_softmax`: weights and experts."""
    p, count = div(*_exponentials(logits)), logits.shape[-1]
    general_kernel = count > 1024 or count % 8 != 0 or k > 8
    if general_kernel and logits.dtype == F16:
        p = p.astype(F16).astype(F32)
    experts = best(p, k)
    return reference.store(np.take_along_axis(p, experts, -1), logits.dtype), experts


def grouped_gate(
    logits,
    k,
    *,
    score="softmax",
    bias=None,
    groups=1,
    best_groups=1,
    group_score="max",
    scale=1.0,
    eps=1e-20,
):
    """`npu_moe_gating_top_k`: weights, experts and every expert's score."""
    if score == "sigmoid":
        p = sigmoid(wide(logits))
    else:
        weights, total = _exponentials(logits)
        p = mul(weights, div(1, total))
    biased = p if bias is None else add(p, wide(bias))

    size = logits.shape[-1] // groups
    ranked = np.sort(biased.reshape(len(p), groups, size), -1)
    merit = ranked[..., -1] if group_score == "max" else add(ranked[..., -1], ranked[..., -2])
    kept = np.zeros(merit.shape, bool)
    np.put_along_axis(kept, best(merit, best_groups), True, -1)
    experts = best(np.where(kept.repeat(size, -1), biased, -np.inf), k)

    weights = np.take_along_axis(p, experts, -1)
    if score == "sigmoid":
        weights = div(weights, add(reference.pairs(list(weights.T))[:, None], eps))
    return reference.store(mul(weights, scale), logits.dtype), experts, p


def permute(tokens, experts, count):
    """Gives the rows sorted by expert, each slot's row, and each expert's load."""
    slots = np.argsort(experts.ravel(), kind="stable")
    places = np.argsort(slots).reshape(experts.shape).astype(np.int32)
    loads = np.bincount(experts.ravel(), minlength=count).astype(np.int32)
    return tokens[slots // experts.shape[1]], places, loads


def unpermute(rows, places, weights=None):
    out = np.zeros((len(places), rows.shape[1]), F32)
    for token, choice in np.ndindex(places.shape):
        weight = 1 if weights is None else wide(weights[token, choice])
        if weight == 0 or places[token, choice] >= len(rows):
            continue
        term = mul(wide(rows[places[token, choice]]), weight)
        out[token] = term if choice == 0 else add(out[token], term)
    return reference.store(out, rows.dtype)


def finalize_routing(rows, places, skips=(), bias=None, scales=None, experts=None):
    """`places` is `[tokens, choices]`. float16 rounds at every step; bfloat16 only at the end."""

    def step(x):
        return wide(reference.store(x, F16)) if rows.dtype == F16 else x

    total = wide(skips[0]) if skips else np.zeros((len(places), rows.shape[1]), F32)
    for skip in skips[1:]:
        total = step(add(total, wide(skip)))
    for choice in range(places.shape[1]):
        term = wide(rows[places[:, choice]])
        if bias is not None:
            term = step(add(term, wide(bias[experts[:, choice]])))
        if scales is not None:
            term = step(mul(term, wide(scales[:, choice, None])))
        total = step(add(total, term))
    return reference.store(total, rows.dtype)


def groups_of(sizes):
    ends = np.cumsum(sizes)
    return [slice(end - size, end) for size, end in zip(sizes, ends)]


def grouped_matmul(x, w, sizes, device, bias=None, out_dtype=None):
    order = Order(step=orders.cube_step(device.soc, x.dtype.name))
    out = np.zeros((len(x), w.shape[-1]), F32)
    for group, rows in enumerate(groups_of(sizes)):
        initial = F32.type(0) if bias is None else wide(bias[group])
        out[rows] = reference.products(wide(x[rows]), wide(w[group]), order, initial)
    return store(out, out_dtype or x.dtype, device)


def band(queries, keys, before=None, after=None):
    """Which keys each query sees, with the last query level with the last key."""
    ahead = np.arange(keys)[None] - np.arange(queries)[:, None] - (keys - queries)
    visible = np.ones((queries, keys), bool)
    if before is not None:
        visible &= ahead >= -before
    if after is not None:
        visible &= ahead <= after
    return visible


def attention(q, k, v, visible, device, cut=None, scale=None):
    """One sequence, as `[heads, tokens, size]`. Gives the result, each row's maximum and its sum.

    `cut` is the inference kernel's span and block. Without it this is the training kernel.
    """
    dtype, keys = q.dtype, k.shape[1]
    span, step = cut or (keys, 1024)
    narrow = reference.store if cut else ties_away
    cube = Order(step=orders.cube_step(device.soc, dtype.name))
    k, v = (np.repeat(wide(x), len(q) // len(x), 0) for x in (k, v))
    scores = mul(reference.products(wide(q), k.mT, cube), scale or q.shape[-1] ** -0.5)
    scores = np.where(visible, scores, -np.inf)

    def decay(old, new):
        return exp(sub(old, np.where(new == -np.inf, 0, new)))

    partials = []
    for begin in range(0, keys, span):
        top, weight, value = np.full((*q.shape[:2], 1), -np.inf, F32), 0, 0
        for start in range(begin, min(begin + span, keys), step):
            block = slice(start, min(start + step, begin + span))
            new = np.maximum(top, scores[..., block].max(-1, keepdims=True))
            p, old = decay(scores[..., block], new), decay(top, new)
            weight = reference.add(mul(weight, old), row_sum(p, LANES_OF_FOLDS))
            product = reference.products(wide(narrow(p, dtype)), v[:, block], cube)
            value = reference.add(mul(value, old), product)
            top = new
        partials.append((top, weight, value))
    top = np.max([part[0] for part in partials], 0)
    weight, value = (
        reference.chain([mul(part[i], decay(part[0], top)) for part in partials]) for i in (1, 2)
    )
    out = np.where(weight == 0, 0, reference.flush(div(value, weight)))
    return narrow(out, dtype), top, weight


def sequences(qs, ks, vs, device, kernel="inference", window=(None, None), scale=None):
    """Attention over lists of sequences. Below level 3 the longest one decides the cut for all."""
    kv_heads, group = len(ks) * len(ks[0]), len(qs[0]) // len(ks[0])
    most_queries, most_keys = (max(x.shape[1] for x in xs) for xs in (qs, ks))
    results = []
    for q, k, v in zip(qs, ks, vs):
        keys = k.shape[1] if device.level == 3 else most_keys
        cut = orders.attention(device, kv_heads, group, most_queries, keys)
        visible = band(q.shape[1], k.shape[1], *window)
        cut = cut if kernel == "inference" else None
        results.append(attention(q, k, v, visible, device, cut, scale)[0])
    return results


def paged(sequences, table, block_size):
    """A cache `[blocks, heads, block size, size]`. Slots that no sequence owns hold NaN."""
    heads, _, size = sequences[0].shape
    cache = np.full((table.max() + 1, heads, block_size, size), np.nan, sequences[0].dtype)
    for blocks, sequence in zip(table, sequences):
        for token in range(sequence.shape[1]):
            cache[blocks[token // block_size], :, token % block_size] = sequence[:, token]
    return cache
