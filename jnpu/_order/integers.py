"""The product of int8 matrices. It is exact, so any order will do."""

import jax.numpy as jnp
from jax import Array

from .._dtypes import I32
from .hints import materialize

_FEW_ROWS = 4


def integer_product(a: Array, b: Array, transposed: bool) -> Array:
    """`a[..., M, K] @ b[..., K, N]` in int32, or with `b[..., N, K]` if `transposed`.

    XLA's fast CPU kernel takes only a plain `b`, and more than one row.
    """
    rows = a.shape[-2]
    if transposed and rows <= _FEW_ROWS:
        return jnp.sum(a.astype(I32)[..., None, :] * b.astype(I32)[..., None, :, :], -1, I32)
    if transposed:
        b = materialize(b.mT)
    if rows == 1:
        a = materialize(jnp.concatenate([a, a], -2))
    return materialize(jnp.matmul(a, b, preferred_element_type=I32))[..., :rows, :]
