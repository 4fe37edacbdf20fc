"""Elementwise functions and casts on stored dtypes: widen, operate, round."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BOOL, F16, F32, F64, FLOAT8, FLOATS, is_float
from . import double, elementary, formats, single, special
from .rounding import (
    Mode,
    bits,
    choose,
    flush,
    fused_multiply_add,
    is_zero,
    narrow,
    pin,
    quotient,
    round_float64,
    round_sum,
    to_float32,
    to_float64,
    widen_flushed,
)

Function = Callable[..., Array]

ARITHMETIC: dict[str, Function] = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": quotient}
"""Correctly rounded in every float dtype, and defined for complex ones."""

FUNCTIONS: dict[str, Function] = {
    **ARITHMETIC,
    "fma": fused_multiply_add,
    "pow": elementary.power,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erf_inv,
    "sqrt": elementary.sqrt,
    "rsqrt": elementary.rsqrt,
    "cbrt": elementary.cbrt,
    "exp": elementary.exp,
    "exp2": elementary.exp2,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log2": elementary.log2,
    "log1p": elementary.log1p,
    "logistic": elementary.logistic,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tan": elementary.tan,
    "asin": elementary.asin,
    "acos": elementary.acos,
    "atan": elementary.atan,
    "atan2": elementary.atan2,
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "tanh": elementary.tanh,
    "asinh": elementary.asinh,
    "acosh": elementary.acosh,
    "atanh": elementary.atanh,
}
"""Functions of float32 values widened to float64, by name. `apply` rounds their results."""

_FLAT_AT_ZERO = ("exp", "exp2", "logistic", "cosh", "erfc")
"""Whether the host flushes a subnormal operand of these makes no difference."""

_KEEPING_SUBNORMALS: dict[str, Function] = {
    "add": single.add,
    "sub": single.subtract,
    "mul": single.multiply,
    "div": single.divide,
}

_DOUBLE: dict[str, Function] = {
    "add": double.add,
    "sub": lambda a, b: double.add(a, -b),
    "mul": double.multiply,
    "div": double.divide,
}


def _broadcast(operands: Sequence[Array]) -> list[Array]:
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    rank = len(shape)
    return [lax.broadcast_in_dim(x, shape, range(rank - x.ndim, rank)) for x in operands]


def _hosts_agree_in_float32(name: str, operands: Sequence[Array], mode: Mode) -> bool:
    """Whether a result below `TINY` cannot arise, or is exact and then flushed."""
    all_float16 = all(x.dtype == F16 for x in operands)
    if name in ("add", "sub"):
        return all_float16 or mode.flush
    all_short = all(x.dtype.itemsize <= 2 for x in operands)
    return name == "mul" and (all_float16 or (all_short and mode.flush))


def apply(name: str, *operands: Array, dtype: np.dtype, mode: Mode) -> Array:
    """Computes a function in float32, rounded to nearest, and then rounds that to `dtype`."""
    if dtype == F64:
        a, b = _broadcast(operands)
        return _DOUBLE[name](a, b)
    if dtype.kind == "c":
        a, b = _broadcast(operands)
        return _complex(name, a, b, mode)

    return narrow(_in_float32(name, operands, mode), dtype, mode.saturate)


def _in_float32(name: str, operands: Sequence[Array], mode: Mode) -> Array:
    if _hosts_agree_in_float32(name, operands, mode):
        return flush(ARITHMETIC[name](*_broadcast([widen_flushed(x) for x in operands])))
    if name == "div" and all(x.dtype == F16 for x in operands):  # Far from float32's subnormals.
        return quotient(*_broadcast([to_float64(x) for x in operands])).astype(F32)
    if name == "mul" and operands[0] is operands[1]:
        return single.square(to_float32(operands[0]), mode.flush)
    if name == "mul" and mode.flush:
        return single.multiply_flushed(*_broadcast([to_float32(x) for x in operands]))
    if name == "mul" and all(x.dtype.itemsize <= 2 for x in operands):
        return single.multiply(*_broadcast([to_float32(x) for x in operands]), short=True)
    if name in _KEEPING_SUBNORMALS and not mode.flush:
        return _KEEPING_SUBNORMALS[name](*_broadcast([to_float32(x) for x in operands]))
    if name in _FLAT_AT_ZERO:
        widened = [to_float32(operands[0]).astype(F64)]
    else:
        widened = _broadcast([to_float64(x, mode.flush) for x in operands])
    return round_float64(FUNCTIONS[name](*widened), mode.flush)


def fused(name: str, *operands: Array | np.float32 | float) -> Array:
    """One float32 operation inside a fused kernel, where subnormals are flushed on every chip.

    Operands of 16 bits or fewer are best passed as they are, since their product needs no float64.
    A NaN is not made canonical, so a kernel's result must still be narrowed.
    """
    arrays = [
        x if isinstance(x, Array) and x.dtype != F64 else jnp.asarray(x, F32) for x in operands
    ]
    return _in_float32(name, arrays, Mode(flush=True))


def decay(x: Array, top: Array) -> Array:
    """`fused("exp", fused("sub", x, top))`, without the steps that cannot change an exponential."""
    difference = to_float32(x) - to_float32(top)
    return round_sum(elementary.exp(difference.astype(F64)))


def _complex(name: str, a: Array, b: Array, mode: Mode) -> Array:
    """The schoolbook product and Smith's quotient, with every real operation rounded."""

    def rounded(name: str) -> Function:
        return lambda x, y: apply(name, x, y, dtype=x.dtype, mode=mode)

    add, sub, mul, div = map(rounded, ("add", "sub", "mul", "div"))
    p, q = a.real, a.imag
    r, s = b.real, b.imag
    if name == "add":
        return lax.complex(add(p, r), add(q, s))
    if name == "sub":
        return lax.complex(sub(p, r), sub(q, s))
    if name == "mul":
        real = sub(mul(p, r), mul(q, s))
        imaginary = add(mul(p, s), mul(q, r))
        return lax.complex(real, imaginary)

    # Smith's formula needs |s| <= |r|. Multiplying both operands by -i makes it so.
    turn = bits(lax.abs(r)) < bits(lax.abs(s))
    p, q = choose(turn, q, p), choose(turn, -p, q)
    r, s = choose(turn, s, r), choose(turn, -r, s)
    ratio = choose(is_zero(r), 0, div(s, r))
    scale = add(r, mul(s, ratio))
    real = div(add(p, mul(q, ratio)), scale)
    imaginary = div(sub(q, mul(p, ratio)), scale)
    return lax.complex(real, imaginary)


