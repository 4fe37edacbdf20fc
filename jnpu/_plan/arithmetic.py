"""How the user-level add, sub, mul and div cast their operands, and which operator they call."""

from typing import Literal, NamedTuple

import numpy as np

from .._chips.device import Device
from .._dtypes import (
    BF16,
    BOOL,
    C64,
    C128,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    U8,
    is_float,
    is_inexact,
)
from .._errors import DtypeError
from .promotion import Category, Operand, category, combine, default_dtype, promote
from .routing import Route, route_op, route_real_div

_DIVISIBLE = (BOOL, I8, U8, I16, I32, I64, *FLOATS, F64, C64, C128)
_REAL_MODE, _TRUNC_MODE = 0, 1


class Recipe(NamedTuple):
    """Cast the operands to `a` and `b`, call the routed operator, and cast its result to `out`.

    Attributes:
        function: "add", "sub", "mul" or "div".
        rounding: "trunc" or "floor" of the quotient, or None.
        scalar: what first happens to the scalar. "reciprocal" inverts it before its cast, and
            "float32 reciprocal" after. "snap" rounds it to `out` if that moves it 2**-23 at most.
    """

    function: str
    a: np.dtype
    b: np.dtype
    route: Route
    out: np.dtype
    rounding: str | None = None
    scalar: Literal["reciprocal", "float32 reciprocal", "snap"] | None = None

    @property
    def refuses_zero(self) -> bool:
        """Whether the operator fails on a zero divisor."""
        return self.function == "div" and self.route.engine == "aicpu" and not is_inexact(self.b)


def _common(a: Operand, b: Operand) -> np.dtype:
    """The dtype that operands are promoted to. A scalar does not widen it within its category."""
    if a.is_scalar or b.is_scalar:
        return default_dtype(combine(a, b))
    return promote(a.dtype, b.dtype)


def linear_recipe(function: str, a: Operand, b: Operand, device: Device) -> Recipe:
    """Add, sub or mul."""
    out = default_dtype(combine(a, b))
    dtype = _common(a, b)
    if function == "sub" and dtype == BOOL:
        raise DtypeError("Booleans cannot be subtracted. Cast them to an integer dtype.")
    route = route_op(function, dtype, device)
    scalar_beside_16_bits = a.is_scalar != b.is_scalar and dtype in (F16, BF16)
    widens = device.soc.promotion.scalar_rules == "widen" or (function == "mul" and dtype == BF16)
    if not (scalar_beside_16_bits and widens):
        return Recipe(function, dtype, dtype, route, out)
    if not route.refusal:
        route = route_op(function, F32, device)
    return Recipe(function, F32, F32, route, out, scalar=None if function == "mul" else "snap")


def real_div_recipe(
    a: np.dtype, b: np.dtype, device: Device, mode: int | None = None, is_scalar: bool | None = None
) -> Recipe:
    route = route_real_div(a, b, device.soc, mode, is_scalar)
    return Recipe("div", a, b, route, route.out_dtype)


def _float_by_scalar(
    a: np.dtype, b: np.dtype, device: Device, rounding: str | None
) -> Recipe | None:
    """The chip's own rule for a float tensor and a real scalar, if it has one."""
    rules = device.soc.promotion
    if rules.scalar_rules == "widen":
        if is_float(b):
            return Recipe("mul", F32, F32, route_op("mul", F32, device), F32, scalar="reciprocal")
        return real_div_recipe(F32, F32, device, _REAL_MODE)
    if not rules.mixed_float_division:
        return None
    if a == BF16 and b == F64 and rounding is None:
        return real_div_recipe(a, F32, device, is_scalar=True)
    if b in FLOATS and a != b:
        return real_div_recipe(a, b, device, is_scalar=True)
    return None


def _division_dtype(a: Operand, b: Operand, device: Device, rounding: str | None) -> np.dtype:
    """What both operands are cast to before RealDiv."""
    common = _common(a, b)
    if rounding and common == F64:
        return F32
    if b.is_scalar and is_float(common) and not is_float(a.dtype):
        return F32
    stays_int32 = {"never": False, "pairs": a.dtype == b.dtype == I32, "promoted": common == I32}
    if is_inexact(common) or common == BOOL or stays_int32[device.soc.promotion.int32_division]:
        return common
    return F32


def _real_division(a: Operand, b: Operand, device: Device, rounding: str | None) -> Recipe:
    """RealDiv with the casts of aclnnDiv and aclnnDivs, or of aclnnDivMod when it truncates."""
    if a.dtype in FLOATS and b.is_scalar and b.dtype.kind != "c":
        if recipe := _float_by_scalar(a.dtype, b.dtype, device, rounding):
            return recipe
    elif a.dtype in FLOATS and b.dtype in FLOATS and device.soc.promotion.mixed_float_division:
        return real_div_recipe(a.dtype, b.dtype, device, is_scalar=False)
    dtype = _division_dtype(a, b, device, rounding)
    return real_div_recipe(dtype, dtype, device, _TRUNC_MODE if rounding else _REAL_MODE)


def _rounded_division(a: Operand, b: Operand, device: Device, rounding: str) -> Recipe:
    """The FloorDiv and TruncateDiv operators, which are exact for integers."""
    native = device.soc.promotion.truncate_operator
    dtype = _common(a, b) if native else promote(a.dtype, b.dtype)
    if dtype == BOOL or (native and b.is_scalar and dtype in FLOATS):
        dtype = F32
    if native and rounding == "floor" and dtype == I16:
        dtype = I32
    route = route_op("floor_div" if rounding == "floor" else "truncate_div", dtype, device)
    if rounding == "trunc" and b.kind != "tensor" and dtype in FLOATS:
        return Recipe("mul", dtype, dtype, route, dtype, scalar="float32 reciprocal")
    return Recipe("div", dtype, dtype, route, dtype)


def div_recipe(a: Operand, b: Operand, device: Device, rounding: str | None) -> Recipe:
    soc = device.soc
    for dtype in (a.dtype, b.dtype):
        if dtype not in _DIVISIBLE or (dtype == BF16 and not soc.formats.bfloat16):
            raise DtypeError(f"{soc} does not divide {dtype}. Cast to float32.")
        if rounding and dtype.kind == "c":
            raise DtypeError(f"rounding_mode={rounding!r} is not defined for {dtype}.")
    out = default_dtype(combine(a, b))
    lowest_result = Category.INTEGER if rounding else Category.FLOAT
    if category(out) < lowest_result:
        out = F32
    if a.is_scalar:  # Only the divisor has scalar rules; a scalar dividend becomes a tensor.
        a = Operand(out, "tensor")
    if rounding == "floor" or (rounding and soc.promotion.truncate_operator):
        recipe = _rounded_division(a, b, device, rounding)
    else:
        recipe = _real_division(a, b, device, rounding)
    return recipe._replace(out=out, rounding=rounding)
