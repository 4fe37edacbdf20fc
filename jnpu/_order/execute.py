"""The executor: adds an axis of float32 terms in any `Order`.

Every addition rounds to nearest even and flushes subnormal results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, Spec
from .._numerics.philox import arrival_order
from .._numerics.rounding import narrow, round_sum, to_float32
from .hints import as_one_kernel, materialize
from .order import Order, cdiv, power_of_two_at_least, round_up

Add = Callable[[Array, Array], Array]
Load = Callable[[Array], Array]

_FOLD_RADIX, _PAIRS_RADIX, _UNROLLED = 16, 8, 8
_UNROLLED_VECTORS = 32
_ONE_KERNEL_OUTPUTS = 2**14


def load_term(x: Array) -> Array:
    """A stored float as a term of a sum: float32, and zero if it is subnormal."""
    return round_sum(to_float32(x))


def loaded(x: Array) -> Array:
    """For terms that are float32 and flushed already."""
    return x


def add(a: Array, b: Array, dtype: np.dtype = F32) -> Array:
    """One addition in `dtype`, on values that are held as float32."""
    total = lax.add(a, b)
    return round_sum(total) if dtype == F32 else load_term(narrow(round_sum(total), dtype))


def wide_step(accumulator: Array, terms: Sequence[Array]) -> Array:
    """Adds float64 terms to a float32 accumulator as one wide sum, rounded once.

    The fixed float64 order: chains of four consecutive terms, those by pairs, then the accumulator.
    """
    sums = [functools.reduce(lax.add, terms[i : i + 4]) for i in range(0, len(terms), 4)]
    return round_sum(lax.add(by_pairs(sums, lax.add), accumulator.astype(F64)))


def by_pairs(items: Sequence[Array], combine: Add) -> Array:
    while len(items) > 1:
        items = [functools.reduce(combine, items[i : i + 2]) for i in range(0, len(items), 2)]
    return items[0]


def pad_axis(x: Array, axis: int, size: int) -> Array:
    """Appends zeros, which change no sum."""
    padding = [(0, size - n if i == axis % x.ndim else 0, 0) for i, n in enumerate(x.shape)]
    return x if x.shape[axis] == size else lax.pad(x, x.dtype.type(0), padding)


def split_axis(x: Array, axis: int, length: int) -> Array:
    """Cuts `axis` into pieces of `length`, the last padded with zeros; the new axis follows it."""
    count, axis = cdiv(x.shape[axis], length), axis % x.ndim
    return pad_axis(x, axis, count * length).reshape(
        *x.shape[:axis], count, length, *x.shape[axis + 1 :]
    )


def _items(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _pieces(x: Array, axis: int, width: int, load: Load) -> list[Array]:
    """Consecutive slices, each loaded by itself so that the terms never exist as a whole array."""
    count = x.shape[axis]
    slices = (
        lax.slice_in_dim(x, i, min(i + width, count), axis=axis) for i in range(0, count, width)
    )
    return [pad_axis(load(piece), axis, width) for piece in slices]


def _fold(x: Array, axis: int, lanes: int, combine: Add, load: Load = loaded) -> Array:
    """Folds `axis` until at most `lanes` items remain, several halvings in each pass over memory."""
    while (count := x.shape[axis]) > lanes:
        width = max(lanes, power_of_two_at_least(count) // _FOLD_RADIX)
        pieces = _pieces(x, axis, width, load)
        while len(pieces) > 1:
            half = power_of_two_at_least(len(pieces)) // 2
            pieces = [functools.reduce(combine, pieces[i::half]) for i in range(half)]
        x, load = materialize(pieces[0]), loaded
    return load(x)


def _pairs(x: Array, axis: int, combine: Add) -> Array:
    while x.shape[axis] > _PAIRS_RADIX:
        x = materialize(by_pairs(_items(split_axis(x, axis, _PAIRS_RADIX), axis + 1), combine))
    return by_pairs(_items(x, axis), combine)


def _chain(x: Array, axis: int, step: int, combine: Add) -> Array:
    def extend(total: Array, terms: Array) -> Array:
        if step == 1:
            return functools.reduce(combine, _items(terms, 0), total)
        return wide_step(total, _items(terms.astype(F64), 0))

    def loop(x: Array) -> Array:
        return lax.scan(
            lambda total, terms: (extend(total, terms), None), jnp.zeros(x.shape[2:], F32), x
        )[0]

    if step == 1 and x.shape[axis] <= _UNROLLED:
        return functools.reduce(combine, _items(x, axis))
    x = split_axis(jnp.moveaxis(x, axis, 0), 0, _UNROLLED if step == 1 else step)
    return (
        as_one_kernel(loop, Spec(x.shape[2:], F32), x)
        if math.prod(x.shape[2:]) < _ONE_KERNEL_OUTPUTS
        else loop(x)
    )


def _slice_sum(x: Array, axis: int, order: Order, combine: Add, load: Load) -> Array:
    if order.start:
        x = jnp.roll(pad_axis(x, axis, round_up(x.shape[axis], order.step)), -order.start, axis)
    lanes = min(order.lanes, power_of_two_at_least(x.shape[axis]))
    if order.tree == "fold" and x.shape[axis] == 2 * lanes > 2 * _PAIRS_RADIX:
        # One fold step joins the first pass of pairs, so that it is never stored.
        halves = (
            _items(split_axis(half, axis, _PAIRS_RADIX), axis + 1) for half in jnp.split(x, 2, axis)
        )
        x = materialize(by_pairs([combine(load(a), load(b)) for a, b in zip(*halves)], combine))
    elif order.tree == "fold":
        x = _fold(x, axis, lanes, combine, load)
    elif order.step == 1 and x.shape[axis] <= _UNROLLED_VECTORS * lanes:
        x = materialize(functools.reduce(combine, _pieces(x, axis, lanes, load)))
    else:
        x = _chain(split_axis(load(x), axis, lanes), axis, order.step, combine)
    return _pairs(x, axis, combine)


def merge(
    partials: Array, axis: int, how: str, key: Array | None = None, combine: Add = add
) -> Array:
    """Combines the partial sums along `axis`. Leading axes of `key` match those of `partials`."""
    axis %= partials.ndim
    if how == "fold":
        return _fold(partials, axis, 1, combine).squeeze(axis)
    if how == "arrival" and partials.shape[axis] > 2:
        assert key is not None
        arrival = arrival_order(key, partials.shape[axis])
        others = [i for i in range(key.ndim - 1, partials.ndim) if i != axis]
        partials = jnp.take_along_axis(
            partials, jnp.expand_dims(arrival, others), axis, mode="clip"
        )
    return _chain(partials, axis, 1, combine)


def execute(
    x: Array,
    axis: int,
    order: Order,
    key: Array | None = None,
    dtype: np.dtype = F32,
    load: Load = load_term,
) -> Array:
    """Sums `load(x)` along `axis` into float32, rounding each addition to `dtype`. Zero is always +0.

    `load` is applied slice by slice, so the terms never exist as a whole array. It maps 0 to 0.
    """
    axis, count = axis % x.ndim, x.shape[axis]
    if x.size == 0:
        return jnp.zeros(x.shape[:axis] + x.shape[axis + 1 :], F32)
    combine = functools.partial(add, dtype=dtype)
    return round_sum(_cut_and_sum(x, axis, order.canonical(count), key, combine, load))


def _cut_and_sum(
    x: Array, axis: int, order: Order, key: Array | None, combine: Add, load: Load
) -> Array:
    if order.span is None:
        return _slice_sum(x, axis, order, combine, load)
    inner = dataclasses.replace(order, span=order.inner_span, inner_span=None, merge="chain")
    whole = x.shape[axis] // order.span * order.span
    slices, rest = (
        lax.slice_in_dim(x, 0, whole, axis=axis),
        lax.slice_in_dim(x, whole, None, axis=axis),
    )
    groups = (split_axis(slices, axis, order.span), jnp.expand_dims(rest, axis))
    partials = [
        _cut_and_sum(group, axis + 1, inner, None, combine, load) for group in groups if group.size
    ]
    return merge(lax.concatenate(partials, axis), axis, order.merge, key, combine)
