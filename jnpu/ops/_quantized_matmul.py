"""Matmuls whose two operands are quantised."""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BF16, F16, F32, F64, FLOAT8, FLOATS, I8, I32, U8, Spec, as_dtype
from .._errors import ArgumentError, DtypeError, UnmodelledOpError
from .._numerics import formats
from .._numerics.elementwise import fused
from .._numerics.formats import Format
from .._numerics.rounding import TINY, to_float32, widen_flushed
from .._order.additions import add, load_term, loaded
from .._order.axes import split_axis
from .._order.cube import contract
from .._order.integers import integer_product
from .._order.order import Order, cdiv
from .._order.schedule import Schedule
from .._plan.cube import narrow_format
from .._plan.matmul import Layout, Product, matmul_stage, uncut_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import Route
from .._plan.serving import integer_stage
from ._call import call_op
from ._kernels import finish
from ._mx import MX_BLOCK, mx_name, scale_values
from ._op import Arrays, Context, Op, Specs, broadcast
from ._quantize import format_of, spread_over_blocks
from ._scaling import (
    Factors,
    by_both_scales,
    by_packed_scale,
    check_integer_factors,
    scale_integers,
)

SCALE_BLOCK = 128

Scaling = Literal["channels", "tensor", "blocks", "mx"]


