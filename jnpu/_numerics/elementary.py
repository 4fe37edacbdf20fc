"""Elementary functions of float32 values, in float64 operations that every host rounds alike.

A host's own `exp` or `sin` changes with the JAX version and the instruction set. These use only
add, multiply, divide and square root, and are accurate to about 2**-30 before the one rounding to
float32. Every product that could be fused into an add is exact, or goes through `times`.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._dtypes import F64, I32, U64
from .rounding import bits, choose, coarsen, from_bits, pin, quotient

_LN2 = 0.6931471805599453
_SHORT_LN2 = round(_LN2 * 2**44) / 2**44  # Its products with small integers are exact.
_SQRT_HALF = 0.7071067811865476
_TAN_EIGHTH_PI = 0.4142135623730951
_HALF_PI_HIGH = 1.5707963109016418  # Short, so its products with small integers are exact.
_HALF_PI_LOW = 1.5893254773528196e-08

# Adding this to a whole number leaves the number in the low bits of the mantissa.
_TO_LOW_BITS = 1.5 * 2.0**52

# From tools/fit_polynomials.py.
_EXP_TAIL = (
    0.5,
    0.1666666716337204,
    0.04166646674275398,
    0.00833331048488617,
    0.0013933641603216529,
    0.00019890980911441147,
)

# Taylor series. That of expm1 is divided by x; the others are in powers of x**2.
_EXPM1 = [1 / math.factorial(n + 1) for n in range(8)]
_ATANH = [2 / (2 * n + 1) for n in range(8)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(11)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]


def _pattern(value: float) -> np.uint64:
    """The bits of a float64 constant."""
    return np.float64(value).view(U64)


def times(a: ArrayLike, b: ArrayLike) -> Array:
    """A product that no host can fuse into the add that follows."""
    return coarsen(lax.mul(a, b))


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Estrin's scheme, whose short chains keep the CPU busier than Horner's.

    There are at least two coefficients, and the constant term comes first.
    """
    terms: Sequence[ArrayLike] = [np.float64(coefficient) for coefficient in coefficients]
    while True:
        # Each pair `low + high * x` is one coefficient of a polynomial in x**2.
        paired = [lax.add(low, times(high, x)) for low, high in zip(terms[::2], terms[1::2])]
        if len(terms) == 2:
            return paired[0]
        unpaired = terms[2 * len(paired) :]
        terms = [*paired, *unpaired]
        x = times(x, x)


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
    # exp(200) is far past float32's range.
    capped = choose(x > 200.0, 200.0, x)
    clipped = choose(x < -200.0, -200.0, capped)
    k = _nearest(clipped * (1 / _LN2))
    exponent = lax.shift_left(bits(k + _TO_LOW_BITS), np.uint64(52))
    return exponent, clipped - k * _SHORT_LN2


def exp(x: Array) -> Array:
    """The hottest function, so its polynomial is arranged to need no pins."""
    exponent, r = _exp_parts(x)
    short = _short(r)
    square = _short(r * r)
    # Horner's scheme in r**2, over pairs of terms from the highest down.
    highest, *lower = (_EXP_TAIL[n] + _EXP_TAIL[n + 1] * short for n in (4, 2, 0))
    total = highest
    for pair in (*lower, 1.0 + r):
        total = pair + _short(total) * square
    return from_bits(bits(total) + exponent, F64)


def exp2(x: Array) -> Array:
    return exp(times(x, _LN2))


def expm1(x: Array) -> Array:
    """`(2**k - 1) + 2**k * expm1(r)`, which does not cancel near zero, where `k` is 0."""
    exponent, r = _exp_parts(x)
    scale = from_bits(exponent + _pattern(1.0), F64)
    head = pin(scale - 1.0)
    tail = scale * times(r, polynomial(r, _EXPM1))
    return jnp.copysign(head + tail, x)


def _log_ratio(s: Array) -> Array:
    """`log((1 + s) / (1 - s))` for `|s| < 0.172`."""
    return times(s, polynomial(times(s, s), _ATANH))


