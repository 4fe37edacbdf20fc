"""What a quantised matmul does to its sums on their way out of the cube."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import BF16, F16, F32, FLOATS, I8, I32
from .._errors import DtypeError, UnmodelledOpError
from .._numerics import formats
from .._numerics.elementwise import fused
from .._numerics.rounding import narrow, to_float32
from .._plan.plan import Plan
from .._plan.serving import DECODE
from ._kernels import finish

_NINE_BITS = (-256, 255)


class Factors(NamedTuple):
    """The optional operands of a quantised matmul, as arrays or specs."""

    scale: Any = None
    token_scale: Any = None
    bias: Any = None
    offset: Any = None

    @classmethod
    def of(cls, names: Sequence[str], operands: Sequence[Any]) -> "Factors":
        return cls(**dict(zip(names, operands, strict=True)))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def has_float_bias(self) -> bool:
        return self.bias is not None and self.bias.dtype != I32


def check_integer_factors(factors: Factors, dtype: np.dtype) -> None:
    """Raises unless the chip's table has a row for these operands and this result."""
    for name, factor in factors.given().items():
        if factor.dtype not in FLOATS and (name, factor.dtype) != ("bias", I32):
            raise DtypeError(f"{name} must be a float, not {factor.dtype}.")
    if dtype == I32:
        allowed = set() if factors.has_float_bias else {"bias"}
    elif factors.scale is None:
        raise DtypeError(f"Integer sums need a scale to become {dtype}.")
    elif dtype == I8:
        allowed = {"scale", "offset"} if factors.has_float_bias else {"scale", "offset", "bias"}
    elif dtype == F16 and factors.token_scale is None and factors.has_float_bias:
        allowed = {"scale"}
    elif dtype in (F16, BF16):
        allowed = {"scale", "token_scale", "bias"}
    else:
        raise UnmodelledOpError(f"jnpu does not model integer sums scaled to {dtype}.")
    if others := sorted(factors.given().keys() - allowed):
        raise UnmodelledOpError(f"jnpu does not model results in {dtype} with this {others[0]}.")


def by_both_scales(total: Array, factors: Factors, scales_first: bool = False) -> Array:
    """The channel's scale, then the token's, then a float bias."""
    scale = to_float32(factors.scale)
    if factors.token_scale is None:
        total = fused("mul", total, scale)
    elif scales_first:
        total = fused("mul", total, fused("mul", to_float32(factors.token_scale), scale))
    else:
        total = fused("mul", fused("mul", total, scale), to_float32(factors.token_scale))
    return fused("add", total, to_float32(factors.bias)) if factors.has_float_bias else total


def by_packed_scale(total: Array, scale: Array) -> Array:
    return fused("mul", total, formats.nineteen_bits(to_float32(scale)))


def scale_integers(plan: Plan, sums: Array, factors: Factors, lone_scale: bool) -> Array:
    """The result, from exact int32 sums. `lone_scale` says that one scale serves all columns."""
    dtype = plan.output.dtype
    if factors.bias is not None and not factors.has_float_bias:
        sums = sums + factors.bias
    if dtype == I32:
        return sums
    total = sums.astype(F32)
    if dtype == I8:
        whole = _nine_bit_integer(by_packed_scale(total, factors.scale))
        if factors.offset is not None:
            whole += _nine_bit_integer(to_float32(factors.offset))
        return formats.encode(whole, formats.named("int8"))
    packs = dtype == F16 or (lone_scale and plan.device.soc.quantized.lone_scale_is_packed)
    if packs and factors.token_scale is None and not factors.has_float_bias:
        # The cube's own output stage does this, and it always saturates.
        return narrow(by_packed_scale(total, factors.scale), dtype, True)
    decodes = any(stage.variant == DECODE for stage in plan.stages)
    return finish(plan, by_both_scales(total, factors, scales_first=decodes))


def _nine_bit_integer(x: Array) -> Array:
    return jnp.clip(jnp.rint(x), *_NINE_BITS)
