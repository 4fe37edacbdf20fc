"""The MX formats: a narrow float, with a power of two for each block of 32."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F64, FLOAT8, I32, I64, U8, Spec
from .._errors import ArgumentError
from .._numerics import formats
from .._numerics.elementwise import fused
from .._numerics.formats import Format, Rounding
from .._numerics.rounding import bits, from_bits, round_float64, widen_flushed
from .._order.hints import materialize
from .._order.order import cdiv
from .._plan.cube import narrow_format
from .._plan.plan import Plan, Signature
from ._call import call_op, checked_axis
from ._op import Arrays, Context, Specs
from ._quantize import (
    SharesScales,
    block_maxima,
    checked_rounding,
    format_route,
    spread_over_blocks,
)

MX_BLOCK = 32
_BIAS = 127
_NOT_A_NUMBER = 255


def mx_name(element: Format) -> str:
    """What the chips call the format with these elements."""
    if element.is_float4:
        return "mxfp4"
    if element.storage in FLOAT8:
        return "mxfp8"
    raise ArgumentError(f"MX elements are float8 or float4, not {element.name}.")


def scale_values(codes: Array) -> Array:
    """The float64 value of each scale's code."""
    value = from_bits((codes.astype(I64) + (1023 - _BIAS)) << 52, F64)
    return jnp.where(codes == _NOT_A_NUMBER, np.nan, value)


@dataclasses.dataclass(frozen=True)
class MxQuantize(SharesScales):
    """Gives the elements, or else the scales' codes. Blocks run along a negative `axis`."""

    target: Format
    axis: int
    rounding: Rounding
    rounds_scale_up: bool
    gives_scale: bool = False

    name = "mx_quantize"

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        narrow_format(mx_name(self.target), device.soc)
        shape = list(x.shape)
        if self.gives_scale:
            shape[self.axis] = cdiv(shape[self.axis], MX_BLOCK)
        output = Spec(tuple(shape), U8 if self.gives_scale else self.target.storage)
        return Signature(output, format_route(self.name, self.target, x.dtype, device))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operands[0].shape)], [self.axis])

    def _scale_codes(self, top: Array) -> Array:
        if self.rounds_scale_up:
            ratio = fused("div", top, self.target.largest)
            exponent = formats.exponent_of(ratio) + ((bits(ratio) & 0x7F_FFFF) != 0).astype(I32)
        else:
            exponent = formats.exponent_of(top) - self.target.top_exponent
        codes = jnp.where(lax.is_finite(top), jnp.maximum(exponent + _BIAS, 0), _NOT_A_NUMBER)
        return materialize(codes.astype(U8))

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x = widen_flushed(operands[0])
        codes = self._scale_codes(block_maxima(x, self.axis, MX_BLOCK))
        if self.gives_scale:
            return codes
        inverse = 1 / scale_values(codes)
        if not self.rounds_scale_up:
            inverse = jnp.where(codes == 0, 0, inverse)
        inverse = spread_over_blocks(materialize(inverse), self.axis, MX_BLOCK, x.shape[self.axis])
        scaled = round_float64(x.astype(F64) * inverse, True)
        return formats.encode(scaled, self.target, self.rounding)


def _mx_quantize(
    context: Context, x: Array, *, target: Format, axis: int, rounding: Any, scale_rule: str
) -> tuple[Array, Array]:
    if scale_rule not in ("floor", "ceil") or (scale_rule == "ceil" and target.is_float4):
        raise ArgumentError(f"scale_rule={scale_rule!r} must be 'floor' or, for float8, 'ceil'.")
    rounding = checked_rounding(rounding, target)
    op = MxQuantize(target, checked_axis(axis, x.ndim), rounding, scale_rule == "ceil")
    return op(context, x), dataclasses.replace(op, gives_scale=True)(context, x)


def mx_quantize(
    x: ArrayLike,
    *,
    device: Device,
    format: str = "float4_e2m1",
    axis: int = -1,
    rounding: Rounding = "even",
    scale_rule: Literal["floor", "ceil"] = "floor",
) -> tuple[Array, Array]:
    """The elements, and for each block of 32 a uint8 code `c` that stands for `2 ** (c - 127)`.

    A block with inf or NaN gets the code 255, which is NaN, and elements of 0.

    Args:
        x: floats.
        device: the chip, which must have the format.
        format: of the elements: a float8 or float4 one, as for `quantize`.
        axis: along which blocks run. Along the tokens, they tie tokens together.
        rounding: float4 also has "away" and "floor".
        scale_rule: "floor" is the OCP rule, which can clip the largest element. "ceil" cannot.

    Example:
        >>> import jnpu, numpy as np
        >>> print(*jnpu.ops.mx_quantize(np.float16([12, 1]), device=jnpu.Device("950")))
        [7 1] [128]
    """
    options = {"axis": axis, "rounding": rounding, "scale_rule": scale_rule}
    return call_op(_mx_quantize, device, None, x, target=formats.named(format), **options)
