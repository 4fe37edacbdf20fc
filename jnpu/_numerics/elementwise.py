"""Elementwise functions and casts on stored dtypes: widen, operate, round."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BOOL, F16, F32, F64, FLOATS, is_float
from . import double, elementary, special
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
    **{fn.__name__: fn for fn in (special.erf, special.erfc, special.erf_inv)},
    **{
        name: getattr(elementary, name)
        for family in (
            ("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic"),
            ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
        for name in family
    },
}

_FLAT_AT_ZERO = ("exp", "exp2", "logistic", "cosh", "erfc")
"""Whether the host flushes a subnormal operand of these makes no difference."""

_DOUBLE: dict[str, Function] = {
    "add": double.add,
    "sub": lambda a, b: double.add(a, -b),
    "mul": double.multiply,
    "div": double.divide,
}


def _broadcast(operands: Sequence[Array]) -> list[Array]:
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    return [
        lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape))) for x in operands
    ]


def apply(name: str, *operands: Array, dtype: np.dtype, mode: Mode) -> Array:
    """Computes a function in float32, rounded to nearest, and then rounds that to `dtype`."""
    if dtype.kind == "c" or dtype == F64:
        a, b = _broadcast(operands)
        return _DOUBLE[name](a, b) if dtype == F64 else _complex(name, a, b, mode)
    halves = all(x.dtype == F16 for x in operands)
    if (name in ("add", "sub") and (halves or mode.flush)) or (name == "mul" and halves):
        # Hosts agree on these in float32: a result below TINY is exact, or cannot arise.
        single = flush(ARITHMETIC[name](*_broadcast([widen_flushed(x) for x in operands])))
    elif name in _FLAT_AT_ZERO:
        single = round_float64(FUNCTIONS[name](to_float32(operands[0]).astype(F64)), mode.flush)
    else:
        wide = _broadcast([to_float64(x, mode.flush) for x in operands])
        single = round_float64(FUNCTIONS[name](*wide), mode.flush)
    return narrow(single, dtype, mode.saturate)


def fused(name: str, *operands: Array | float) -> Array:
    """One float32 operation inside a fused kernel, where subnormals are flushed on every chip."""
    return apply(name, *(jnp.asarray(x, F32) for x in operands), dtype=F32, mode=Mode(flush=True))


def decay(x: Array, top: Array) -> Array:
    """`fused("exp", fused("sub", x, top))`, without the steps that cannot change an exponential."""
    return round_sum(elementary.exp((to_float32(x) - to_float32(top)).astype(F64)))


def _complex(name: str, a: Array, b: Array, mode: Mode) -> Array:
    """The schoolbook product and Smith's quotient, with every real operation rounded."""

    def part(name: str) -> Function:
        return lambda x, y: apply(name, x, y, dtype=x.dtype, mode=mode)

    add, sub, mul, div = map(part, ARITHMETIC)
    p, q, r, s = a.real, a.imag, b.real, b.imag
    if name == "mul":
        return lax.complex(sub(mul(p, r), mul(q, s)), add(mul(p, s), mul(q, r)))
    if name != "div":
        return lax.complex(part(name)(p, r), part(name)(q, s))
    turn = bits(lax.abs(r)) < bits(lax.abs(s))  # Then divide -i a by -i b.
    p, q, r, s = choose(turn, q, p), choose(turn, -p, q), choose(turn, s, r), choose(turn, -r, s)
    ratio = choose(is_zero(r), 0, div(s, r))
    scale = add(r, mul(s, ratio))
    return lax.complex(div(add(p, mul(q, ratio)), scale), div(sub(q, mul(p, ratio)), scale))


def round_to_integer(x: Array, how: str) -> Array:
    """The "floor" or "trunc" of a float, in its own dtype."""
    wide = x if x.dtype == F64 else to_float32(x)
    whole = jnp.trunc(wide)
    if how == "floor":
        whole = choose(jnp.signbit(x) & ~is_zero(x) & (whole == 0), -1, lax.floor(wide))
    return cast(whole, x.dtype)


def cast(x: Array, dtype: np.dtype, saturate: bool = False) -> Array:
    """Converts, keeping subnormals. Floats narrower than float32 are reached through float32."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return lax.complex(cast(jnp.real(x), part), cast(jnp.imag(x), part))
    if x.dtype.kind == "c":
        return (
            ~(is_zero(x.real) & is_zero(x.imag)) if dtype == BOOL else cast(x.real, dtype, saturate)
        )
    if dtype == BOOL:
        return ~is_zero(x)
    if not is_float(dtype):
        return (to_float32(x) if x.dtype in FLOATS else x).astype(dtype)
    if dtype == F64:
        return pin(to_float64(x)) if is_float(x.dtype) else x.astype(F64)
    single = round_float64(x) if x.dtype == F64 else to_float32(x)
    if dtype in FLOATS:
        return narrow(single, dtype, saturate)
    return lax.optimization_barrier(
        pin(single).astype(dtype)
    )  # An 8-bit round trip must not be skipped.


def integer_divide(a: Array, b: Array, how: str) -> Array:
    """The exact quotient, rounded by "trunc" or "floor". A zero divisor gives all ones."""
    a, b = _broadcast([a, b])
    safe = choose(b == 0, 1, b)
    return choose(b == 0, ~jnp.zeros_like(a), lax.div(a, safe) if how == "trunc" else a // safe)
