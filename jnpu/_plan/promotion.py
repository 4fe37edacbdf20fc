"""Dtype promotion. One table serves all chips; it equals torch's on the dtypes that both have."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._dtypes import BOOL, C64, C128, F32, F64, I64, U16, U32, U64, as_dtype, is_float
from .._errors import ArgumentError, DtypeError

Kind = Literal["tensor", "0-d", "numpy scalar", "python scalar"]
_PRIORITY = {"tensor": 2, "0-d": 1, "numpy scalar": 1, "python scalar": 0}
_WIDE_UNSIGNED = (U16, U32, U64)
_PYTHON_DTYPES = {0: BOOL, 1: I64, 2: F64, 3: C128}


class Operand(NamedTuple):
    dtype: np.dtype
    kind: Kind


def category(dtype: np.dtype) -> int:
    """bool < integer < float < complex."""
    return 2 if is_float(dtype) else {"b": 0, "c": 3}.get(dtype.kind, 1)


@functools.cache
def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    if a == b:
        return a
    if a in _WIDE_UNSIGNED and b.kind == "c":
        return C128 if a == U64 else b
    if any(dtype in _WIDE_UNSIGNED or (is_float(dtype) and dtype.itemsize < 2) for dtype in (a, b)):
        raise DtypeError(f"{a} and {b} have no common dtype on Ascend. Cast one of them.")
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(a, b))


def describe(value: Any) -> Operand:
    """An operand's dtype and kind. A Python number is 64 bits wide, as torch_npu passes it."""
    if type(value) in (bool, int, float, complex):
        return Operand(_PYTHON_DTYPES[category(np.dtype(type(value)))], "python scalar")
    if isinstance(value, np.generic):
        return Operand(value.dtype, "numpy scalar")
    if not hasattr(value, "shape") or isinstance(value, type | np.dtype):
        return Operand(as_dtype(value), "tensor")
    as_dtype(value.dtype)
    if value.shape == () and getattr(
        value, "weak_type", False
    ):  # A Python number that went through jit.
        return Operand(_PYTHON_DTYPES[category(value.dtype)], "python scalar")
    return Operand(value.dtype, "tensor" if value.shape else "0-d")


def combine(a: Operand, b: Operand) -> Operand:
    """The result's dtype: a scalar or 0-d operand counts only if it is of a higher category."""
    if _PRIORITY[a.kind] == _PRIORITY[b.kind]:
        return Operand(promote(a.dtype, b.dtype), a.kind)
    strong, weak = (a, b) if _PRIORITY[a.kind] > _PRIORITY[b.kind] else (b, a)
    if category(weak.dtype) <= category(strong.dtype):
        return strong
    if weak.dtype.kind == "c" and is_float(strong.dtype):
        return Operand(promote(strong.dtype, C64), strong.kind)
    return Operand(promote(strong.dtype, default_dtype(weak)), strong.kind)


def default_dtype(operand: Operand) -> np.dtype:
    """The dtype of a tensor made from this operand."""
    narrowed = {F64: F32, C128: C64} if operand.kind == "python scalar" else {}
    return narrowed.get(operand.dtype, operand.dtype)


def result_type(*operands: Any, device: Any = None) -> np.dtype:
    """The dtype of `ops.add`, `ops.sub` or `ops.mul` of these dtypes, arrays or Python numbers.

    Every chip shares the table, so `device` may be left out. Unlike in JAX, int64 and float64 are
    real dtypes, an integer with a Python float gives float32, and a 0-d array widens nothing
    within its category.
    """
    if not operands:
        raise ArgumentError("result_type needs at least one dtype, array or number.")
    by_priority = sorted(map(describe, operands), key=lambda operand: -_PRIORITY[operand.kind])
    return default_dtype(functools.reduce(combine, by_priority))
