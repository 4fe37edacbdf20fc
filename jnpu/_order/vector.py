"""The vector unit's executor: adds an axis of float32 terms in any form."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, Spec
from .._numerics.philox import arrival_order
from .._numerics.rounding import round_sum
from .additions import Load, add, by_pairs, load_term, loaded, wide_step
from .axes import pad_axis, split_axis
from .form import Form, Run
from .hints import as_one_kernel, materialize
from .order import Merge, power_of_two_at_least, round_up
from .platform import on_cpu

Add = Callable[[Array, Array], Array]

# How many items one pass over memory combines.
_FOLD_RADIX = 16
_PAIRS_RADIX = 8
_CHAIN_RADIX = 8
_CHAIN_RADIX_ELSEWHERE = 64
_UNROLLED_VECTORS = 32
_UNROLLED_PASSES = 6
_WORTH_A_PASS = 2**15  # Elements.
# Below this many outputs, dispatching a loop's passes costs more than running them.
_ONE_KERNEL_OUTPUTS = 2**14


def _items(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _pieces(x: Array, axis: int, width: int, load: Load) -> list[Array]:
    """Consecutive slices, each loaded by itself so that the terms never exist as a whole array."""
    count = x.shape[axis]
    starts = range(0, count, width)
    slices = [lax.slice_in_dim(x, i, min(i + width, count), axis=axis) for i in starts]
    *whole, last = map(load, slices)
    padded = pad_axis(last, axis, width)
    is_innermost = math.prod(x.shape[axis + 1 :]) == 1
    if count % width and is_innermost and len(whole) > 2 and x.size >= _WORTH_A_PASS:
        padded = materialize(padded)  # Whatever is fused with that pad runs one element at a time.
    return [*whole, padded]


def _fold(x: Array, axis: int, lanes: int, combine: Add, load: Load = loaded) -> Array:
    """Folds `axis` until at most `lanes` items remain, with several halvings in each pass."""
    while x.shape[axis] > lanes:
        width = max(lanes, power_of_two_at_least(x.shape[axis]) // _FOLD_RADIX)
        pieces = _pieces(x, axis, width, load)
        while len(pieces) > 1:
            half = power_of_two_at_least(len(pieces)) // 2
            pieces = [functools.reduce(combine, pieces[i::half]) for i in range(half)]
        x = materialize(pieces[0])
        load = loaded
    return load(x)


def _neighbours(x: Array, axis: int) -> list[Array]:
    """Array `j` holds item `j` of each group of `_PAIRS_RADIX` consecutive items."""
    return _items(split_axis(x, axis, _PAIRS_RADIX), axis + 1)


def _pairs(x: Array, axis: int, combine: Add) -> Array:
    while x.shape[axis] > _PAIRS_RADIX:
        x = materialize(by_pairs(_neighbours(x, axis), combine))
    return by_pairs(_items(x, axis), combine)


def _chain(x: Array, axis: int, step: int, combine: Add) -> Array:
    radix = _CHAIN_RADIX if on_cpu() else _CHAIN_RADIX_ELSEWHERE
    if step == 1 and x.shape[axis] <= radix:
        return functools.reduce(combine, _items(x, axis))

    def extend(total: Array, terms: Array) -> tuple[Array, None]:
        if step == 1:
            return functools.reduce(combine, _items(terms, 0), total), None
        return wide_step(total, _items(terms.astype(F64), 0)), None

    def loop(passes: Array) -> Array:
        return lax.scan(extend, jnp.zeros(passes.shape[2:], F32), passes)[0]

    per_pass = radix if step == 1 else step
    passes = split_axis(jnp.moveaxis(x, axis, 0), 0, per_pass)  # [passes, terms, *outputs]
    outputs = passes.shape[2:]
    if math.prod(outputs) < _ONE_KERNEL_OUTPUTS:
        return as_one_kernel(loop, Spec(outputs, F32), passes)
    return loop(passes)


def _unrolled_chain(items: list[Array], combine: Add) -> Array:
    total: list[Array] = []
    for first in range(0, len(items), _UNROLLED_VECTORS):
        some = items[first : first + _UNROLLED_VECTORS]
        total = [materialize(functools.reduce(combine, total + some))]
    return total[0]


def _sum_run(x: Array, axis: int, run: Run, combine: Add, load: Load) -> Array:
    if run.start:
        x = jnp.roll(pad_axis(x, axis, round_up(run.terms, run.step)), -run.start, axis)
    count = x.shape[axis]
    if run.tree == "fold" and count == 2 * run.lanes and run.lanes > _PAIRS_RADIX:
        # The one fold step joins the first pass of pairs, so that it is never stored.
        lower, upper = (_neighbours(half, axis) for half in jnp.split(x, 2, axis))
        folded = [combine(load(a), load(b)) for a, b in zip(lower, upper)]
        x = materialize(by_pairs(folded, combine))
    elif run.tree == "fold":
        x = _fold(x, axis, run.lanes, combine, load)
    elif run.step == 1 and count <= _UNROLLED_VECTORS * run.lanes * min(
        run.lanes, _UNROLLED_PASSES
    ):
        x = _unrolled_chain(_pieces(x, axis, run.lanes, load), combine)
    else:
        x = _chain(split_axis(load(x), axis, run.lanes), axis, run.step, combine)
    return _pairs(x, axis, combine)


def merge(
    partials: Array, axis: int, how: Merge, key: Array | None = None, combine: Add = add
) -> Array:
    """Combines the partial sums along `axis`. Leading axes of `key` match those of `partials`."""
    axis %= partials.ndim
    if how == "fold":
        return _fold(partials, axis, 1, combine).squeeze(axis)
    if how == "arrival":
        assert key is not None
        arrival = arrival_order(key, partials.shape[axis])  # [*launches, slices]
        others = [i for i in range(key.ndim - 1, partials.ndim) if i != axis]
        arrival = jnp.expand_dims(arrival, others)
        partials = jnp.take_along_axis(partials, arrival, axis, mode="clip")
    return _chain(partials, axis, 1, combine)


def _sum(x: Array, axis: int, form: Form, key: Array | None, combine: Add, load: Load) -> Array:
    if isinstance(form, Run):
        return _sum_run(x, axis, form, combine, load)
    partials = []
    begin = 0
    for inner, repeats in form.parts:
        # Equal slices are summed side by side, as [..., repeats, terms, ...].
        end = begin + repeats * inner.terms
        slices = split_axis(lax.slice_in_dim(x, begin, end, axis=axis), axis, inner.terms)
        partials.append(_sum(slices, axis + 1, inner, None, combine, load))
        begin = end
    return merge(lax.concatenate(partials, axis), axis, form.merge, key, combine)


def sum_axis(
    x: Array,
    axis: int,
    form: Form,
    key: Array | None = None,
    dtype: np.dtype = F32,
    load: Load = load_term,
) -> Array:
    """Sums `load(x)` along `axis` into float32, rounding each addition to `dtype`. Zero is +0."""
    axis %= x.ndim
    assert x.shape[axis] == form.terms
    if x.size == 0:
        return jnp.zeros(x.shape[:axis] + x.shape[axis + 1 :], F32)
    combine = functools.partial(add, dtype=dtype)
    return round_sum(_sum(x, axis, form, key, combine, load))
