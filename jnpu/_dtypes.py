"""Dtype names, and arrays that keep their 64 bits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._errors import DtypeError

BOOL = np.dtype("bool")
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
BF16, F16, F32, F64 = (
    np.dtype(jnp.bfloat16),
    np.dtype("float16"),
    np.dtype("float32"),
    np.dtype("float64"),
)
C64, C128 = np.dtype("complex64"), np.dtype("complex128")

FLOATS = (F32, F16, BF16)
"""The float dtypes in which the AI Core computes."""

_SHORT = {
    **{"bool": BOOL, "bf16": BF16},
    **{
        f"{t.kind}{8 * t.itemsize}": t
        for t in (I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128)
    },
}
_ABBREVIATIONS = {dtype: short for short, dtype in _SHORT.items()}
_SPELLINGS = _SHORT | {"fp16": F16, "fp32": F32, "fp64": F64, "float": F32}


def as_dtype(value: Any) -> np.dtype:
    """Reads a dtype, or its name in NumPy's, JAX's or the vendor's spelling (`i8` is 8 bits)."""
    if isinstance(value, str):
        name = value.strip().lower()
        value = _SPELLINGS.get(name, name)
    try:
        dtype = jnp.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if value is None or not (dtype == BOOL or jnp.issubdtype(dtype, jnp.number)):
        raise DtypeError(
            f"{value!r} is not a dtype. Use a name such as float32, bfloat16 or int32."
        )
    return dtype


@functools.cache
def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


class Spec(NamedTuple):
    """The shape and dtype of an array. Prints as `bf16[8,4096]`."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any) -> Spec:
        return cls(tuple(array.shape), array.dtype)

    def __repr__(self) -> str:
        return f"{_ABBREVIATIONS.get(self.dtype, self.dtype)}[{','.join(map(str, self.shape))}]"


def asarray(value: Any, dtype: Any = None) -> jax.Array:
    """Makes a JAX array that keeps int64, uint64 and float64 even when JAX's 64-bit types are off.

    `jax.jit` narrows NumPy arguments to 32 bits before jnpu sees them. It leaves this array alone.
    """
    with jax.enable_x64(True):
        return jnp.asarray(value, None if dtype is None else as_dtype(dtype))


def as_operand(value: Any) -> jax.Array:
    """An op's operand: arrays keep their dtype; Python numbers and lists follow JAX's defaults."""
    if isinstance(value, jax.Array):
        return value
    try:
        if isinstance(value, np.ndarray | np.generic):
            return asarray(value) if value.itemsize >= 8 else jax.device_put(value)
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise DtypeError(f"Expected a numeric array, got {type(value).__name__}: {error}") from None
