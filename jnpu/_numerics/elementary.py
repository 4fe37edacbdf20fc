"""Elementary functions of widened float32 values, in float64 operations that every host rounds alike.

A host's own `exp` or `sin` changes with the JAX version and the instruction set. These use only
add, multiply, divide and square root, and are accurate to about 2**-30 before the one rounding to
float32. Every product that could be fused into an add is exact, or goes through `times`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F64, I32, U64
from .rounding import bits, choose, coarsen, from_bits, pin, quotient

_LN2 = 0.6931471805599453
_SHORT_LN2 = round(_LN2 * 2**44) / 2**44  # Its products with small integers are exact.
_SQRT_HALF = 0.7071067811865476
_EXPM1 = [1 / math.factorial(n + 1) for n in range(8)]
# From tools/fit_polynomials.py.
_EXP_TAIL = (
    0.5,
    0.1666666716337204,
    0.04166646674275398,
    0.00833331048488617,
    0.0013933641603216529,
    0.00019890980911441147,
)
_ATANH = [2 / (2 * n + 1) for n in range(8)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(11)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]


def times(a: Any, b: Any) -> Array:
    return coarsen(lax.mul(a, b))


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Estrin's scheme, whose short chains keep the CPU busier than Horner's. The constant term comes first."""
    terms: list[Any] = [np.float64(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        paired = [lax.add(low, times(high, x)) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = paired + terms[2 * len(paired) :], times(x, x)
    return terms[0]


def reciprocal(x: Array) -> Array:
    return coarsen(lax.div(1.0, x))


def sqrt(x: Array) -> Array:
    return coarsen(lax.sqrt(x))


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _short(x: Array) -> Array:
    """Keeps 26 bits. The product of two such values is exact, so it may be fused with an add."""
    return from_bits(lax.bitwise_and(bits(x), np.uint64(2**64 - 2**27)), F64)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """`k`, placed as a float64's exponent field, and `r`, such that `exp(x) = 2**k * exp(r)`."""
    x = choose(x < -200.0, -200.0, choose(x > 200.0, 200.0, x))  # Far past float32's range.
    k = _nearest(x * (1 / _LN2))
    # Adding 1.5 * 2**52 leaves k in the low bits of the mantissa.
    return lax.shift_left(bits(k + 1.5 * 2.0**52), np.uint64(52)), x - k * _SHORT_LN2


def exp(x: Array) -> Array:
    """The hottest function, so its polynomial is arranged to need no pins."""
    exponent, r = _exp_parts(x)
    short, square = _short(r), _short(r * r)
    pairs = [_EXP_TAIL[n] + _EXP_TAIL[n + 1] * short for n in (4, 2, 0)]
    total = functools.reduce(lambda total, pair: pair + _short(total) * square, [*pairs, 1.0 + r])
    return from_bits(bits(total) + exponent, F64)


def exp2(x: Array) -> Array:
    return exp(times(x, _LN2))


def expm1(x: Array) -> Array:
    exponent, remainder = _exp_parts(x)
    scale = from_bits(exponent + np.float64(1).view(U64), F64)
    return jnp.copysign(
        pin(scale - 1.0) + scale * times(remainder, polynomial(remainder, _EXPM1)), x
    )


def _log_ratio(s: Array) -> Array:
    """`log((1 + s) / (1 - s))` for `|s| < 0.172`."""
    return times(s, polynomial(times(s, s), _ATANH))


def log_of_positive(x: Array) -> Array:
    """`log` without its special cases."""
    shifted = bits(x) + (np.float64(1).view(U64) - np.float64(_SQRT_HALF).view(U64))
    exponent = lax.shift_right_logical(shifted, np.uint64(52))
    mantissa = from_bits((shifted & np.uint64(2**52 - 1)) + np.float64(_SQRT_HALF).view(U64), F64)
    power = from_bits(exponent | np.float64(2.0**52).view(U64), F64) - (2.0**52 + 1023)
    return times(power, _LN2) + _log_ratio(coarsen((mantissa - 1.0) / (mantissa + 1.0)))


def log(x: Array) -> Array:
    special = choose(x == 0, -np.inf, choose(x < 0, np.nan, x))
    return choose((x > 0) & (x < np.inf), log_of_positive(x), special)


def log2(x: Array) -> Array:
    return times(log(x), 1 / _LN2)


def log1p(x: Array) -> Array:
    return choose(lax.abs(x) < 0.25, _log_ratio(coarsen(x / (x + 2.0))), log(pin(x + 1.0)))


def logistic(x: Array) -> Array:
    return reciprocal(exp(-x) + 1.0)


def tanh(x: Array) -> Array:
    grown = expm1(times(lax.abs(x), 2.0))
    return jnp.copysign(coarsen(grown / (grown + 2.0)), x)


def sinh(x: Array) -> Array:
    grown = expm1(lax.abs(x))
    return jnp.copysign(times(grown + coarsen(grown / (grown + 1.0)), 0.5), x)


def cosh(x: Array) -> Array:
    grown = exp(lax.abs(x))
    return times(grown + reciprocal(grown), 0.5)


def asinh(x: Array) -> Array:
    square = times(x, x)
    y = log1p(lax.abs(x) + quotient(square, sqrt(square + 1.0) + 1.0))
    return choose(lax.abs(x) == np.inf, x, jnp.copysign(y, x))


def acosh(x: Array) -> Array:
    excess = pin(x - 1.0)
    return choose(x < 1, np.nan, log1p(excess + sqrt(times(excess, x + 1.0))))


def atanh(x: Array) -> Array:
    size = lax.abs(x)
    y = times(log1p(quotient(size + size, 1.0 - size)), 0.5)
    return choose(size > 1, np.nan, jnp.copysign(y, x))


def rsqrt(x: Array) -> Array:
    return reciprocal(sqrt(x))


def cbrt(x: Array) -> Array:
    root = jnp.copysign(exp(times(log(lax.abs(x)), 1 / 3)), x)
    return choose(x == 0, x, root)


def power(x: Array, y: Array) -> Array:
    """C's `pow`."""
    size = lax.abs(x)
    magnitude = choose((size == 1) & (y == y), 1.0, exp(times(y, log(size))))
    whole = lax.floor(y) == y
    odd = whole & (lax.floor(y * 0.5) != y * 0.5)
    signed = choose(odd & jnp.signbit(x), -magnitude, magnitude)
    return choose(
        (y == 0) | (x == 1), 1.0, choose((x < 0) & (size < np.inf) & ~whole, np.nan, signed)
    )


def atan2(y: Array, x: Array) -> Array:
    height, width = lax.abs(y), lax.abs(x)
    steep = height > width
    ratio = quotient(choose(steep, width, height), choose(steep, height, width))
    ratio = choose(height == width, choose(height == 0, 0.0, jnp.ones_like(ratio)), ratio)
    far = ratio > 0.4142135623730951  # tan(pi / 8)
    t = choose(far, coarsen((ratio - 1.0) / (ratio + 1.0)), ratio)
    angle = times(t, polynomial(times(t, t), _ATAN))
    angle = choose(far, angle + math.pi / 4, angle)
    angle = choose(steep, math.pi / 2 - angle, angle)
    return jnp.copysign(choose(jnp.signbit(x), math.pi - angle, angle), y)


def atan(x: Array) -> Array:
    return atan2(x, jnp.ones_like(x))


def _other_leg(x: Array) -> Array:
    return sqrt(1.0 - times(x, x))


def asin(x: Array) -> Array:
    return atan2(x, _other_leg(x))


def acos(x: Array) -> Array:
    return atan2(_other_leg(x), x)


@functools.cache
def _two_over_pi() -> int:
    """2/pi times 2**189, by Machin's formula."""
    one = 1 << 256

    def arccot(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(64))

    return (2 * one << 189) // (16 * arccot(5) - 4 * arccot(239))


def _digits(shift: Array) -> Array:
    """The 29 bits of `_two_over_pi` from bit `shift` up. Selects, unlike a table lookup, vectorise."""
    window = lax.full(shift.shape, _two_over_pi() % 2**64, U64)
    for word in range(1, 6):
        window = choose(
            lax.ge(shift, np.uint64(32 * word)), (_two_over_pi() >> 32 * word) % 2**64, window
        )
    return (window >> (shift & 31) & (2**29 - 1)).astype(I32).astype(F64)


def _reduce(x: Array) -> tuple[Array, Array]:
    """`x` as a count of quarter turns and a remainder within pi/4, for any float32 (Payne and Hanek).

    Only the digits of 2/pi that matter modulo 4 are used, in three pieces whose products are exact.
    """
    exponent = (bits(x) >> 52 & 0x7FF) - (1023 - 127)
    mantissa = from_bits(
        bits(x) & np.uint64(2**63 + 2**52 - 1) | np.float64(2.0**23).view(U64), F64
    )
    high, middle, low = (
        pin(
            mantissa
            * times(_digits(np.uint64(312 - 29 * piece) - exponent), 2.0 ** (-27 - 29 * piece))
        )
        for piece in range(3)
    )
    turns = _nearest(high + middle)
    remainder = times(pin(pin(high - turns) + middle) + low, math.pi / 2)
    small = lax.abs(x) < 0.75
    return choose(small, 0.0, turns), choose(small, x, choose(lax.is_finite(x), remainder, x - x))


def _sine_and_cosine(turns: Array, remainder: Array) -> tuple[Array, Array]:
    square = times(remainder, remainder)
    sine, cosine = times(remainder, polynomial(square, _SINE)), polynomial(square, _COSINE)
    quadrant = bits(turns + 1.5 * 2.0**52)
    swap = (quadrant & 1) == 1

    def signed(value: Array, quadrant: Array) -> Array:
        return from_bits(bits(value) ^ lax.shift_left(quadrant & 2, np.uint64(62)), F64)

    return signed(choose(swap, cosine, sine), quadrant), signed(
        choose(swap, sine, cosine), quadrant + 1
    )


def sin_cos_within_a_turn(x: Array) -> tuple[Array, Array]:
    """Sine and cosine for `0 <= x < 7`, where pi/2 in two parts is enough to reduce `x`."""
    turns = _nearest(x * (2 / math.pi))
    return _sine_and_cosine(
        turns, pin(x - times(turns, 1.5707963109016418)) - times(turns, 1.5893254773528196e-08)
    )


def sin(x: Array) -> Array:
    return _sine_and_cosine(*_reduce(x))[0]


def cos(x: Array) -> Array:
    return _sine_and_cosine(*_reduce(x))[1]


def tan(x: Array) -> Array:
    return quotient(*_sine_and_cosine(*_reduce(x)))
