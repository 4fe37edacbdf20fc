"""One row times a matrix, on a CPU. Every step is summed first, in the order of memory."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import F64, I32
from .additions import Load, by_pairs, chain_length, chained, step_sum
from .axes import pad_axis, split_axis
from .hints import materialize, read_slice
from .order import cdiv

_SLAB = 2**19  # Elements of B that stay in cache once they are widened.


def _along_rows(a: Array, b: Array, step: int) -> Array:
    """`a[..., 1, K]` and `b[..., K, N]` give `[..., steps, N]`."""
    lefts = lax.unstack(split_axis(a.mT, -2, step), a.ndim - 1)
    rights = lax.unstack(split_axis(b, -2, step), b.ndim - 1)
    return step_sum([right.astype(F64) * left for left, right in zip(lefts, rights)])


def _along_columns(a: Array, b: Array, step: int) -> Array:
    """`a[..., 1, K]` and `b[..., N, K]` give `[..., N, steps]`. Short strides vectorise best."""
    length = chain_length(step)
    lefts = lax.unstack(materialize(split_axis(a, -1, length).mT), a.ndim - 1)
    rights = lax.unstack(split_axis(b, -1, length), b.ndim)
    chains = chained([right.astype(F64) * left for left, right in zip(lefts, rights)])
    by_step = split_axis(materialize(chains), -1, step // length)
    return by_pairs(lax.unstack(by_step, b.ndim), lax.add)


def step_sums(a: Array, b: Array, step: int, load: Load, transposed: bool) -> Array:
    """`b`, with its K replaced by the float64 sum of each step. `a` is loaded already."""
    a = a.astype(F64)
    axis, along = (-1, _along_columns) if transposed else (-2, _along_rows)
    depth = a.shape[-1] // step * step  # A short last step is summed by itself.
    unit = 1 if transposed else step
    units = b.shape[-2] // unit
    width = depth if transposed else b.shape[-1]
    at_once = min(units, max(1, _SLAB // (math.prod(b.shape[:-2]) * unit * width)))
    leading = [0] * (b.ndim - 2)

    def of_slab(first: Array | int) -> Array:
        slab = read_slice(b, [*leading, first * unit, 0], (*b.shape[:-2], at_once * unit, width))
        own = a[..., :depth]
        if not transposed:
            own = lax.dynamic_slice_in_dim(a, first * unit, at_once * unit, -1)
        return materialize(along(own, materialize(load(slab)), step))

    if at_once == units and depth == a.shape[-1]:
        return of_slab(0)

    def add_slab(number: Array, sums: Array) -> Array:
        first = jnp.minimum(number.astype(I32) * at_once, units - at_once)
        corner = [jnp.asarray(index, I32) for index in (*leading, first, 0)]
        return lax.dynamic_update_slice(sums, of_slab(first), corner)

    shape = [*lax.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]]
    shape[axis] = cdiv(a.shape[-1], step)
    sums = lax.fori_loop(0, cdiv(units, at_once), add_slab, lax.empty(tuple(shape), F64))
    if depth == a.shape[-1]:
        return sums
    corner, sizes = [0] * b.ndim, list(b.shape)
    corner[axis], sizes[axis] = depth, a.shape[-1] - depth
    rest = materialize(pad_axis(load(read_slice(b, corner, sizes)), axis, step))
    last = along(materialize(pad_axis(a[..., depth:], -1, step)), rest, step)
    return lax.dynamic_update_slice_in_dim(sums, last, depth // step, axis)