@dataclasses.dataclass(frozen=True)
class QuantizedMatmul(Op):
    """Takes `a[..., M, K]`, `b[..., K, N]`, and the `factors` that are named.

    Those are `[..., 1, N]`, and `[..., M, 1]` for the tokens' scale. With scales for blocks of K,
    that axis of size 1 counts the blocks.

    Attributes:
        scaling: "tensor" if each operand has one scale at most, and "channels" if it has vectors.
    """

    operand_formats: tuple[Format, Format]
    transposed: bool
    dtype: np.dtype
    scaling: Scaling
    factors: tuple[str, ...]

    name = "quantized_matmul"
    multiplies = True

    @property
    def _is_integer(self) -> bool:
        return self.operand_formats[0].is_integer

    def _product(self, device: Device, operands: Specs) -> Product:
        a, b = operands[:2]
        names = [
            mx_name(each) if self.scaling == "mx" else each.name for each in self.operand_formats
        ]
        operand_format, _ = (narrow_format(name, device.soc) for name in names)
        columns = b.shape[-2 if self.transposed else -1]
        layout: Layout = "linear" if self.transposed else "plain"
        sizes = 1, math.prod(a.shape[:-1]), a.shape[-1], columns
        return Product(device, operand_format, *sizes, layout, "bias" in self.factors)

    def check(self, device: Device, operands: Specs) -> Signature:
        a, b = operands[:2]
        factors = Factors.of(self.factors, operands[2:])
        if math.prod(b.shape[:-2]) != 1:
            raise UnmodelledOpError("jnpu does not model a quantised matmul with a stack of b.")
        product = self._product(device, operands)
        if self._is_integer:
            check_integer_factors(factors, self.dtype)
        elif self.dtype not in FLOATS or factors.offset is not None:
            raise UnmodelledOpError("jnpu does not model float8 sums that are quantised again.")
        elif factors.bias is not None and (self.scaling == "blocks" or not factors.has_float_bias):
            raise DtypeError("The bias of float8 sums is a float, and block scales take none.")
        batch = broadcast(*(x.shape[:-2] for x in operands))
        route = Route(
            self.name, (a.dtype, b.dtype), self.dtype, "aicore", device.soc.basis("cube.formats")
        )
        return Signature(Spec((*batch, a.shape[-2], product.n), self.dtype), route)

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None

    @property
    def _may_stream(self) -> bool:
        return not self._is_integer and self.scaling in ("tensor", "mx")

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        product = self._product(device, operands)
        if self._is_integer:
            return (integer_stage(product, "token_scale" in self.factors),)
        if self._may_stream:
            return (matmul_stage(product),)
        span = SCALE_BLOCK if self.scaling == "blocks" else None
        order = Order(span, step=product.step)
        return (uncut_stage(product.operand_format, product.k, order=order),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("matmul" if self._may_stream else self.name, operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        of_factors = ["mj" if name == "token_scale" else "jn" for name in self.factors]
        inputs = ("mk", "nk" if self.transposed else "kn", *of_factors)
        return Axes.trailing(len(operands[0].shape), inputs, "mn", k=Action.SUM, j=Action.OTHER)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        a, b = operands[:2]
        factors = Factors.of(self.factors, operands[2:])
        if self._is_integer:
            lone_scale = "scale" in self.factors and factors.scale.shape[-1] == 1
            return scale_integers(plan, integer_product(a, b, self.transposed), factors, lone_scale)
        a, b = (
            x if x.dtype in FLOAT8 else formats.decode(x, source)
            for x, source in zip((a, b), self.operand_formats)
        )
        if self.scaling == "mx":
            return finish(plan, self._with_mx_scales(plan, a, b, factors))
        if self.scaling == "blocks":
            return finish(plan, self._with_block_scales(plan, a, b, factors))

        total = contract(a, b, plan.stages[0], widen_flushed, self.transposed)
        scale, token_scale, bias, _ = factors
        if token_scale is None:
            if bias is not None:
                total = fused("add", total, to_float32(bias))
            return finish(plan, total if scale is None else by_packed_scale(total, scale))
        if self.scaling == "tensor" and bias is None:
            both = fused("mul", to_float32(token_scale), to_float32(scale))
            return finish(plan, by_packed_scale(total, both))
        return finish(plan, by_both_scales(total, factors))

    def _with_mx_scales(self, plan: Plan, a: Array, b: Array, factors: Factors) -> Array:
        """Scaling by a power of two is exact, so the operands are scaled before the cube."""
        depth = a.shape[-1]
        b_codes, b_axis = (factors.scale.mT, -1) if self.transposed else (factors.scale, -2)
        bias = None if factors.bias is None else load_term(factors.bias)

        def product(dtype: np.dtype) -> Array:
            def scaled(x: Array, codes: Array, axis: int) -> Array:
                scales = spread_over_blocks(scale_values(codes), axis, MX_BLOCK, depth)
                return (to_float32(x).astype(F64) * scales).astype(dtype)

            left, right = scaled(a, factors.token_scale, -1), scaled(b, b_codes, b_axis)
            return contract(left, right, plan.stages[0], loaded, self.transposed, bias)

        # Float32 is faster, and holds every scaled element unless a scale is extreme.
        scales = [scale_values(codes) for codes in (factors.token_scale, factors.scale)]
        extreme = [((each < TINY * 2**16) | (each > 2.0**111)).any() for each in scales]
        return lax.cond(extreme[0] | extreme[1], lambda: product(F64), lambda: product(F32))

    def _with_block_scales(self, plan: Plan, a: Array, b: Array, factors: Factors) -> Array:
        schedule = Schedule(SCALE_BLOCK, (Order(step=plan.stages[0].order.step),))

        def by_block(x: Array, axis: int, length: int) -> Array:
            return jnp.moveaxis(split_axis(x, axis, length), axis - 1, 0)

        def add_block(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
            left, right, token_scale, scale = block
            sums = contract(left, right, schedule, widen_flushed, self.transposed)
            return add(total, fused("mul", sums, fused("mul", token_scale, scale))), None

        blocks = (
            by_block(a, -1, SCALE_BLOCK),
            by_block(b, -1 if self.transposed else -2, SCALE_BLOCK),
            by_block(to_float32(factors.token_scale), -1, 1),
            by_block(to_float32(factors.scale), -2, 1),
        )
        launches = broadcast(*(x.shape[1:-2] for x in blocks))
        return lax.scan(add_block, jnp.zeros((*launches, *plan.output.shape[-2:]), F32), blocks)[0]

    def witness_inputs(self, drawn: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        if not self._is_integer:
            return [np.full_like(x, 120) if x.dtype == U8 else x for x in drawn]
        a, b = (rng.integers(-7, 8, x.shape, I8) for x in drawn[:2])
        factors = Factors.of(self.factors, drawn[2:])
        if factors.token_scale is None:
            return [a, b, *drawn[2:]]
        # The two kernels differ in a float32's last bit, which shows only beside a tie.
        sums = a.astype(F64) @ (b[..., 0, :] if self.transposed else b[..., 0]).ravel()
        scaled = np.where(sums, sums, 1)[..., None] * factors.scale.ravel()[0].astype(F64)
        tie = 1 + 2.0 ** (-11 if self.dtype == F16 else -8) * (2 * rng.integers(100) + 1)
        bias = None if factors.bias is None else np.zeros_like(factors.bias)
        token_scale = (tie / scaled).astype(factors.token_scale.dtype)
        return [a, b, *factors._replace(token_scale=token_scale, bias=bias).given().values()]


def _operand_formats(a: Array, b: Array, name: Any, has_mx_scales: bool) -> tuple[Format, Format]:
    names = name if isinstance(name, tuple) else (name, name)
    left, right = (format_of(x, own) for x, own in zip((a, b), names, strict=True))
    both_float8 = left.storage in FLOAT8 and right.storage in FLOAT8
    if left != right and not both_float8 and not (left.is_float4 and right.is_float4):
        raise UnmodelledOpError(f"jnpu does not model {left.name} times {right.name}.")
    if left.is_float4 and not has_mx_scales:
        raise DtypeError("The cube takes float4 only with MX scales, which are uint8 codes.")
    return left, right


def _wrong_shape(name: str, factor: Array | None, *shapes: tuple[int, ...]) -> ArgumentError:
    given = None if factor is None else factor.shape
    return ArgumentError(
        f"{name} must have the shape {' or '.join(map(str, shapes))}, not {given}."
    )


def _for_blocks(factors: Factors, sizes: tuple[int, int, int], is_mx: bool) -> Factors:
    """With a scale for each row and block, and for each block and column."""
    rows, depth, columns = sizes
    scale, token_scale = factors[:2]
    count = cdiv(depth, MX_BLOCK if is_mx else SCALE_BLOCK)
    width = 1 if is_mx else SCALE_BLOCK
    if scale.shape != (count, cdiv(columns, width)):
        raise _wrong_shape("scale", scale, (count, cdiv(columns, width)))
    shapes = dict.fromkeys([(rows, count), (cdiv(rows, width), count)])
    if token_scale is None or token_scale.shape not in shapes:
        raise _wrong_shape("token_scale", token_scale, *shapes)
    if token_scale.dtype != scale.dtype or scale.dtype not in (U8, F32):
        raise DtypeError("Scales for blocks are both float32, or both MX codes in uint8.")
    if len(token_scale) != rows:
        token_scale = spread_over_blocks(token_scale, -2, width, rows)
    scale = spread_over_blocks(scale, -1, width, columns)
    return factors._replace(scale=scale, token_scale=token_scale)


def as_row(name: str, factor: Array | None, size: int) -> Array | None:
    """A factor for each of `size` items, or one for all, as `[1, size]` or `[1, 1]`."""
    if factor is None:
        return None
    if factor.shape not in ((), (1,), (size,)):
        raise _wrong_shape(name, factor, (size,), (1,))
    return lax.reshape(factor, (1, factor.size))


def _quantized_matmul(
    context: Context, a: Array, b: Array, *given: Any, name: Any, transposed: bool, out_dtype: Any
) -> Array:
    if b is None or a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[-1 if transposed else 0]:
        raise ArgumentError("quantized_matmul takes a[..., M, K] and b[K, N], with the same K.")
    scale, token_scale, bias, offset = given
    leading, depth = a.shape[:-1], a.shape[-1]
    rows, columns = math.prod(leading), b.shape[0 if transposed else 1]
    is_mx = scale is not None and scale.dtype == U8
    operand_formats = _operand_formats(a, b, name, is_mx)
    factors = Factors(
        scale, token_scale, as_row("bias", bias, columns), as_row("offset", offset, columns)
    )

    scaling: Scaling
    if scale is not None and (is_mx or scale.ndim == 2):
        if operand_formats[0].is_integer:
            raise UnmodelledOpError("jnpu does not model integer operands with block scales.")
        scaling = "mx" if is_mx else "blocks"
        if token_scale is not None and token_scale.shape[:-1] == leading:
            token_scale = lax.reshape(token_scale, (rows, token_scale.shape[-1]))
        factors = factors._replace(scale=scale.T if transposed else scale, token_scale=token_scale)
        factors = _for_blocks(factors, (rows, depth, columns), is_mx)
    else:
        if token_scale is not None and scale is None:
            raise ArgumentError("token_scale needs a scale as well.")
        is_lone = all(each.size == 1 for each in (scale, token_scale) if each is not None)
        scaling = "tensor" if is_lone else "channels"
        if token_scale is not None and token_scale.shape not in (leading, (rows,), (), (1,)):
            raise _wrong_shape("token_scale", token_scale, leading, ())
        if token_scale is not None:
            token_scale = lax.reshape(token_scale, (token_scale.size, 1))
        factors = factors._replace(scale=as_row("scale", scale, columns), token_scale=token_scale)

    unscaled = I32 if operand_formats[0].is_integer else F32
    dtype = as_dtype(out_dtype or (unscaled if scale is None else BF16))
    operands = factors.given()
    op = QuantizedMatmul(operand_formats, transposed, dtype, scaling, tuple(operands))
    product = op(context, lax.reshape(a, (rows, depth)), b, *operands.values())
    return lax.reshape(product, (*leading, columns))


def quantized_matmul(
    a: ArrayLike,
    b: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    device: Device,
    token_scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    format: str | tuple[str, str] | None = None,
    transpose_b: bool = False,
) -> Array:
    """`a @ b * scale * token_scale + bias`. docs/serving.md says where each form rounds.

    On the 910B, int8 with a `token_scale` changes a few results past 256 rows, at every level.

    Args:
        a: `[..., M, K]`.
        b: `[K, N]`.
        scale: `[N]`, or one for all. For blocks, float32 `[K / 128, N / 128]`; for MX, the uint8
            `[K / 32, N]` of `mx_quantize`.
        device: the chip, which must have the format.
        token_scale: `[..., M]`, or one for all. For blocks, `[M, K / 128]` or
            `[M / 128, K / 128]`; for MX, `[M, K / 32]`.
        bias: `[N]`. An int32 one joins the exact sums.
        offset: `[N]`, added to an int8 result.
        out_dtype: by default bfloat16, or without a scale int32 or float32.
        format: of both operands, or of each, where the dtype does not say it.
        transpose_b: take `b[N, K]`, and its scales for blocks transposed too.

    Example:
        >>> import jnpu, numpy as np
        >>> a, b = np.int8([[100, 28]]), np.int8([[2], [2]])
        >>> print(jnpu.ops.quantized_matmul(a, b, 0.25, device=jnpu.Device("910b")))
        [[64]]
    """
    options = {"name": format, "transposed": bool(transpose_b), "out_dtype": out_dtype}
    factors = scale, token_scale, bias, offset
    return call_op(_quantized_matmul, device, None, a, b, *factors, **options)
