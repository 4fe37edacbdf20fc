"""Rounding, subnormals, saturation and NaN: the one place where each is decided.

Hosts differ in whether they flush subnormals, fuse a multiply with an add, or skip a round trip
through a narrow type. So subnormals cross between formats as integers, and every rounded result
passes through a select, which no compiler moves arithmetic across. The helpers that kernels repeat
are jitted, so that each is traced once for a shape.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._dtypes import BF16, E4M3, E5M2, F16, F32, F64, FLOAT8, I8, I16, I32, U16, U32, is_float

TINY = 2.0**-126
"""The smallest normal float32 and bfloat16."""

# The operators take several times longer to trace.
_and = lax.bitwise_and
_or = lax.bitwise_or

# The fields of a float32.
_SIGN = np.uint32(0x8000_0000)
_MAGNITUDE = np.uint32(0x7FFF_FFFF)
_EXPONENT = np.uint32(0x7F80_0000)

# A float16 has 13 fewer bits of mantissa, and its exponent is biased by 15 instead of 127.
_HALF_BIAS = np.uint32((127 - 15) << 23)
_SMALLEST_NORMAL_HALF = _HALF_BIAS + (1 << 23)  # As a float32.

_HALF_NAN = 0x7E00
_INFINITY = {F16: 0x7C00, BF16: 0x7F80, F32: 0x7F80_0000}


class Mode(NamedTuple):
    """How an engine treats the two ends of the float range."""

    flush: bool = False
    saturate: bool = False


def bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def from_bits(pattern: Array, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(pattern, dtype)


def choose(condition: Array, if_true: Array | float, if_false: Array) -> Array:
    """`jnp.where` for equal shapes, or a number as `if_true`, at a fraction of its tracing cost."""
    if not isinstance(if_true, Array):
        if_true = lax.full(if_false.shape, if_true, if_false.dtype)
    return lax.select(condition, if_true, if_false)


def is_zero(x: Array) -> Array:
    """`x == 0`, which a flushing host would also say of a subnormal."""
    if not is_float(x.dtype):
        return x == 0
    without_sign = bits(x) << 1
    # Halving keeps the compiler from turning a test of the bits back into a float comparison.
    return without_sign.astype(F32) * np.float32(0.5) == 0


def pin(x: Array) -> Array:
    """Makes NaN canonical, and stops the compiler from merging `x`'s rounding into its consumer."""
    return choose(lax.ne(x, x), np.nan, x)


def coarsen(x: Array) -> Array:
    """Clears the last bit of a float64: a pin that costs one operation, where that bit is spare.

    It also reads `x` only once, without which XLA stores every quotient and root in memory.
    """
    return from_bits(_and(bits(x), np.uint64(2**64 - 2)), F64)


def true_divide(a: Array, b: Array) -> Array:
    """`a / b` as a division, which no compiler replaces with a product."""
    # A divisor that depends on the dividend cannot be turned into a reciprocal.
    divisor = choose(lax.ne(a, a), a, b)
    return lax.div(a, divisor)


def quotient(a: Array, b: Array) -> Array:
    """In float64. A quotient of float32 values is too far from a tie for its last bit to matter."""
    return coarsen(true_divide(a, b))


def flush(x: Array) -> Array:
    """Replaces float32 subnormals with a zero of the same sign."""
    pattern = bits(x)
    below_tiny = lax.eq(_and(pattern, _EXPONENT), np.uint32(0))
    signed_zero = _and(pattern, _SIGN)
    return from_bits(choose(below_tiny, signed_zero, pattern), F32)


def to_float32(x: Array) -> Array:
    """Widens a narrower float exactly."""
    if x.dtype == BF16:
        pattern = bits(x).astype(U32)
        return from_bits(lax.shift_left(pattern, np.uint32(16)), F32)
    if x.dtype == F16:
        # The minimum turns one NaN into another. XLA cannot skip an earlier rounding across it.
        half = from_bits(lax.min(bits(x), np.uint16(0xFFFE)), I16)
        return _apart(_from_half_bits(half))
    if x.dtype == E5M2:
        half = from_bits(x, I8).astype(I16) << 8
        return _apart(_from_half_bits(half))
    if x.dtype == E4M3:
        # As a float16 it is 256 times too small. Only the NaN carries into the fifth exponent bit.
        half = (from_bits(x, I8).astype(I16) << 7) & np.int16(~0x4000)
        return _from_half_bits(half | ((half + 0x80) & 0x4000)) * F32.type(256)
    return x.astype(F32)


