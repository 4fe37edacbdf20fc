"""Philox4x32-10 (Salmon et al., 2011), and the arrival orders that are drawn from it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import U32, U64

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _high_and_low(word: Array, multiplier: np.uint32) -> tuple[Array, Array]:
    if word.dtype == U32:
        # By 16-bit halves: in JAX 0.10, lax.mulhi does not compile under shard_map.
        (m1, m0), high, low = divmod(multiplier, np.uint32(2**16)), word >> 16, word & 0xFFFF
        middle = high * m0 + (low * m0 >> 16)
        return high * m1 + (middle >> 16) + (low * m1 + (middle & 0xFFFF) >> 16), word * multiplier
    product = lax.mul(word & np.uint64(2**32 - 1), np.uint64(multiplier))
    return lax.shift_right_logical(product, np.uint64(32)), product


def philox(key: Sequence[Any], counter: Sequence[Any], held_in: np.dtype = U32) -> list[Array]:
    """Encrypts four counter words with two key words, both least significant first, into four uint32.

    Holding the words in the low halves of uint64 is faster, where 64-bit types are on.
    """
    k0, k1, c0, c1, c2, c3 = (jnp.asarray(word, held_in) for word in (*key, *counter))
    for _ in range(10):
        (high0, low0), (high2, low2) = map(_high_and_low, (c0, c2), _MULTIPLIERS)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = k0 + _KEY_STEPS[0].astype(held_in), k1 + _KEY_STEPS[1].astype(held_in)
    return [word.astype(U32) for word in (c0, c1, c2, c3)]


def derive_key(key: Array, number: Any) -> Array:
    """The key of the racing op, or the run, with this number. Keys are uint32[..., 2]."""
    return jnp.stack(philox((key[..., 0], key[..., 1]), (number, 1, 0, 0))[:2], -1)


def arrival_order(key: Array, count: int) -> Array:
    """A uniformly drawn permutation of `count` items for each key in uint32[..., 2]."""
    item = lax.iota(U32, count)
    time = philox((key[..., :1], key[..., 1:]), (item, 0, 0, 0), U64)[0]
    # The item number breaks ties, so the result does not depend on how the host sorts.
    return lax.sort(time.astype(U64) << 32 | item.astype(U64), is_stable=False).astype(np.int32)
