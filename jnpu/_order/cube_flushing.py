"""Whether a matmul has to flush its partial sums. That takes a seventh of a CPU's time."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import BF16, F16, F32, FLOAT8
from .._numerics.rounding import bits
from .cube_windows import Block
from .hints import read_slice
from .order import cdiv

# With fewer products, a second kernel is not worth compiling.
_WORTH_TWO_KERNELS = 2**28
# With fewer rows or columns, the search costs more than it saves.
_WORTH_A_SEARCH = 128
_BANDS = 16


def _has_tiny_values(x: Array) -> Array:
    """Sums of products of other float32 or bfloat16 values are whole multiples of `TINY`."""
    if x.dtype not in (F32, BF16):
        return jnp.asarray(x.dtype.itemsize > 4)
    # XLA would store what it reduces, so bands of rows are merged first.
    band = (len(x), cdiv(x.shape[1], _BANDS), x.shape[2])
    least = bits(jnp.asarray(2.0**-40, x.dtype)) << 1

    def merge_band(number: Array, smallest: Array) -> Array:
        patterns = bits(read_slice(x, (0, number * band[1], 0), band))
        return lax.min(smallest, (patterns << 1) - 1)  # Zero wraps round.

    return jnp.min(lax.fori_loop(0, _BANDS, merge_band, jnp.full(band, least))) < least - 1


def can_be_tiny(a: Array, b: Array, has_bias: bool, outputs: Block) -> bool | Array:
    """Whether a partial sum of `a[matrices, M, K]` times the stack `b` can be subnormal."""
    if has_bias:
        return True
    if {a.dtype, b.dtype} <= {F16, *FLOAT8}:
        return False
    products = math.prod(outputs) * a.shape[-1]
    if min(outputs.rows, outputs.columns) < _WORTH_A_SEARCH or products < _WORTH_TWO_KERNELS:
        return True
    return _has_tiny_values(a) | _has_tiny_values(b)
