"""Correctly rounded float32 arithmetic, whether or not the host flushes subnormals.

It gives the bits of a detour through float64, in about half the instructions. A NaN is not made
canonical.
"""

import jax
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .rounding import TINY, bits, choose, coarsen, from_bits

_SIGN = np.int32(-(2**31))
_MAGNITUDE = np.int32(2**31 - 1)
_ONE = np.int32(1 << 23)  # The bits of `TINY`, and a significand's leading 1.
_TO_UNITS = np.int32(149 << 23)  # Added to a normal number's bits, it counts it in 2**-149.
_HIDES_SUBNORMALS = np.int32((127 - 100) << 23)

# Times this, every subnormal is normal.
_LIFT = 2.0**24
_LIFT_BITS = np.int32(24 << 23)  # Added to a normal number's bits, it does the same.
_LIFTED_TINY = F32.type(TINY * _LIFT)
_LIFTED_TINY_BITS = _LIFTED_TINY.view(I32)
_LARGEST_TO_LIFT = F32.type(2.0**100).view(I32)


def _word(x: Array) -> Array:
    return from_bits(x, I32)


def _lifted(magnitude: Array) -> Array:
    """The float32 with these bits, which must not overflow, times `_LIFT`."""
    value = from_bits(magnitude + _LIFT_BITS, F32)
    # A subnormal now has a leading 1 that it should not, and half its scale.
    return from_bits(lax.min(_word(value), _word(value * 2 - _LIFTED_TINY)), F32)


def _rounded_to_units(wide: Array) -> Array:
    """The bits of a float64 up to `TINY`, as a float32."""
    # Adding 2**-97 leaves units of 2**-149, rounded to even, in the low bits of the mantissa.
    return bits(wide + 2.0**-97).astype(I32)


def _signed(rounded: Array, subnormal: Array, left: Array, right: Array) -> Array:
    """A product or quotient, from its magnitude and the bits that it has if that is subnormal."""
    # Compared as a float, it would be rounded by the compiler's rules, and not the host's.
    magnitude = choose(bits(rounded) < np.uint32(_ONE), subnormal, _word(rounded))
    return from_bits(magnitude | ((left ^ right) & _SIGN), F32)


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


@jax.jit(static_argnames="short")
def multiply(a: Array, b: Array, short: bool = False) -> Array:
    """Keeps subnormals. Operands are `short` if their significands' product has 24 bits at most.

    The smaller operand is lifted, and the larger lowered. If either leaves the range, so does the
    product.
    """
    left, right = _word(a), _word(b)
    smaller = lax.min(left & _MAGNITUDE, right & _MAGNITUDE)
    larger = from_bits(lax.max(left & _MAGNITUDE, right & _MAGNITUDE), F32)
    lifted = _lifted(lax.min(smaller, _LARGEST_TO_LIFT))
    lowered = larger * F32.type(1 / _LIFT)
    if short:
        subnormal = _word(lifted * larger + _LIFTED_TINY) - _LIFTED_TINY_BITS
    else:
        subnormal = _rounded_to_units(lifted.astype(F64) * lowered.astype(F64))
    return _signed(lifted * lowered, subnormal, left, right)


@jax.jit
def divide(a: Array, b: Array) -> Array:
    """Keeps subnormals. Beside one, both operands are lifted: an overflow then changes nothing."""
    left, right = _word(a), _word(b)
    magnitudes = left & _MAGNITUDE, right & _MAGNITUDE
    one = lax.full_like(a, 1)
    factor = choose(lax.min(*magnitudes) < _ONE, _LIFT, one)

    def scaled(magnitude: Array) -> Array:
        counted = magnitude.astype(F32) * F32.type(2.0**-149 * _LIFT)
        return choose(magnitude < _ONE, counted, from_bits(magnitude, F32) * factor).astype(F64)

    # Not every host rounds a float32 quotient correctly.
    quotient = coarsen(lax.div(*map(scaled, magnitudes)))
    return _signed(quotient.astype(F32), _rounded_to_units(quotient), left, right)


@jax.jit
def multiply_flushed(a: Array, b: Array) -> Array:
    """Subnormal operands count as zero, as does a product below `TINY` before it is rounded."""
    left, right = _word(a), _word(b)
    product = a * b
    # Where the product rounds to TINY, the significands' product is within 2**24 of a multiple of
    # 2**32. So its low word is negative just if it was rounded up.
    low_word = ((left & (_ONE - 1)) | _ONE) * ((right & (_ONE - 1)) | _ONE)
    rounded_down = (_word(product) & _MAGNITUDE) + (low_word >> 31)
    least = lax.min(lax.min(left & _MAGNITUDE, right & _MAGNITUDE), rounded_down)
    # Times zero, it keeps its sign, and a subnormal times infinity becomes NaN.
    return choose(least < _ONE, product * 0, product)


@jax.jit(static_argnames="flushing")
def square(x: Array, flushing: bool) -> Array:
    """A square is never rounded up to `TINY`, and that of a subnormal is zero on every host."""
    product = x * x
    small = lax.full_like(x, 0)
    if not flushing:
        wide = x.astype(F64)
        small = from_bits(_rounded_to_units(wide * wide), F32)
    return choose(product < TINY, small, product)
