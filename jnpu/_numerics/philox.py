"""Philox4x32-10 (Salmon et al., 2011), and the arrival orders that are drawn from it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import U32, U64

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def philox(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Array, Array, Array, Array]:
    """Encrypts four uint32 counter words with two key words, both least significant first."""
    k0, k1 = (jnp.asarray(word, U32) for word in key)
    c0, c1, c2, c3 = (jnp.asarray(word, U32) for word in counter)
    m0, m1 = _MULTIPLIERS
    for _ in range(10):
        c0, c1, c2, c3 = lax.mulhi(c2, m1) ^ c1 ^ k0, c2 * m1, lax.mulhi(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def derive_key(key: Array, number: Any) -> Array:
    """The key of the racing op, or the run, with this number. Keys are uint32[..., 2]."""
    return jnp.stack(philox((key[..., 0], key[..., 1]), (number, 1, 0, 0))[:2], -1)


def arrival_order(key: Array, count: int) -> Array:
    """A uniformly drawn permutation of `count` items for each key in uint32[..., 2]."""
    item = lax.iota(U32, count)
    time = philox((key[..., :1], key[..., 1:]), (item, 0, 0, 0))[0]
    # The item number breaks ties, so the result does not depend on how the host sorts.
    return lax.sort(time.astype(U64) << 32 | item.astype(U64), is_stable=False).astype(np.int32)
