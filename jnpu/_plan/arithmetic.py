"""How the user-level add, sub, mul and div cast their operands, and which operator they then call."""

from typing import NamedTuple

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
from .promotion import Operand, category, combine, default_dtype, promote
from .routing import Route, route_op, route_real_div

_DIVISIBLE = (BOOL, I8, U8, I16, I32, I64, *FLOATS, F64, C64, C128)


class Recipe(NamedTuple):
    """Cast the operands to `a` and `b`, call the routed operator, and cast its result to `out`.

    Attributes:
        function: "add", "sub", "mul" or "div".
        rounding: "trunc" or "floor" of the quotient, or None.
        scalar: what first happens to `b`. "reciprocal" inverts it before its cast, and
            "float32 reciprocal" after. "snap" rounds it to `out` if that moves it by 2**-23 at most.
    """

    function: str
    a: np.dtype
    b: np.dtype
    route: Route
    out: np.dtype
    rounding: str | None = None
    scalar: str | None = None


def _is_scalar(operand: Operand) -> bool:
    return operand.kind.endswith("scalar")


def _common(a: Operand, b: Operand) -> np.dtype:
    """The dtype that operands are promoted to. A scalar does not widen it within its category."""
    return (
        default_dtype(combine(a, b))
        if _is_scalar(a) or _is_scalar(b)
        else promote(a.dtype, b.dtype)
    )


def linear_recipe(function: str, a: Operand, b: Operand, device: Device) -> Recipe:
    """Add, sub or mul."""
    out, dtype, scalar = default_dtype(combine(a, b)), _common(a, b), None
    if function == "sub" and dtype == BOOL:
        raise DtypeError("Booleans cannot be subtracted. Cast them to an integer dtype.")
    route = route_op(function, dtype, device)
    if _is_scalar(a) != _is_scalar(b) and dtype in (F16, BF16):
        widens = device.soc.promotion.scalar_rules == "widen"
        if widens or (function == "mul" and dtype == BF16):
            dtype, scalar = F32, None if function == "mul" else "snap"
            route = route if route.refusal else route_op(function, dtype, device)
    return Recipe(function, dtype, dtype, route, out, scalar=scalar)


def real_div_recipe(
    a: np.dtype, b: np.dtype, device: Device, mode: int | None, is_scalar: bool | None
) -> Recipe:
    route = route_real_div(a, b, device.soc, mode, is_scalar)
    return Recipe("div", a, b, route, route.out_dtype)


def _real_division(a: Operand, b: Operand, device: Device, rounding: str | None) -> Recipe:
    """RealDiv with the casts of aclnnDiv and aclnnDivs, or of aclnnDivMod when it truncates."""
    rules, common = device.soc.promotion, _common(a, b)
    float_pair = a.dtype in FLOATS and b.dtype in FLOATS
    if _is_scalar(b) and a.dtype in FLOATS and b.dtype.kind != "c":
        if rules.scalar_rules == "widen" and is_float(b.dtype):
            return Recipe("mul", F32, F32, route_op("mul", F32, device), F32, scalar="reciprocal")
        if rules.scalar_rules == "widen":
            return real_div_recipe(F32, F32, device, 0, None)
        keeps_float32 = a.dtype == BF16 and b.dtype == F64 and rounding is None
        if rules.mixed_float_division and (keeps_float32 or (float_pair and a.dtype != b.dtype)):
            return real_div_recipe(a.dtype, F32 if keeps_float32 else b.dtype, device, None, True)
    elif float_pair and rules.mixed_float_division:
        return real_div_recipe(a.dtype, b.dtype, device, None, False)
    stays_int32 = {"never": False, "pairs": a.dtype == b.dtype == I32, "promoted": common == I32}[
        rules.int32_division
    ]
    if (rounding and common == F64) or (
        _is_scalar(b) and is_float(common) and not is_float(a.dtype)
    ):
        dtype = F32
    else:
        dtype = common if is_inexact(common) or common == BOOL or stays_int32 else F32
    return real_div_recipe(dtype, dtype, device, 1 if rounding else 0, None)


def _rounded_division(a: Operand, b: Operand, device: Device, rounding: str) -> Recipe:
    """The FloorDiv and TruncateDiv operators, which are exact for integers."""
    native = device.soc.promotion.truncate_operator
    dtype = _common(a, b) if native else promote(a.dtype, b.dtype)
    if dtype == BOOL or (native and _is_scalar(b) and dtype in FLOATS):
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
    if category(out) < (1 if rounding else 2):
        out = F32
    if _is_scalar(a):  # Only the divisor has scalar rules; a scalar dividend becomes a tensor.
        a = Operand(out, "tensor")
    if rounding == "floor" or (rounding and soc.promotion.truncate_operator):
        recipe = _rounded_division(a, b, device, rounding)
    else:
        recipe = _real_division(a, b, device, rounding)
    return recipe._replace(out=out, rounding=rounding)