def _apart(x: Array) -> Array:
    """Clears a spare bit. LLVM would join two widenings, and convert one element at a time."""
    return from_bits(_and(bits(x), np.uint32(2**32 - 2)), F32)


@functools.cache
def _converts_halves() -> bool:
    """XLA's own float16 conversion is exact, but fails to link on CPUs without F16C."""
    try:
        with jax.disable_jit(False), jax.core.eval_context(), jax.set_mesh(None):
            jax.jit(lambda x: x.astype(F32))(np.zeros(8, F16)).block_until_ready()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _from_half_bits(half: Array) -> Array:
    """Made from integers, so that XLA has no earlier rounding to skip."""
    if _converts_halves():
        return from_bits(half, F16).astype(F32)
    return _from_half(half)


def _from_half(half: Array) -> Array:
    """The float32 value of a float16's bits, which are held in int16."""
    word = bits(half.astype(I32) << 13)
    sign = word & _SIGN
    # With the exponent's upper bits set, inf and NaN fall into place.
    value = from_bits(word | np.uint32(0x7000_0000), F32) * F32.type(2.0**-112)
    # A subnormal now has a leading 1 that it should not, and half its scale.
    at_least_normal = from_bits(lax.max(bits(value), sign | _SMALLEST_NORMAL_HALF), F32)
    corrected = from_bits(bits(value + value - at_least_normal) | sign, F32)
    return choose(lax.ne(corrected, corrected), value, corrected)


def _to_half(pattern: Array) -> Array:
    """Rounds a float32's bits to a float16's, held in uint32. NaN is left to the caller."""
    magnitude = pattern & _MAGNITUDE
    rounded = _add_half(magnitude - _HALF_BIAS, dropped=13, ties="even") >> 13
    normal = lax.min(rounded, np.uint32(_INFINITY[F16]))
    # Adding 0.5 leaves units of 2**-24, rounded to even, in the low bits of the mantissa.
    subnormal = bits(from_bits(magnitude, F32) + np.float32(0.5)) & 0x7FF
    unsigned = choose(magnitude < _SMALLEST_NORMAL_HALF, subnormal, normal)
    sign = (pattern & _SIGN) >> 16
    return unsigned | sign


def widen_flushed(x: Array) -> Array:
    """A reduction's operand: float32, with subnormals counted as zero."""
    single = to_float32(x)
    if x.dtype in (F16, *FLOAT8) or not is_float(x.dtype):
        return single  # Every nonzero one is a normal float32.
    return flush(single)


@functools.partial(jax.jit, static_argnums=(1, 2))
def narrow(x: Array, dtype: np.dtype, saturate: bool = False) -> Array:
    """Rounds float32 to `dtype`, ties to even.

    Saturation turns an infinite result into the largest finite value, and NaN into 0.
    """
    if dtype == F32 and not saturate:
        return pin(x)

    is_nan = lax.ne(x, x)
    if dtype == F16:
        pattern = choose(is_nan, 0 if saturate else _HALF_NAN, _to_half(bits(x)).astype(U16))
    else:
        # NaN is replaced first: LLVM would select among bfloat16 values one element at a time.
        pattern = bits(choose(is_nan, 0 if saturate else np.nan, x))
    if dtype == BF16:
        rounded = _add_half(pattern, dropped=16, ties="even")
        pattern = lax.shift_right_logical(rounded, np.uint32(16)).astype(U16)

    if saturate:
        word = pattern.dtype.type
        magnitude = pattern & word(np.iinfo(word).max >> 1)
        infinite = lax.eq(magnitude, word(_INFINITY[dtype]))
        # The largest finite value comes just before infinity.
        pattern = choose(infinite, pattern - word(1), pattern)

    return from_bits(pattern, dtype)


