"""A long function of a 16-bit float, as a table of its 65,536 results."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32, U16
from .._numerics.rounding import bits, from_bits
from .._order.hints import materialize

# In elements.
_WORTH_A_TABLE = 2**14
_WORTH_FILLING_A_TABLE = 2**18


@functools.lru_cache(maxsize=64)
def _table(
    function: Callable[..., Array], dtype: np.dtype, options: tuple[Hashable, ...]
) -> np.ndarray:
    def results(patterns: Array) -> Array:
        return function(from_bits(patterns, dtype), *options)

    # Compiled by itself, whatever is being traced or lowered round it.
    patterns = np.arange(2**16, dtype=U16)
    with jax.disable_jit(False), jax.core.eval_context(), jax.set_mesh(None):
        return np.asarray(jax.jit(results)(patterns))


def tabulated(function: Callable[..., Array], x: Array, *options: Hashable) -> Array:
    """`function(x, *options)`, which treats each element alone."""
    if x.dtype.itemsize != 2 or x.size < _WORTH_A_TABLE:
        return function(x, *options)
    table = _table(function, x.dtype, options)
    return _look_up(jnp.asarray(table.view(f"u{table.itemsize}")), x, table.dtype)


def tabulated_on_the_fly(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, for a function that closes over traced numbers. Each call fills the table."""
    if x.dtype.itemsize != 2 or x.size < _WORTH_FILLING_A_TABLE:
        return function(x)
    table = materialize(function(from_bits(lax.iota(U16, 2**16), x.dtype))).ravel()
    return _look_up(bits(table), x, table.dtype)


def _look_up(patterns: Array, x: Array, dtype: np.dtype) -> Array:
    places = bits(x).astype(I32)
    found = patterns.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return from_bits(found, dtype)
