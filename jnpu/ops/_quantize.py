"""Quantising with a given scale, or with one that follows the data, and back."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import F32, FLOAT8, FLOATS, I8, U8, Spec, as_dtype
from .._errors import ArgumentError, DtypeError, whole_number
from .._numerics import formats
from .._numerics.elementary import reciprocal
from .._numerics.elementwise import fused
from .._numerics.formats import Format, Rounding
from .._numerics.rounding import pin, to_float64, widen_flushed
from .._order.axes import split_axis
from .._order.hints import materialize
from .._order.order import cdiv
from .._plan.cube import narrow_format
from .._plan.plan import Plan, Signature
from .._plan.routing import Route, route_op
from ._call import call_op, with_rank
from ._kernels import finish, require_modelled
from ._op import Arrays, Context, Op, Specs, broadcast

_ALIGNED_ELEMENTS = 8


def format_route(op: str, target: Format, dtype: np.dtype, device: Device) -> Route:
    """The route of an op between floats of `dtype` and a format, which the chip must have."""
    require_modelled(dtype)
    if target.name not in ("uint8", "int32"):
        narrow_format("mxfp4" if target.is_float4 else target.name, device.soc)
    return dataclasses.replace(route_op("other", dtype, device), op=op)


def checked_rounding(rounding: Any, target: Format) -> Rounding:
    if rounding is not None and rounding not in target.roundings:
        offered = " or ".join(map(repr, target.roundings))
        raise ArgumentError(f"{target.name} has no rounding={rounding!r}. Use {offered}.")
    return rounding or target.roundings[0]


def format_of(codes: Array, name: Any) -> Format:
    """The format that `name` gives, or else the dtype."""
    if name is None and codes.dtype not in (I8, *FLOAT8):
        raise DtypeError(f"Expected int8 or float8, or a format for the codes, not {codes.dtype}.")
    found = formats.named(codes.dtype.name if name is None else name)
    if codes.dtype != found.storage:
        raise DtypeError(f"{found.name} is held in {found.storage}, not in {codes.dtype}.")
    return found


def lined_up(x: Array, name: str, factor: Array | None) -> list[Array]:
    """A scale or an offset with the rank of `x`, or nothing."""
    if factor is None:
        return []
    if broadcast(x.shape, factor.shape) != x.shape:
        raise ArgumentError(f"{name} {Spec.of(factor)} does not broadcast to {Spec.of(x)}.")
    if factor.dtype.kind not in "iu":
        require_modelled(factor.dtype)
    return [with_rank(factor, x.ndim)]


@dataclasses.dataclass(frozen=True)
class Quantize(Op):
    """Takes `x`, the scale and maybe the zero point."""

    target: Format
    multiply: bool
    rounding: Rounding
    saturate: bool

    name = "quantize"

    def check(self, device: Device, operands: Specs) -> Signature:
        output = Spec(broadcast(*(x.shape for x in operands)), self.target.storage)
        return Signature(output, format_route(self.name, self.target, operands[0].dtype, device))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x, scale, *zero_point = operands
        if self.multiply or not self.target.is_integer or self.rounding == "floor":
            scaled = fused("mul" if self.multiply else "div", x, scale)
        else:
            # In float64, a product with the reciprocal rounds to the same float32 as the quotient.
            # A tiny one becomes 0, whether or not it is flushed.
            inverse = materialize(reciprocal(to_float64(scale, True)))
            scaled = (to_float64(x, True) * inverse).astype(F32)
        if zero_point:
            scaled = fused("add", scaled, zero_point[0])
        return formats.encode(scaled, self.target, self.rounding, self.saturate)


def _quantize(context: Context, x: Array, scale: Array, zero: Array | None, *, op: Op) -> Array:
    if scale is None:
        raise ArgumentError("quantize needs a scale. dynamic_quantize takes one from the data.")
    return op(context, x, *lined_up(x, "scale", scale), *lined_up(x, "zero_point", zero))


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    device: Device,
    format: str = "int8",
    multiply: bool = False,
    rounding: Rounding | None = None,
    saturate: bool = True,
) -> Array:
    """`x / scale + zero_point` in float32, rounded to a narrow format.

    Args:
        x: floats.
        scale, zero_point: broadcast to `x`.
        device: the chip, which must have the format.
        format: "int8", "uint8", "int32", "float8_e4m3fn" or "float8_e5m2", which give that dtype;
            "int4", held in int8; or "hifloat8", "float4_e2m1" or "float4_e1m2", as uint8 codes.
        multiply: take `x * scale` instead.
        rounding: by default to even, or "away" for HiFloat8, which also has "hybrid". Integers and
            float4 also have "away" and "floor".
        saturate: clip, and turn NaN into 0, as the chip's quantise ops do. Otherwise an 8-bit float
            overflows to inf or NaN.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.quantize(np.float16([1, 3, 999]), 2.0, device=jnpu.Device("910b")))
        [  0   2 127]
    """
    target = formats.named(format)
    if not saturate and (target.is_integer or target.is_float4):
        raise ArgumentError(f"{target.name} has no infinity, so it always saturates.")
    op = Quantize(target, bool(multiply), checked_rounding(rounding, target), bool(saturate))
    return call_op(_quantize, device, None, x, scale, zero_point, op=op)


@dataclasses.dataclass(frozen=True)
class Dequantize(Op):
    """Takes the codes, the scale and maybe the offset."""

    source: Format
    dtype: np.dtype

    name = "dequantize"

    def check(self, device: Device, operands: Specs) -> Signature:
        output = Spec(broadcast(*(x.shape for x in operands)), self.dtype)
        return Signature(output, format_route(self.name, self.source, self.dtype, device))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        values, scale, *offset = operands
        if values.dtype == U8:
            values = formats.decode(values, self.source)
        if offset:
            values = fused("add", values, offset[0])
        return finish(plan, fused("mul", values, scale))


def _dequantize(
    context: Context, codes: Array, scale: Array, offset: Array | None, *, name: Any, dtype: Any
) -> Array:
    if scale is None:
        raise ArgumentError("dequantize needs a scale.")
    factors = lined_up(codes, "scale", scale) + lined_up(codes, "offset", offset)
    return Dequantize(format_of(codes, name), as_dtype(dtype))(context, codes, *factors)


def dequantize(
    codes: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    device: Device,
    format: str | None = None,
    out_dtype: DTypeLike = "float16",
) -> Array:
    """`(codes + offset) * scale` in float32, rounded once.

    Args:
        codes: as `quantize` gives them.
        scale, offset: broadcast to them.
        device: the chip.
        format: needed unless the dtype is int8 or a float8.
        out_dtype: a float.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.dequantize(np.int8([1, 2]), 2.0, 2.0, device=jnpu.Device("910b")))
        [6. 8.]
    """
    return call_op(_dequantize, device, None, codes, scale, offset, name=format, dtype=out_dtype)


class SharesScales(Op):
    """An op that gives one scale to each block of elements, which may belong to several tokens."""


@dataclasses.dataclass(frozen=True)
class RowQuantize(Op):
    """Takes `x` and maybe its smoothing factors. It gives the codes, or else each row's scale."""

    target: Format
    gives_scale: bool

    name = "dynamic_quantize"

    def check(self, device: Device, operands: Specs) -> Signature:
        shape = broadcast(*(x.shape for x in operands))
        output = (
            Spec((*shape[:-1], 1), F32) if self.gives_scale else Spec(shape, self.target.storage)
        )
        return Signature(output, format_route(self.name, self.target, operands[0].dtype, device))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands], [-1])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        rules = plan.device.soc.quantized
        x, *smooth = map(widen_flushed, operands)
        if smooth:
            x = fused("mul", x, smooth[0])
        top = materialize(jnp.max(lax.abs(x), -1, keepdims=True, initial=0))
        limit = np.float32(self.target.largest)
        inverse = fused("div", limit, top)

        aligned, unaligned = rules.long_smoothed_row if smooth else rules.long_row
        is_long = 0 < (unaligned if x.shape[-1] % _ALIGNED_ELEMENTS else aligned) < x.shape[-1]
        if rules.dynamic == "invert" or (rules.dynamic == "multiply" and is_long):
            scale = fused("div", 1.0, inverse)
        else:
            scale = fused("mul", top, np.float32(1) / limit)
        if self.gives_scale:
            return pin(scale)
        if rules.dynamic == "divide":
            return formats.encode(fused("div", x, materialize(scale)), self.target)
        return formats.encode(fused("mul", x, materialize(inverse)), self.target)


