"""Runs a kernel over a few rows at a time, so that what it stores between passes stays small."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import F32, I32, Spec
from .._numerics.rounding import bits, from_bits, pin
from .hints import materialize, read_slice
from .order import cdiv
from .platform import on_cpu

# In elements. Up to the second, whole arrays cost less than putting blocks together would.
_IN_CACHE = 2**20
_WORTH_BLOCKS = 2**22


def _storable(x: Array) -> Array:
    """XLA updates a narrow float in place only as an integer."""
    return x if x.dtype.itemsize >= 4 else bits(x)


def _update_rows(
    compute: Callable[[Array, Array], Array], out: Array, height: int, axis: int
) -> Array:
    """`compute(first, out)` gives each new block. The last one is shifted back to fit."""
    rows = out.shape[axis]

    def update_one(number: Array, out: Array) -> Array:
        wanted = number.astype(I32) * height
        block = materialize(_storable(compute(wanted, out)))
        first = jnp.minimum(wanted, rows - height)
        return lax.dynamic_update_slice_in_dim(
            out, block, first, axis, allow_negative_indices=False
        )

    return lax.fori_loop(0, cdiv(rows, height), update_one, out)


def fill_rows(
    compute: Callable[[Array], Array], result: Spec, height: int, axis: int = -2
) -> Array:
    """`compute(first)` gives `height` rows."""
    rows = result.shape[axis]
    if height == rows:
        return compute(jnp.zeros((), I32))

    def block(wanted: Array, out: Array) -> Array:
        return compute(jnp.minimum(wanted, rows - height))

    empty = _storable(lax.empty(*result))
    return from_bits(_update_rows(block, empty, height, axis), result.dtype)


def own_rows(x: Array, first: Array, height: int, axis: int = -2) -> Array:
    """A block of `x`, or all of it if it is broadcast along the rows."""
    if x.shape[axis] in (1, height):
        return x
    corner: list[Array | int] = [0] * x.ndim
    sizes = list(x.shape)
    corner[axis], sizes[axis] = first, height
    return read_slice(x, corner, sizes)


def in_row_blocks(
    kernel: Callable[..., Array],
    operands: Sequence[Array],
    result: Spec,
    axis: int = -2,
    copies: int = 1,
) -> Array:
    """`kernel(*operands)`, in which rows do not meet. The `result` is that of one launch.

    The kernel holds that many `copies` of its rows at once.
    """
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    blocks = cdiv(math.prod(shape), _IN_CACHE)
    if not on_cpu() or copies * math.prod(shape) <= _WORTH_BLOCKS or len(result.shape) < -axis:
        return kernel(*operands)
    height = cdiv(shape[axis], blocks)
    launches = shape[: -len(result.shape)]

    x, *others = operands
    if Spec.of(x) != Spec(launches + result.shape, result.dtype):

        def compute(first: Array) -> Array:
            return kernel(*(own_rows(x, first, height, axis) for x in operands))

        return fill_rows(compute, Spec(launches + result.shape, result.dtype), height, axis)

    # The results take the place of the first operand, which halves the memory.
    def replace(wanted: Array, out: Array) -> Array:
        first = jnp.minimum(wanted, shape[axis] - height)
        old = from_bits(own_rows(out, first, height, axis), x.dtype)
        new = kernel(old, *(own_rows(each, first, height, axis) for each in others))
        is_done = lax.broadcasted_iota(I32, old.shape, old.ndim + axis) < wanted - first
        return lax.select(is_done, _storable(old), _storable(new))

    # Made by a kernel, it is copied on all cores, and together with whatever leads to it.
    initial = pin(x) if x.dtype == F32 else bits(x)
    return from_bits(_update_rows(replace, initial, height, axis), x.dtype)
