"""Runs a kernel over a few rows at a time, so that what it stores between passes stays small."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import I32, Spec
from .._numerics.rounding import from_bits
from .hints import materialize, read_slice
from .order import cdiv
from .platform import on_cpu

# In elements. Up to the second, whole arrays cost less than putting blocks together would.
_IN_CACHE = 2**20
_WORTH_BLOCKS = 2**22


def fill_rows(
    compute: Callable[[Array], Array], result: Spec, height: int, axis: int = -2
) -> Array:
    """`compute(first)` gives `height` rows. The last block is shifted back to fit."""
    rows = result.shape[axis]
    if height == rows:
        return compute(jnp.zeros((), I32))

    # XLA updates a narrow float in place only as an integer.
    stored = result.dtype if result.dtype.itemsize >= 4 else f"uint{8 * result.dtype.itemsize}"

    def fill_one(number: Array, out: Array) -> Array:
        first = jnp.minimum(number.astype(I32) * height, rows - height)
        block = materialize(from_bits(compute(first), stored))
        return lax.dynamic_update_slice_in_dim(
            out, block, first, axis, allow_negative_indices=False
        )

    filled = lax.fori_loop(0, cdiv(rows, height), fill_one, lax.empty(result.shape, stored))
    return from_bits(filled, result.dtype)


def own_rows(x: Array, first: Array, height: int, axis: int = -2) -> Array:
    """A block of `x`, or all of it if it is broadcast along the rows."""
    if x.shape[axis] in (1, height):
        return x
    corner: list[Array | int] = [0] * x.ndim
    sizes = list(x.shape)
    corner[axis], sizes[axis] = first, height
    return read_slice(x, corner, sizes)


def in_row_blocks(
    kernel: Callable[..., Array], operands: Sequence[Array], result: Spec, axis: int = -2
) -> Array:
    """`kernel(*operands)`, in which rows do not meet. The `result` is that of one launch."""
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    blocks = cdiv(math.prod(shape), _IN_CACHE)
    if not on_cpu() or math.prod(shape) <= _WORTH_BLOCKS or len(result.shape) < -axis:
        return kernel(*operands)
    height = cdiv(shape[axis], blocks)
    launches = shape[: -len(result.shape)]

    def compute(first: Array) -> Array:
        return kernel(*(own_rows(x, first, height, axis) for x in operands))

    return fill_rows(compute, Spec(launches + result.shape, result.dtype), height, axis)