def log_of_positive(x: Array) -> Array:
    """`log` without its special cases."""
    # x = mantissa * 2**power, with the mantissa in [sqrt(1/2), sqrt(2)).
    shifted = bits(x) + (_pattern(1.0) - _pattern(_SQRT_HALF))
    exponent = lax.shift_right_logical(shifted, np.uint64(52))
    fraction = shifted & np.uint64(2**52 - 1)
    mantissa = from_bits(fraction + _pattern(_SQRT_HALF), F64)
    # The low bits of 2**52 count ones, so this converts the exponent to a float.
    power = from_bits(exponent | _pattern(2.0**52), F64) - (2.0**52 + 1023)
    log_of_power = times(power, _LN2)
    ratio = coarsen((mantissa - 1.0) / (mantissa + 1.0))
    return log_of_power + _log_ratio(ratio)


def log(x: Array) -> Array:
    special = choose(x < 0, np.nan, x)
    special = choose(x == 0, -np.inf, special)
    ordinary = (x > 0) & (x < np.inf)
    return choose(ordinary, log_of_positive(x), special)


def log2(x: Array) -> Array:
    return times(log(x), 1 / _LN2)


def log1p(x: Array) -> Array:
    small = lax.abs(x) < 0.25
    near_zero = _log_ratio(coarsen(x / (x + 2.0)))
    elsewhere = log(pin(x + 1.0))
    return choose(small, near_zero, elsewhere)


def logistic(x: Array) -> Array:
    return reciprocal(exp(-x) + 1.0)


def tanh(x: Array) -> Array:
    grown = expm1(times(lax.abs(x), 2.0))
    return jnp.copysign(coarsen(grown / (grown + 2.0)), x)


def sinh(x: Array) -> Array:
    grown = expm1(lax.abs(x))
    shrunk = coarsen(grown / (grown + 1.0))  # 1 - exp(-|x|)
    return jnp.copysign(times(grown + shrunk, 0.5), x)


def cosh(x: Array) -> Array:
    grown = exp(lax.abs(x))
    return times(grown + reciprocal(grown), 0.5)


def asinh(x: Array) -> Array:
    square = times(x, x)
    excess = quotient(square, sqrt(square + 1.0) + 1.0)  # sqrt(x**2 + 1) - 1, without cancelling.
    magnitude = log1p(lax.abs(x) + excess)
    return choose(lax.abs(x) == np.inf, x, jnp.copysign(magnitude, x))


def acosh(x: Array) -> Array:
    excess = pin(x - 1.0)
    root = sqrt(times(excess, x + 1.0))
    return choose(x < 1, np.nan, log1p(excess + root))


def atanh(x: Array) -> Array:
    size = lax.abs(x)
    ratio = quotient(size + size, 1.0 - size)
    magnitude = times(log1p(ratio), 0.5)
    return choose(size > 1, np.nan, jnp.copysign(magnitude, x))


def rsqrt(x: Array) -> Array:
    return reciprocal(sqrt(x))


def cbrt(x: Array) -> Array:
    magnitude = exp(times(log(lax.abs(x)), 1 / 3))
    root = jnp.copysign(magnitude, x)
    return choose(x == 0, x, root)


def power(x: Array, y: Array) -> Array:
    """C's `pow`."""
    size = lax.abs(x)
    unit_base = (size == 1) & (y == y)  # Even an infinite power of it is 1.
    magnitude = choose(unit_base, 1.0, exp(times(y, log(size))))
    whole = lax.floor(y) == y
    odd = whole & (lax.floor(y * 0.5) != y * 0.5)
    signed = choose(odd & jnp.signbit(x), -magnitude, magnitude)
    always_one = (y == 0) | (x == 1)  # Even where the other operand is NaN.
    not_real = (x < 0) & (size < np.inf) & ~whole
    return choose(always_one, 1.0, choose(not_real, np.nan, signed))


def atan2(y: Array, x: Array) -> Array:
    # Fold the angle into the first eighth of a turn, where its tangent is at most 1.
    height = lax.abs(y)
    width = lax.abs(x)
    steep = height > width
    shorter = choose(steep, width, height)
    longer = choose(steep, height, width)
    ratio = quotient(shorter, longer)
    on_diagonal = choose(height == 0, 0.0, jnp.ones_like(ratio))  # For 0 / 0 and inf / inf.
    ratio = choose(height == width, on_diagonal, ratio)

    # The series converges too slowly past pi/8, so such angles are measured from pi/4.
    far = ratio > _TAN_EIGHTH_PI
    tangent = choose(far, coarsen((ratio - 1.0) / (ratio + 1.0)), ratio)
    angle = times(tangent, polynomial(times(tangent, tangent), _ATAN))

    # Undo each fold.
    angle = choose(far, angle + math.pi / 4, angle)
    angle = choose(steep, math.pi / 2 - angle, angle)
    angle = choose(jnp.signbit(x), math.pi - angle, angle)
    return jnp.copysign(angle, y)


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

    pi = 16 * arccot(5) - 4 * arccot(239)
    return ((2 * one) << 189) // pi