def block_maxima(x: Array, axis: int, length: int) -> Array:
    """The largest magnitude in each block of `length` along a negative axis."""
    blocks = split_axis(lax.abs(x), axis, length)
    return materialize(jnp.max(blocks, axis))


def spread_over_blocks(values: Array, axis: int, length: int, size: int) -> Array:
    """One value for each block, as one for each of `size` elements."""
    return lax.slice_in_dim(jnp.repeat(values, length, axis), 0, size, axis=axis)


@dataclasses.dataclass(frozen=True)
class BlockQuantize(SharesScales):
    """Gives the codes, or else for each row the scales of the blocks that it crosses."""

    target: Format
    gives_scale: bool
    block: tuple[int, int]

    name = "dynamic_quantize"

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        output = Spec(x.shape, self.target.storage)
        if self.gives_scale:
            output = Spec((*x.shape[:-1], cdiv(x.shape[-1], self.block[1])), F32)
        return Signature(output, format_route(self.name, self.target, x.dtype, device))

    def axes(self, operands: Specs) -> Axes:
        along = [-1] if self.block[0] == 1 else [-2, -1]
        return Axes.aligned([len(operands[0].shape)], along, Action.OTHER)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x = widen_flushed(operands[0])
        height, width = self.block
        top = block_maxima(block_maxima(x, -1, width), -2, height)
        scale = materialize(fused("div", top, self.target.largest))
        scale = spread_over_blocks(scale, -2, height, x.shape[-2])
        if self.gives_scale:
            return pin(scale)
        scaled = fused("div", x, spread_over_blocks(scale, -1, width, x.shape[-1]))
        return formats.encode(scaled, self.target)


