"""One row times a matrix, on a CPU. Every step is summed first, in the order of memory."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import F64, I32
from .additions import Load, by_pairs, chain_length, chained, step_sum
from .axes import split_axis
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
    unit = 1 if transposed else step
    units = b.shape[-2] // unit
    at_once = min(units, max(1, _SLAB // (math.prod(b.shape[:-2]) * unit * b.shape[-1])))
    leading = [0] * (b.ndim - 2)

    def of_slab(first: Array | int) -> Array:
        slab = read_slice(
            b, [*leading, first * unit, 0], (*b.shape[:-2], at_once * unit, b.shape[-1])
        )
        slab = materialize(load(slab))
        if transposed:
            return _along_columns(a, slab, step)
        return _along_rows(
            lax.dynamic_slice_in_dim(a, first * unit, at_once * unit, -1), slab, step
        )

    if at_once == units:
        return materialize(of_slab(0))

    def add_slab(number: Array, sums: Array) -> Array:
        first = jnp.minimum(number.astype(I32) * at_once, units - at_once)
        return lax.dynamic_update_slice_in_dim(sums, materialize(of_slab(first)), first, -2)

    batch = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    empty = lax.empty((*batch, units, b.shape[-1] // (step if transposed else 1)), F64)
    return lax.fori_loop(0, cdiv(units, at_once), add_slab, empty)
