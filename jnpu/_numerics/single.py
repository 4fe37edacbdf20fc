"""Correctly rounded float32 sums and products, whether or not the host flushes subnormals.

They give the bits of a detour through float64, in about half the instructions. A NaN is not made
canonical.
"""

import jax
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32, U32
from .rounding import TINY, bits, choose, from_bits

_SIGN = np.int32(-(2**31))
_MAGNITUDE = np.int32(2**31 - 1)
_ONE = np.int32(1 << 23)  # The bits of `TINY`, and a significand's leading 1.
_TO_UNITS = np.int32(149 << 23)  # Added to a normal number's bits, it counts it in 2**-149.
_HIDES_SUBNORMALS = np.int32((127 - 100) << 23)


def _word(x: Array) -> Array:
    return from_bits(x, I32)


def _in_units(word: Array) -> Array:
    """A small float32 as a count of 2**-149, which is a normal float32 or zero."""
    magnitude = word & _MAGNITUDE
    count = choose(magnitude < _ONE, _word(magnitude.astype(F32)), magnitude + _TO_UNITS)
    return from_bits(count | (word & _SIGN), F32)


@jax.jit
def add(a: Array, b: Array) -> Array:
    """Keeps subnormals. Beside a larger operand they change nothing, and small ones are scaled."""
    left, right = _word(a), _word(b)
    units = _word(_in_units(left) + _in_units(right))
    size = from_bits(units & _MAGNITUDE, F32)
    # Adding 2**23 leaves a whole number in the low bits.
    subnormal = _word(size + F32.type(2**23)) & (_ONE - 1)
    small = choose(size < 2**23, subnormal, _word(size) - _TO_UNITS) | (units & _SIGN)
    both_small = lax.max(left & _MAGNITUDE, right & _MAGNITUDE) < _HIDES_SUBNORMALS
    return choose(both_small, from_bits(small, F32), a + b)


def subtract(a: Array, b: Array) -> Array:
    return add(a, from_bits(_word(b) ^ _SIGN, F32))


@jax.jit
def multiply(a: Array, b: Array) -> Array:
    """Keeps subnormals. If the larger operand is one, the product is 0 on any host."""
    left, right = _word(a), _word(b)
    smaller = lax.min(left & _MAGNITUDE, right & _MAGNITUDE)
    larger = from_bits(lax.max(left & _MAGNITUDE, right & _MAGNITUDE), F32)
    counted = lax.min(smaller, _ONE).astype(F64) * 2.0**-149
    widened = from_bits(smaller, F32).astype(F64)
    product = choose(widened > counted, widened, counted) * larger.astype(F64)
    # Adding 2**-97 leaves units of 2**-149, rounded to even, in the low bits of the mantissa.
    subnormal = bits(choose(product < TINY, product, lax.full_like(product, TINY)) + 2.0**-97)
    magnitude = lax.max(bits(product.astype(F32)), subnormal.astype(U32))
    return from_bits(magnitude | bits((left ^ right) & _SIGN), F32)


@jax.jit
def multiply_flushed(a: Array, b: Array) -> Array:
    """Of flushed operands. What is below `TINY` before it is rounded becomes a signed zero."""
    product = _word(a * b)
    # Where the product rounds to TINY, the significands' product is within 2**24 of a multiple of
    # 2**32. So its low word is negative just if it was rounded up.
    low_word = ((_word(a) & (_ONE - 1)) | _ONE) * ((_word(b) & (_ONE - 1)) | _ONE)
    least = _ONE - (low_word >> 31)
    return from_bits(choose((product & _MAGNITUDE) < least, product & _SIGN, product), F32)
