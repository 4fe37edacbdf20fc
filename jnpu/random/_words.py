"""64-bit keys, seeds, offsets and counters as uint32 words, which survive JAX's 32-bit mode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._dtypes import I32, U32, Spec
from .._errors import ArgumentError
from ._arguments import known


def _words_of(values: Any, name: str) -> Any:
    """The (low, high) words of each integer in an array, along a new last axis."""
    if not hasattr(values, "dtype") or not jnp.issubdtype(values.dtype, jnp.integer):
        given = Spec.of(values) if hasattr(values, "dtype") else repr(values)
        raise ArgumentError(
            f"{name} must be a 64-bit integer or a uint32 pair (low, high), not {given}."
        )
    if known(values):
        return np.asarray(values).astype("<u8")[..., None].view("<u4")
    if values.dtype.itemsize == 8:
        return lax.bitcast_convert_type(values, U32)
    high = jnp.zeros_like(values, U32)
    if jnp.issubdtype(values.dtype, jnp.signedinteger):
        high = (values.astype(I32) >> 31).astype(U32)  # The sign, in every bit.
    return jnp.stack([values.astype(U32), high], -1)


def uint32_pair(value: Any, name: str = "value") -> Any:
    """A 64-bit integer as uint32 `[low, high]`, which `jit` and `vmap` never narrow.

    Args:
        value: a negative one is read as its two's complement. A pair is returned as it is.
        name: what an error calls it.

    Example:
        >>> import jnpu
        >>> jnpu.random.uint32_pair(2**32 + 5).tolist()
        [5, 1]
    """
    if isinstance(value, list | tuple) and len(value) == 1:
        return uint32_pair(value[0], name)
    if isinstance(value, int) and not isinstance(value, bool):
        if not -(2**63) <= value < 2**64:
            raise ArgumentError(f"{name}={value} does not fit in 64 bits.")
        value = np.uint64(value % 2**64)
    if getattr(value, "shape", None) == (2,) and value.dtype == U32:
        return value
    words = _words_of(value, name)
    if words.size != 2:
        raise ArgumentError(
            f"{name} must be one 64-bit integer or a uint32 pair, not {Spec.of(value)}. "
            "Map with jax.vmap."
        )
    return words.reshape(2)


def join(*parts: Any) -> Any:
    """Words that are known stay NumPy arrays, so that they can still be checked."""
    return np.concatenate(parts) if known(*parts) else jnp.concatenate(parts)


def counter_words(counter: Any, name: str = "counter", lone: str = "low") -> Any:
    """Four words from `[low, high]`, each half in any form. A single value is the `lone` half."""
    shape = getattr(counter, "shape", None)
    if shape in ((4,), (2, 2)) and counter.dtype == U32:
        return counter.reshape(4)
    if shape == (2,) and counter.dtype == U32:
        raise ArgumentError(
            f"{name} is uint32[2], which could be one uint32 pair, or [low, high] narrowed by jit. "
            "Pass [low, high] with a uint32_pair for each half, or their uint32[2, 2] stack."
        )
    if shape == (2,):
        return _words_of(counter, name).reshape(4)
    halves = counter if isinstance(counter, list | tuple) else [counter]
    if len(halves) not in (1, 2):
        raise ArgumentError(
            f"{name} must be [low, high], two 64-bit integers, but it has {len(halves)}."
        )
    pairs = [uint32_pair(half, name) for half in halves]
    if len(pairs) == 1:
        zero = np.zeros(2, U32)
        pairs = [*pairs, zero] if lone == "low" else [zero, *pairs]
    return join(*pairs)


def offset_words(offset: Any) -> Any:
    """A traced offset cannot be checked; like the op, the kernel then rounds it up."""
    words = uint32_pair(offset, "offset")
    if known(words) and np.asarray(words)[0] % 4:
        raise ArgumentError(f"offset={as_int(words)} must be a multiple of 4.")
    return words


def as_int(words: Any) -> int:
    low, high = np.asarray(words).tolist()
    return high << 32 | low


def advanced(words: Any, by: int) -> jax.Array:
    """`words + by`, modulo 2**64."""
    low = words[0] + np.uint32(by % 2**32)
    carry = (low < words[0]).astype(U32)
    return jnp.stack([low, words[1] + np.uint32(by >> 32) + carry])
