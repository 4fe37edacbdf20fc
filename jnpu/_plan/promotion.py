"""Dtype promotion. One table serves all chips; it equals torch's on the dtypes that both have."""

import enum
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._chips.device import Device, checked_device
from .._dtypes import BF16, BOOL, C64, C128, F32, F64, I64, U16, U32, U64, as_dtype, is_float
from .._errors import ArgumentError, DtypeError

Kind = Literal["tensor", "0-d", "numpy scalar", "python scalar"]
_PRIORITY = {"tensor": 2, "0-d": 1, "numpy scalar": 1, "python scalar": 0}
_WIDE_UNSIGNED = (U16, U32, U64)


class Category(enum.IntEnum):
    BOOLEAN = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


_PYTHON_DTYPES = dict(zip(Category, (BOOL, I64, F64, C128)))


class Operand(NamedTuple):
    dtype: np.dtype
    kind: Kind

    @property
    def is_scalar(self) -> bool:
        return self.kind in ("numpy scalar", "python scalar")


def category(dtype: np.dtype) -> Category:
    if is_float(dtype):
        return Category.FLOAT
    return {"b": Category.BOOLEAN, "c": Category.COMPLEX}.get(dtype.kind, Category.INTEGER)


def _mixes_with_nothing(dtype: np.dtype) -> bool:
    return dtype in _WIDE_UNSIGNED or (is_float(dtype) and dtype.itemsize < 2)


@functools.cache
def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    if a == b:
        return a
    if a in _WIDE_UNSIGNED and b.kind == "c":
        return C128 if a == U64 else b
    if _mixes_with_nothing(a) or _mixes_with_nothing(b):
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
    dtype = as_dtype(value.dtype)
    if value.shape != ():
        return Operand(dtype, "tensor")
    if getattr(value, "weak_type", False):  # A Python number that went through jit.
        return Operand(_PYTHON_DTYPES[category(dtype)], "python scalar")
    return Operand(dtype, "0-d")


def combine(a: Operand, b: Operand) -> Operand:
    """The result's dtype: a scalar or 0-d operand counts only if it is of a higher category."""
    if _PRIORITY[a.kind] == _PRIORITY[b.kind]:
        return Operand(promote(a.dtype, b.dtype), a.kind)
    weak, strong = sorted((a, b), key=lambda operand: _PRIORITY[operand.kind])
    if category(weak.dtype) <= category(strong.dtype):
        return strong
    if weak.dtype.kind == "c" and is_float(strong.dtype):
        return Operand(promote(strong.dtype, C64), strong.kind)
    return Operand(promote(strong.dtype, default_dtype(weak)), strong.kind)


def default_dtype(operand: Operand) -> np.dtype:
    """The dtype of a tensor made from this operand."""
    if operand.kind == "python scalar":
        return {F64: F32, C128: C64}.get(operand.dtype, operand.dtype)
    return operand.dtype


def result_type(*operands: Any, device: Device | None = None) -> np.dtype:
    """The dtype of `ops.add`, `ops.sub` or `ops.mul`.

    Unlike in JAX, int64 and float64 are real dtypes, an integer with a Python float gives float32,
    and a 0-d array widens nothing within its category.

    Args:
        operands: dtypes, arrays or Python numbers.
        device: every chip shares the table, but one without bfloat16 refuses that result.

    Example:
        >>> import jnpu
        >>> print(jnpu.result_type("int64", 2.5), jnpu.result_type("float16", "bfloat16"))
        float32 float32
    """
    if not operands:
        raise ArgumentError("result_type needs at least one dtype, array or number.")
    strongest_first = sorted(map(describe, operands), key=lambda operand: -_PRIORITY[operand.kind])
    dtype = default_dtype(functools.reduce(combine, strongest_first))
    if device is not None and not checked_device(device).soc.formats.bfloat16 and dtype == BF16:
        raise DtypeError(f"{device.soc} has no bfloat16. Cast to float16 or float32.")
    return dtype
