"""IEEE float64 arithmetic with subnormals, on hosts that flush them.

The host computes on mantissas, well inside its normal range. Integers put the exponent back.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F64, I64
from .rounding import choose, from_bits, is_zero, pin, true_divide

_IMPLICIT = 1 << 52
_SIGN = np.int64(-(2**63))


def _split(x: Array) -> tuple[Array, Array]:
    """A 53-bit integer and an exponent with `|x| = mantissa * 2**exponent`. Zero has mantissa 0."""
    magnitude = from_bits(x, I64) & ~_SIGN
    biased, fraction = magnitude >> 52, magnitude & (_IMPLICIT - 1)
    shift = choose(biased == 0, lax.clz(fraction) - 11, jnp.zeros_like(biased))
    return choose(biased == 0, fraction << shift, fraction | _IMPLICIT), jnp.maximum(
        biased, 1
    ) - shift - 1075


def _join(mantissa: Array, exponent: Array, error: Array, negative: Array) -> Array:
    """Inverts `_split`. The sign of `error`, the true value less the given one, settles subnormal ties."""
    biased = exponent + 1075
    shift = jnp.clip(1 - biased, 1, 55)
    kept, dropped, half = mantissa >> shift, mantissa & ((1 << shift) - 1), 1 << (shift - 1)
    up = (dropped > half) | ((dropped == half) & ((error > 0) | ((error == 0) & (kept & 1 == 1))))
    normal = choose(biased >= 2047, 2047 << 52, ((biased - 1) << 52) + mantissa)
    magnitude = choose(mantissa == 0, 0, choose(biased < 1, kept + up, normal))
    return from_bits(choose(negative, magnitude | _SIGN, magnitude), F64)


def _scale(x: Array, by: int) -> Array:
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
    return pin(choose(small, _scale(_scale(a, 200) + _scale(b, 200), -200), a + b))


def multiply(a: Array, b: Array) -> Array:
    (left, left_exponent), (right, right_exponent) = _split(a), _split(b)
    mantissa, shift = _split(left.astype(F64) * right.astype(F64))
    error = left * right - (mantissa << shift)  # Small, so the wrapped products leave it intact.
    product = _join(
        mantissa, shift + left_exponent + right_exponent, error, jnp.signbit(a) ^ jnp.signbit(b)
    )
    return pin(choose(_is_special(a) | _is_special(b), _stand_in(a) * _stand_in(b), product))


def divide(a: Array, b: Array) -> Array:
    (left, left_exponent), (right, right_exponent) = _split(a), _split(b)
    mantissa, shift = _split(true_divide(left.astype(F64), right.astype(F64)))
    error = (left << -shift) - mantissa * right
    ratio = _join(
        mantissa, shift + left_exponent - right_exponent, error, jnp.signbit(a) ^ jnp.signbit(b)
    )
    return pin(
        choose(_is_special(a) | _is_special(b), true_divide(_stand_in(a), _stand_in(b)), ratio)
    )