def past_ties(x: Array) -> Array:
    """Float32 that `narrow` rounds to 16 bits with ties away: the last bit tips only a tie."""
    return choose(lax.is_finite(x), from_bits(bits(x) | np.uint32(1), F32), x)


def _add_half(pattern: Array, dropped: int, ties: str) -> Array:
    """Adds what makes cutting off the low `dropped` bits round to nearest."""
    half = 1 << (dropped - 1)
    if ties == "away":
        return lax.add(pattern, np.uint32(half))
    odd = _and(lax.shift_right_logical(pattern, np.uint32(dropped)), np.uint32(1))
    return lax.add(lax.add(pattern, np.uint32(half - 1)), odd)


def round_hf32(x: Array, mantissa_bits: int, ties: str) -> Array:
    """Rounds float32 to HF32, which keeps the exponent and `mantissa_bits` of the mantissa."""
    dropped = 23 - mantissa_bits
    kept = np.uint32(0xFFFF_FFFF >> dropped << dropped)
    rounded = _add_half(bits(x), dropped, ties) & kept
    return choose(lax.ne(x, x), np.nan, from_bits(rounded, F32))


@functools.partial(jax.jit, static_argnums=1)
def to_float64(x: Array, flushing: bool = False) -> Array:
    """Widens a float exactly, or with float32 subnormals counted as zero."""
    if flushing or x.dtype == F16:
        return widen_flushed(x).astype(F64)
    single = to_float32(x)
    pattern = bits(single)

    # Measure the value in units of 2**-149, which is what a subnormal's bits count.
    count = from_bits(_and(pattern, _MAGNITUDE), I32)
    signed_count = _or(bits(count.astype(F32)), _and(pattern, _SIGN))
    subnormal_units = from_bits(signed_count, F32).astype(F64)
    is_subnormal = lax.lt(count, np.int32(1 << 23))
    normal_units = lax.mul(single.astype(F64), 2.0**149)
    units = choose(is_subnormal, subnormal_units, normal_units)

    # Scaling last lets XLA repeat all this in each consumer. A final select would be stored.
    return lax.mul(units, 2.0**-149)


@functools.partial(jax.jit, static_argnums=1)
def round_float64(x: Array, flushing: bool = False) -> Array:
    """Rounds float64 to float32. Flushing zeroes whatever is below `TINY` before it is rounded."""
    magnitude = lax.abs(x)
    below_tiny = lax.lt(magnitude, np.float64(TINY))
    if flushing:
        signed_zero = from_bits(_and(bits(x), np.uint64(2**63)), F64)
        return choose(below_tiny, signed_zero, x).astype(F32)
    single = x.astype(F32)
    # Adding 2**-97 leaves units of 2**-149, rounded to even, in the low bits of the mantissa.
    units = bits(lax.add(magnitude, 2.0**-97)).astype(U32)
    small = _or(_and(bits(single), _SIGN), units)
    return choose(below_tiny, from_bits(small, F32), single)


@jax.jit
def round_sum(x: Array) -> Array:
    """Rounds a float32 or float64 partial sum to float32, with +0 for anything below `TINY`."""
    below_tiny = lax.lt(lax.abs(x), x.dtype.type(TINY))
    return choose(below_tiny, 0, x).astype(F32)


def round_to_odd(x: Array, error: Array) -> Array:
    """Marks float64 `x` as inexact, so that narrowing it rounds as `x + error` would."""
    direction = x * error  # NaN where x is infinite, which leaves it as it is.
    toward_zero = choose(direction < 0, bits(x) - np.uint64(1), bits(x))
    inexact = lax.abs(direction) > 0
    return from_bits(choose(inexact, toward_zero | np.uint64(1), toward_zero), F64)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` for widened float32 values, ready to be rounded to float32 once."""
    product = a * b  # Exact.
    total = pin(product + c)
    # Knuth's two-sum finds what the addition lost of each term.
    from_c = total - product
    lost_of_product = product - (total - from_c)
    lost_of_c = pin(c - from_c)
    return round_to_odd(total, lost_of_product + lost_of_c)
