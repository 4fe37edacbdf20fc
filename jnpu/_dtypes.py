"""Dtype names, and arrays that keep their 64 bits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ._errors import DtypeError

BOOL = np.dtype("bool")
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16 = np.dtype(jnp.bfloat16)
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
C64, C128 = (np.dtype(f"complex{bits}") for bits in (64, 128))

FLOATS = (F32, F16, BF16)
"""The float dtypes in which the AI Core computes."""

FLOAT8 = (E4M3, E5M2)

# These are abbreviated to their kind and their bits, such as `f32` and `u8`.
_REGULAR = (I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128)
_ABBREVIATIONS = {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in _REGULAR}
_ABBREVIATIONS |= {BOOL: "bool", BF16: "bf16"}

_SPELLINGS = {short: dtype for dtype, short in _ABBREVIATIONS.items()}
_SPELLINGS |= {"fp16": F16, "fp32": F32, "fp64": F64, "float": F32}


def as_dtype(value: Any) -> np.dtype:
    """Reads a dtype, or its name in NumPy's, JAX's or the vendor's spelling (`i8` is 8 bits)."""
    if isinstance(value, str):
        name = value.strip().lower()
        value = _SPELLINGS.get(name, name)
    try:
        dtype = jnp.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    is_numeric = dtype == BOOL or jnp.issubdtype(dtype, jnp.number)
    if value is None or not is_numeric:  # NumPy reads None as float64.
        raise DtypeError(
            f"{value!r} is not a dtype. Use a name such as float32, bfloat16 or int32."
        )
    return dtype


@functools.cache
def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


@functools.cache
def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


class Spec(NamedTuple):
    """The shape and dtype of an array. Prints as `bf16[8,4096]`."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any) -> Spec:
        return cls(tuple(array.shape), array.dtype)

    def __repr__(self) -> str:
        name = _ABBREVIATIONS.get(self.dtype, self.dtype)
        sizes = ",".join(map(str, self.shape))
        return f"{name}[{sizes}]"


def asarray(value: Any, dtype: DTypeLike | None = None) -> jax.Array:
    """Makes a JAX array that keeps int64, uint64 and float64 even when JAX's 64-bit types are off.

    `jax.jit` narrows NumPy arguments to 32 bits before jnpu sees them. It leaves this array alone.

    Args:
        value: an array, a number, or nested lists of numbers.
        dtype: a dtype or its name, such as `"int64"` or `"bf16"`. By default, that of `value`.

    Example:
        >>> import jnpu
        >>> x = jnpu.asarray([2**40 + 1])
        >>> print(x.dtype, x)
        int64 [1099511627777]
    """
    if dtype is not None:
        dtype = as_dtype(dtype)
    with jax.enable_x64(True):
        return jnp.asarray(value, dtype)


def as_operand(value: Any) -> jax.Array:
    """An op's operand: arrays keep their dtype; Python numbers and lists follow JAX's defaults."""
    if isinstance(value, jax.Array):
        return value
    try:
        if not isinstance(value, np.ndarray | np.generic):
            return jnp.asarray(value)
        if value.itemsize >= 8:
            return asarray(value)  # JAX would narrow it.
        return jax.device_put(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise DtypeError(f"Expected a numeric array, got {type(value).__name__}: {error}") from None