def round_to_integer(x: Array, how: str) -> Array:
    """The "floor" or "trunc" of a float, in its own dtype."""
    wide = x if x.dtype == F64 else to_float32(x)
    whole = jnp.trunc(wide)
    if how == "floor":
        # A flushing host would give -0 for a negative subnormal.
        just_below_zero = jnp.signbit(x) & ~is_zero(x) & (whole == 0)
        whole = choose(just_below_zero, -1, lax.floor(wide))
    return cast(whole, x.dtype)


def _cast_to_float(x: Array, dtype: np.dtype, saturate: bool) -> Array:
    if dtype == F64:
        return pin(to_float64(x)) if is_float(x.dtype) else x.astype(F64)
    value = round_float64(x) if x.dtype == F64 else to_float32(x)
    if dtype in FLOATS:
        return narrow(value, dtype, saturate)
    if dtype in FLOAT8:
        return formats.encode(value, formats.named(dtype.name), saturate=False)
    # The barrier keeps the compiler from skipping a round trip through an 8-bit float.
    return lax.optimization_barrier(pin(value).astype(dtype))


def cast(x: Array, dtype: np.dtype, saturate: bool = False) -> Array:
    """Converts, keeping subnormals. Floats narrower than float32 are reached through float32."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return lax.complex(cast(jnp.real(x), part), cast(jnp.imag(x), part))
    if x.dtype.kind == "c":
        if dtype == BOOL:
            return ~(is_zero(x.real) & is_zero(x.imag))
        return cast(x.real, dtype, saturate)
    if dtype == BOOL:
        return ~is_zero(x)
    if is_float(dtype):
        return _cast_to_float(x, dtype, saturate)
    if x.dtype in (*FLOATS, *FLOAT8):
        return to_float32(x).astype(dtype)
    return x.astype(dtype)


def integer_divide(a: Array, b: Array, how: str) -> Array:
    """The exact quotient, rounded by "trunc" or "floor". A zero divisor gives all ones."""
    a, b = _broadcast([a, b])
    divisor = choose(b == 0, 1, b)
    result = lax.div(a, divisor) if how == "trunc" else a // divisor
    return choose(b == 0, ~jnp.zeros_like(a), result)
