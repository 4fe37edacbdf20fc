"""Philox4x32-10 (Salmon et al., 2011), and the arrival orders that are drawn from it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._dtypes import U32, U64

_ROUNDS = 10
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _high_and_low(word: Array, multiplier: np.uint32) -> tuple[Array, Array]:
    """The two words of a 64-bit product. Held in uint64, only their low halves mean anything."""
    if word.dtype != U32:
        product = lax.mul(word & np.uint64(2**32 - 1), np.uint64(multiplier))
        return lax.shift_right_logical(product, np.uint64(32)), product

    # Long multiplication by 16-bit halves: in JAX 0.10, lax.mulhi does not compile under shard_map.
    m1, m0 = divmod(multiplier, np.uint32(2**16))
    w1 = word >> 16
    w0 = word & 0xFFFF
    middle = w1 * m0 + ((w0 * m0) >> 16)
    top = w1 * m1 + (middle >> 16)
    carry = (w0 * m1 + (middle & 0xFFFF)) >> 16
    return top + carry, word * multiplier


def philox(
    key: Sequence[ArrayLike], counter: Sequence[ArrayLike], held_in: np.dtype = U32
) -> list[Array]:
    """Encrypts four counter words with two key words, both lowest first, into four uint32.

    Holding the words in the low halves of uint64 is faster, where 64-bit types are on.
    """
    k0, k1 = (jnp.asarray(word, held_in) for word in key)
    c0, c1, c2, c3 = (jnp.asarray(word, held_in) for word in counter)
    for _ in range(_ROUNDS):
        high0, low0 = _high_and_low(c0, _MULTIPLIERS[0])
        high2, low2 = _high_and_low(c2, _MULTIPLIERS[1])
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0 = k0 + _KEY_STEPS[0].astype(held_in)
        k1 = k1 + _KEY_STEPS[1].astype(held_in)
    return [word.astype(U32) for word in (c0, c1, c2, c3)]


def derive_key(key: Array, number: ArrayLike) -> Array:
    """The key of the racing op, or the run, with this number. Keys are uint32[..., 2]."""
    # The second counter word keeps these draws apart from those of `arrival_order`.
    words = philox((key[..., 0], key[..., 1]), (number, 1, 0, 0))
    return jnp.stack(words[:2], -1)


def arrival_order(key: Array, count: int) -> Array:
    """A uniformly drawn permutation of `count` items for each key in uint32[..., 2]."""
    item = lax.iota(U32, count)
    time = philox((key[..., :1], key[..., 1:]), (item, 0, 0, 0), U64)[0]  # [..., count]
    # The item number breaks ties, so the result does not depend on how the host sorts.
    time_then_item = (time.astype(U64) << 32) | item.astype(U64)
    arrivals = lax.sort(time_then_item, is_stable=False)
    return arrivals.astype(np.int32)  # Keeps the low word, which is the item.
