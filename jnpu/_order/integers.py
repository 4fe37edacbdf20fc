"""The product of int8 matrices. It is exact, so any order will do."""

import jax.numpy as jnp
from jax import Array

from .._dtypes import I32
from .axes import pad_axis
from .hints import materialize

_LEAST_SIDE = 2


def integer_product(a: Array, b: Array, transposed: bool) -> Array:
    """`a[..., M, K] @ b[..., K, N]` in int32, or with `b[..., N, K]` if `transposed`.

    XLA's fast CPU kernel takes only a plain `b`, and more than one row.
    """
    rows = a.shape[-2]
    padded = materialize(pad_axis(a, -2, max(rows, _LEAST_SIDE)))
    if transposed:  # Only the activations and the result are turned, and not the weights.
        product = materialize(jnp.matmul(b, materialize(padded.mT), preferred_element_type=I32)).mT
    else:
        product = materialize(jnp.matmul(padded, b, preferred_element_type=I32))
    return product[..., :rows, :]