def _dynamic_quantize(
    context: Context, x: Array, smooth: Array | None, *, target: Format, block: Any
) -> tuple[Array, Array]:
    if target.is_float4 or target.name in ("uint8", "int32"):
        raise ArgumentError(f"dynamic_quantize has no {target.name}. For float4, use mx_quantize.")
    if x.dtype not in FLOATS or x.ndim < (1 if block is None else 2):
        raise ArgumentError(f"dynamic_quantize takes rows of floats, not {Spec.of(x)}.")
    if block is None:
        operands = [x, *lined_up(x, "smooth", smooth)]
        scale = RowQuantize(target, gives_scale=True)(context, *operands)
        return RowQuantize(target, gives_scale=False)(context, *operands), scale[..., 0]
    if smooth is not None or not isinstance(block, tuple) or len(block) != 2:
        raise ArgumentError(f"block={block!r} must be (rows, columns), and goes without smooth.")
    height, width = (whole_number("block", size, least=1) for size in block)
    codes = BlockQuantize(target, False, (height, width))(context, x)
    scale = BlockQuantize(target, True, (height, width))(context, x)
    return codes, scale if height == 1 else lax.slice_in_dim(scale, 0, None, height, x.ndim - 2)


def dynamic_quantize(
    x: ArrayLike,
    *,
    device: Device,
    format: str = "int8",
    smooth: ArrayLike | None = None,
    block: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """The codes and the float32 scales that bring each row's largest magnitude to the format's.

    Chips differ in the last bit of a scale, and so in a few codes.

    Args:
        x: `[..., M, K]`.
        device: the chip.
        format: "int8", "int4", "float8_e4m3fn", "float8_e5m2" or "hifloat8".
        smooth: `[K]`, by which `x` is multiplied first.
        block: give a scale to each block of so many rows and columns instead. Blocks of several
            rows tie tokens together, at every level.

    Example:
        >>> import jnpu, numpy as np
        >>> print(*jnpu.ops.dynamic_quantize(np.float16([[254, 20]]), device=jnpu.Device("950")))
        [[127  10]] [2.]
    """
    options = {"target": formats.named(format), "block": block}
    return call_op(_dynamic_quantize, device, None, x, smooth, **options)