def _digits(shift: Array) -> Array:
    """The 29 bits of `_two_over_pi` from bit `shift` up."""
    # Selects, unlike a table lookup, vectorise. They find the 64 bits from word `shift // 32` up.
    window = lax.full(shift.shape, _two_over_pi() % 2**64, U64)
    for word in range(1, 6):
        start = 32 * word
        from_start = (_two_over_pi() >> start) % 2**64
        window = choose(lax.ge(shift, np.uint64(start)), from_start, window)
    digits = (window >> (shift & 31)) & (2**29 - 1)
    return digits.astype(I32).astype(F64)


def _reduce(x: Array) -> tuple[Array, Array]:
    """Any float32 `x` as a count of quarter turns and a remainder within pi/4 (Payne and Hanek).

    Only the digits of 2/pi that matter modulo 4 are used, in three pieces whose products are exact.
    """
    # x = mantissa * 2**(exponent - 150), with a signed 24-bit mantissa and float32's exponent.
    exponent = ((bits(x) >> 52) & 0x7FF) - (1023 - 127)
    sign_and_fraction = bits(x) & np.uint64(2**63 + 2**52 - 1)
    mantissa = from_bits(sign_and_fraction | _pattern(2.0**23), F64)

    def piece(number: int) -> Array:
        # Bit 312 - exponent of `_two_over_pi` is worth 2**-27 quarter turns: 312 = 189 + 150 - 27.
        digits = _digits(np.uint64(312 - 29 * number) - exponent)
        weight = 2.0 ** (-27 - 29 * number)
        return pin(mantissa * times(digits, weight))

    high, middle, low = map(piece, range(3))
    turns = _nearest(high + middle)
    fraction = pin(pin(high - turns) + middle) + low
    remainder = times(fraction, math.pi / 2)
    remainder = choose(lax.is_finite(x), remainder, x - x)  # NaN for an infinite angle.
    small = lax.abs(x) < 0.75
    return choose(small, 0.0, turns), choose(small, x, remainder)


def _negate_in_second_half(value: Array, quadrant: Array) -> Array:
    """Flips the sign in quadrants 2 and 3, modulo 4."""
    sign = lax.shift_left(quadrant & 2, np.uint64(62))
    return from_bits(bits(value) ^ sign, F64)


def _sine_and_cosine(turns: Array, remainder: Array) -> tuple[Array, Array]:
    """Of the angle `turns * pi/2 + remainder`."""
    square = times(remainder, remainder)
    near_sine = times(remainder, polynomial(square, _SINE))
    near_cosine = polynomial(square, _COSINE)
    quadrant = bits(turns + _TO_LOW_BITS)
    swap = (quadrant & 1) == 1
    sine = _negate_in_second_half(choose(swap, near_cosine, near_sine), quadrant)
    cosine = _negate_in_second_half(choose(swap, near_sine, near_cosine), quadrant + 1)
    return sine, cosine


def sin_cos_within_a_turn(x: Array) -> tuple[Array, Array]:
    """Sine and cosine for `0 <= x < 7`, where pi/2 in two parts is enough to reduce `x`."""
    turns = _nearest(x * (2 / math.pi))
    rough = pin(x - times(turns, _HALF_PI_HIGH))
    remainder = rough - times(turns, _HALF_PI_LOW)
    return _sine_and_cosine(turns, remainder)


def sin(x: Array) -> Array:
    sine, _ = _sine_and_cosine(*_reduce(x))
    return sine


def cos(x: Array) -> Array:
    _, cosine = _sine_and_cosine(*_reduce(x))
    return cosine


def tan(x: Array) -> Array:
    sine, cosine = _sine_and_cosine(*_reduce(x))
    return quotient(sine, cosine)
