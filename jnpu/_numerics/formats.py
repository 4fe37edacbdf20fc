"""Formats of 8 bits or fewer: rounding float32 to them, and reading them back.

All of it is integer arithmetic or exact float arithmetic, so no host's own casts are involved.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import E4M3, E5M2, F32, I8, I32, U8
from .._errors import ArgumentError, suggestion
from .rounding import bits, choose, from_bits, to_float32

Rounding = Literal["even", "away", "floor", "hybrid"]


class Format(NamedTuple):
    """A narrow format. One that JAX has no usable dtype for takes a byte for each element.

    Attributes:
        storage: the dtype of its arrays.
        roundings: those that the chips offer for it, the usual one first.
        mantissa_bits, least_exponent: of a regular float's normal numbers.
    """

    name: str
    storage: np.dtype
    lowest: float
    largest: float
    roundings: tuple[Rounding, ...]
    mantissa_bits: int = 0
    least_exponent: int = 0

    @property
    def is_integer(self) -> bool:
        return "int" in self.name

    @property
    def is_float4(self) -> bool:
        return self.name.startswith("float4")

    @property
    def top_exponent(self) -> int:
        return math.floor(math.log2(self.largest))


_ANY_WAY: tuple[Rounding, ...] = ("even", "away", "floor")
HIFLOAT8 = Format("hifloat8", U8, -32768, 32768, ("away", "hybrid"))
_FORMATS = (
    Format("int8", I8, -128, 127, _ANY_WAY),
    Format("uint8", U8, 0, 255, _ANY_WAY),
    Format("int4", I8, -8, 7, _ANY_WAY),
    Format("int32", I32, -(2**31), 2**31 - 1, _ANY_WAY),
    Format("float8_e4m3fn", E4M3, -448, 448, ("even",), 3, -6),
    Format("float8_e5m2", E5M2, -57344, 57344, ("even",), 2, -14),
    HIFLOAT8,
    Format("float4_e2m1", U8, -6, 6, _ANY_WAY, 1, 0),
    Format("float4_e1m2", U8, -1.75, 1.75, _ANY_WAY, 2, 0),
)
_BY_NAME = {each.name: each for each in _FORMATS}

# Without saturation, the codes that an overflow and NaN give.
_OVERFLOW_AND_NAN = {"float8_e4m3fn": (0x7F, 0x7F), "float8_e5m2": (0x7C, 0x7E)}


def named(name: Any) -> Format:
    """The format with this name, or this dtype's."""
    spelt = name.strip().lower() if isinstance(name, str) else getattr(name, "__name__", str(name))
    if spelt not in _BY_NAME:
        raise ArgumentError(
            f"{name!r} is not a format.{suggestion(spelt, _BY_NAME)} Known: {', '.join(_BY_NAME)}."
        )
    return _BY_NAME[spelt]


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` of a float32: -127 for zero and subnormals, and 128 if not finite."""
    return ((bits(x) >> 23) & 0xFF).astype(I32) - 127


def power_of_two(exponent: Array) -> Array:
    """As a float32, for exponents from -126 to 127."""
    return from_bits((exponent + 127) << 23, F32)


def _whole(x: Array, rounding: Rounding) -> Array:
    if rounding == "floor":
        return lax.floor(x)
    if rounding == "away":
        return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _to_integers(x: Array, target: Format, rounding: Rounding) -> Array:
    """Plain selects and integer bounds cost less than XLA's own clamp and cast, which mind NaN."""
    lowest, largest = F32.type(target.lowest), F32.type(target.largest)
    number = choose(x != x, 0, x)
    if target.storage == I32:
        bounded = choose(x < lowest, lowest, choose(x > largest, largest, number))
        return _whole(bounded, rounding).astype(I32)
    if rounding != "even":
        number = _whole(number, rounding)
    # Adding this rounds to even, and leaves the integer in the low bits.
    shift = F32.type(1.5 * 2**23)
    least, most = ((bound + shift).view(I32) for bound in (lowest, largest))
    bounded = lax.clamp(least, from_bits(number + shift, I32), most)
    return from_bits(bounded.astype(U8), target.storage)


def _to_regular_float(x: Array, target: Format, rounding: Rounding, saturate: bool) -> Array:
    """A code counts the steps from zero, so rounding up carries into the exponent by itself."""
    mantissa, least, top = target.mantissa_bits, target.least_exponent, target.top_exponent
    bound = F32.type(2 ** (top + 1))
    bounded = lax.clamp(-bound, choose(x != x, 0, x), bound)
    exponent = lax.max(exponent_of(bounded), np.int32(least))
    steps = lax.abs(_whole(bounded * power_of_two(mantissa - exponent), rounding))
    code = ((exponent - least) << mantissa) + steps.astype(I32)

    largest_code = ((top - least) << mantissa) + int(target.largest * 2.0 ** (mantissa - top))
    overflow, nan = largest_code, 0
    if not saturate and not target.is_float4:
        overflow, nan = _OVERFLOW_AND_NAN[target.name]
    sign = (bits(x) >> 31).astype(I32) << (3 if target.is_float4 else 7)
    signed = choose(code > largest_code, overflow, code) | sign
    is_nan = x != x
    if nan and overflow == nan:  # There is one NaN, which has no sign.
        is_nan |= code > largest_code
    return from_bits(choose(is_nan, nan, signed).astype(U8), target.storage)


# HiFloat8 has fewer bits of mantissa the further its exponent is from 0. For each range of the
# exponent's magnitude: its least magnitude, the bits of mantissa, and the first code.
_HIFLOAT_RANGES = ((1, 3, 0x10), (2, 3, 0x20), (4, 2, 0x40), (8, 1, 0x60))
_HIFLOAT_LEAST, _HIFLOAT_INFINITY, _HIFLOAT_NAN = -22, 0x6F, 0x80


@functools.cache
def _hifloat_binades() -> dict[int, tuple[int, int]]:
    """For each exponent, the code of its power of two and its bits of mantissa."""
    binades = {exponent: (exponent + 23, 0) for exponent in range(_HIFLOAT_LEAST, -15)}
    binades[0] = (0x08, 3)
    for least, mantissa, first_code in _HIFLOAT_RANGES:
        for offset in range(least):
            binades[least + offset] = (first_code + (offset << mantissa), mantissa)
            binades[-least - offset] = (first_code + ((least + offset) << mantissa), mantissa)
    return dict(sorted(binades.items()))


def _hifloat_binade(magnitude: Array) -> tuple[Array, Array]:
    """The code of the binade less its leading 1, and the exponent that scales it to steps."""
    exponent = jnp.clip(exponent_of(magnitude), _HIFLOAT_LEAST, 15)
    table = np.array([(code << 2) + width for code, width in _hifloat_binades().values()], I32)
    row = jnp.take(table, exponent - _HIFLOAT_LEAST, mode="clip")
    return (row >> 2) - (1 << (row & 3)), (row & 3) - exponent


def _to_hifloat(x: Array, rounding: Rounding, saturate: bool) -> Array:
    magnitude = lax.min(lax.abs(choose(x != x, 0, x)), F32.type(2**16))
    _, scaling = _hifloat_binade(magnitude)
    steps = magnitude * power_of_two(scaling)
    whole = _whole(steps, "away")
    if rounding == "hybrid":
        # Far from 1, the input's own low bits serve as the threshold for rounding up.
        below = lax.floor(steps)
        discarded = ((steps - below) * F32.type(2**14)).astype(I32)
        goes_up = (discarded >= (bits(x) & 0x3FFF).astype(I32)) & (magnitude >= 2.0**-23)
        whole = choose(lax.abs(exponent_of(x)) <= 3, whole, below + goes_up.astype(F32))
    rounded = whole * power_of_two(-scaling)

    base, scaling = _hifloat_binade(rounded)
    code = base + (rounded * power_of_two(scaling)).astype(I32)
    overflow = _HIFLOAT_INFINITY - 1 if saturate else _HIFLOAT_INFINITY
    code = choose(rounded > HIFLOAT8.largest, overflow, code)
    signed = choose(rounded == 0, 0, code | ((bits(x) >> 31).astype(I32) << 7))
    return choose(x != x, 0 if saturate else _HIFLOAT_NAN, signed).astype(U8)


def encode(
    x: Array, target: Format, rounding: Rounding | None = None, saturate: bool = True
) -> Array:
    """Rounds float32. Integers and float4 always saturate, and saturation turns NaN into 0."""
    rounding = rounding or target.roundings[0]
    if target.is_integer:
        return _to_integers(x, target, rounding)
    if target == HIFLOAT8:
        return _to_hifloat(x, rounding, saturate)
    return _to_regular_float(x, target, rounding, saturate)


@functools.cache
def _values(source: Format) -> np.ndarray:
    """The value of each code of a format that travels as uint8."""
    if source.is_float4:
        exponent, fraction = np.divmod(np.arange(8), 2**source.mantissa_bits)
        significand = np.minimum(exponent, 1) + fraction / 2**source.mantissa_bits
        positive = significand * 2.0 ** np.maximum(exponent - 1, 0)
        return np.concatenate([positive, -positive]).astype(F32)
    positive = np.zeros(128)
    for power, (code, width) in _hifloat_binades().items():
        positive[code : code + 2**width] = 2.0**power * (1 + np.arange(2**width) / 2**width)
    positive[_HIFLOAT_INFINITY] = np.inf
    values = np.concatenate([positive, -positive]).astype(F32)
    values[_HIFLOAT_NAN] = np.nan
    return values


def decode(codes: Array, source: Format) -> Array:
    """The float32 values."""
    if source.is_integer or source.storage != U8:
        return to_float32(codes)
    return jnp.take(_values(source), codes.astype(I32), mode="clip")


def nineteen_bits(scale: Array) -> Array:
    """The part of a float32 scale that the cube's output stage reads."""
    return from_bits(bits(scale) & np.uint32(0xFFFF_E000), F32)
