"""IEEE float64 arithmetic with subnormals, on hosts that flush them.

The host computes on mantissas, well inside its normal range. Integers put the exponent back.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F64, I64
from .rounding import choose, from_bits, is_zero, pin, true_divide

_IMPLICIT = 1 << 52  # The leading bit of a normal mantissa, which is not stored.
_SIGN = np.int64(-(2**63))
_BIAS = 1023 + 52  # Of the exponent, when the mantissa is read as an integer.
_INFINITE_EXPONENT = 2047


def _split(x: Array) -> tuple[Array, Array]:
    """A 53-bit integer and an exponent with `|x| = mantissa * 2**exponent`. Zero has mantissa 0."""
    magnitude = from_bits(x, I64) & ~_SIGN
    biased = magnitude >> 52
    fraction = magnitude & (_IMPLICIT - 1)
    # A subnormal moves up until its leading bit is bit 52, which has 11 zeros above it.
    shift = choose(biased == 0, lax.clz(fraction) - 11, jnp.zeros_like(biased))
    mantissa = choose(biased == 0, fraction << shift, fraction | _IMPLICIT)
    exponent = jnp.maximum(biased, 1) - shift - _BIAS
    return mantissa, exponent


def _join(mantissa: Array, exponent: Array, error: Array, negative: Array) -> Array:
    """Inverts `_split`.

    `error` is the true value less the given one. Its sign settles ties between subnormals.
    """
    biased = exponent + _BIAS

    # A subnormal result loses its `shift` low bits, and is rounded to nearest.
    shift = jnp.clip(1 - biased, 1, 55)
    kept = mantissa >> shift
    dropped = mantissa & ((1 << shift) - 1)
    half = 1 << (shift - 1)
    tie_goes_up = (error > 0) | ((error == 0) & (kept & 1 == 1))
    rounds_up = (dropped > half) | ((dropped == half) & tie_goes_up)
    subnormal = kept + rounds_up

    # The mantissa's leading bit carries into the exponent field, hence the 1 taken from it.
    finite = ((biased - 1) << 52) + mantissa
    normal = choose(biased >= _INFINITE_EXPONENT, _INFINITE_EXPONENT << 52, finite)

    nonzero = choose(biased < 1, subnormal, normal)
    magnitude = choose(mantissa == 0, 0, nonzero)
    return from_bits(choose(negative, magnitude | _SIGN, magnitude), F64)


def _scale(x: Array, by: int) -> Array:
    """`x * 2**by`."""
    mantissa, exponent = _split(x)
    return _join(mantissa, exponent + by, jnp.zeros_like(mantissa), jnp.signbit(x))


def _is_special(x: Array) -> Array:
    return is_zero(x) | ~lax.is_finite(x)


def _stand_in(x: Array) -> Array:
    """What decides a result whose other operand is zero, infinite or NaN."""
    return choose(_is_special(x), x, jnp.copysign(jnp.ones_like(x), x))


def add(a: Array, b: Array) -> Array:
    # Beside anything larger than this, a subnormal is below half an ulp. Small sums are exact.
    small = (lax.abs(a) < 2.0**-900) & (lax.abs(b) < 2.0**-900)
    scaled_sum = _scale(a, 200) + _scale(b, 200)
    return pin(choose(small, _scale(scaled_sum, -200), a + b))


def multiply(a: Array, b: Array) -> Array:
    left, left_exponent = _split(a)
    right, right_exponent = _split(b)
    mantissa, shift = _split(left.astype(F64) * right.astype(F64))
    error = left * right - (mantissa << shift)  # Small, so the wrapped products leave it intact.
    exponent = shift + left_exponent + right_exponent
    negative = jnp.signbit(a) ^ jnp.signbit(b)
    product = _join(mantissa, exponent, error, negative)

    special = _is_special(a) | _is_special(b)
    special_product = _stand_in(a) * _stand_in(b)
    return pin(choose(special, special_product, product))


def divide(a: Array, b: Array) -> Array:
    left, left_exponent = _split(a)
    right, right_exponent = _split(b)
    mantissa, shift = _split(true_divide(left.astype(F64), right.astype(F64)))
    error = (left << -shift) - mantissa * right  # The remainder, whose sign is the error's.
    exponent = shift + left_exponent - right_exponent
    negative = jnp.signbit(a) ^ jnp.signbit(b)
    ratio = _join(mantissa, exponent, error, negative)

    special = _is_special(a) | _is_special(b)
    special_ratio = true_divide(_stand_in(a), _stand_in(b))
    return pin(choose(special, special_ratio, ratio))
