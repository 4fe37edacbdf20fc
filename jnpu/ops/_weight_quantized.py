"""The matmul of float activations and integer weights."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BF16, F16, F32, I8, Spec
from .._errors import ArgumentError, DtypeError, UnmodelledOpError, whole_number
from .._numerics import formats
from .._numerics.elementwise import fused
from .._numerics.formats import Format
from .._numerics.rounding import bits, from_bits, narrow, past_ties, to_float32, widen_flushed
from .._order.additions import load_term
from .._order.cube import contract
from .._order.hints import materialize
from .._order.integers import integer_product
from .._order.order import cdiv
from .._order.vector import sum_axis
from .._plan.cube import cube_format, narrow_format
from .._plan.matmul import Layout, Product
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from .._plan.serving import EXPANSION, weight_only_stage
from ._call import call_op
from ._kernels import finish, stored_as
from ._op import Arrays, Context, Op, Specs, broadcast
from ._quantize import format_of, spread_over_blocks
from ._quantized_matmul import as_row
from ._scaling import Factors

_GROUP_ALIGN = 32
_EXPANDED_INT4_GROUPS = (64, 128)

# The expansion writes an activation, as a share of its row's largest, as `a1 / F + a2 / G`.
_F = np.float32(127.499)
_G = np.float32(2) * _F * _F
_TRUE_DIVISION_BELOW = 128


@dataclasses.dataclass(frozen=True)
class WeightQuantizedMatmul(Op):
    """Takes `x[..., M, K]`, `w[..., K, N]`, and the `factors` that are named.

    Attributes:
        group: how many terms of K share a scale, which is then `[..., K / group, N]`. 0 is all.
    """

    weight_format: Format
    transposed: bool
    group: int
    factors: tuple[str, ...]

    name = "weight_quantized_matmul"
    multiplies = True

    def check(self, device: Device, operands: Specs) -> Signature:
        x, w = operands[:2]
        factors = Factors.of(self.factors, operands[2:])
        narrow_format(self.weight_format.name, device.soc)
        if x.dtype not in (F16, BF16):
            raise DtypeError("x must be float16 or bfloat16.")
        if any(each.dtype != x.dtype for each in (factors.scale, factors.offset) if each):
            raise DtypeError(f"The scale and the offset must be {x.dtype}, as x is.")
        if math.prod(w.shape[:-2]) != 1:
            raise UnmodelledOpError("jnpu does not model a stack of quantised weights.")
        route = route_op("matmul", x.dtype, device)
        (stage,) = self.stages(device, operands)
        if stage.variant == EXPANSION and self.weight_format.name == "int4":
            raise UnmodelledOpError(
                "For so few rows and int4 weights, the chip expands the activations in a way that "
                "jnpu does not model. Dequantise the weights, and use an ordinary matmul."
            )
        batch = broadcast(*(each.shape[:-2] for each in operands))
        columns = w.shape[-2 if self.transposed else -1]
        return Signature(Spec((*batch, x.shape[-2], columns), x.dtype), route)

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None

    def _most_expanded_rows(self, device: Device, scale: Spec) -> int:
        limit = device.soc.quantized.expansion_rows
        is_int4 = self.weight_format.name == "int4"
        if self.group:
            return (
                min(limit, self.group // 8)
                if is_int4 and self.group in _EXPANDED_INT4_GROUPS
                else 0
            )
        per_channel = scale.shape[-1] > 1
        return limit if per_channel and (self.transposed or not is_int4) else 0

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        x, w, scale = operands[:3]
        sizes = 1, math.prod(x.shape[:-1]), x.shape[-1], w.shape[-2 if self.transposed else -1]
        layout: Layout = "linear" if self.transposed else "plain"
        operand_format = cube_format("matmul", x.dtype, device)
        product = Product(device, operand_format, *sizes, layout, "bias" in self.factors)
        return (weight_only_stage(product, self._most_expanded_rows(device, scale)),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim(self.name, operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        inputs = ("mk", "nk" if self.transposed else "kn", *["jn"] * len(self.factors))
        return Axes.trailing(len(operands[0].shape), inputs, "mn", k=Action.SUM, j=Action.OTHER)

    def witness_inputs(self, drawn: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        x, w, *factors = drawn
        return [x, rng.integers(-7, 8, w.shape, I8), *factors]

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x, w = operands[:2]
        factors = Factors.of(self.factors, [to_float32(each) for each in operands[2:]])
        if plan.stages[0].variant == EXPANSION:
            return finish(plan, past_ties(self._by_expansion(plan, widen_flushed(x), w, factors)))
        bias = None if factors.bias is None else load_term(factors.bias)
        weights = self._dequantized(plan, w, factors)
        rank = len(plan.output.shape)  # The planner saw one tall matrix.
        tall = x.reshape(*x.shape[:-rank], *(1,) * (rank - 2), -1, x.shape[-1])
        store = functools.partial(finish, plan)
        product = contract(
            tall, weights, plan.stages[0], widen_flushed, self.transposed, bias, store=store
        )
        return product.reshape(product.shape[:-rank] + plan.output.shape)

    def _dequantized(self, plan: Plan, w: Array, factors: Factors) -> Array:
        dtype = plan.output.dtype

        def like_weights(factor: Array) -> Array:
            if self.group:
                factor = spread_over_blocks(factor, -2, self.group, plan.stages[0].terms)
            return factor.mT if self.transposed else factor

        values = w.astype(F32)
        if factors.offset is not None:
            values = fused("add", values, like_weights(factors.offset))
            if dtype == F16 or not plan.device.soc.quantized.bfloat16_weights_round_once:
                values = stored_as(plan, values, dtype)
        else:
            values = narrow(values, dtype)  # Exactly.
        scale = narrow(like_weights(factors.scale), dtype)
        return from_bits(
            materialize(bits(stored_as(plan, fused("mul", values, scale), dtype))), dtype
        )

    def _by_expansion(self, plan: Plan, x: Array, w: Array, factors: Factors) -> Array:
        int8 = formats.named("int8")
        top = materialize(jnp.max(lax.abs(x), -1, keepdims=True))
        if x.shape[-1] < _TRUE_DIVISION_BELOW:
            share = fused("div", x, top)
        else:
            share = fused("mul", x, fused("div", 1.0, top))
        coarse = formats.encode(fused("mul", share, _F), int8, "away")
        rest = fused("sub", share, fused("mul", coarse.astype(F32), 1 / _F))
        fine = formats.encode(fused("mul", rest, _G), int8, "away")

        sums = integer_product(materialize(jnp.concatenate([coarse, fine], -2)), w, self.transposed)
        of_coarse, of_fine = jnp.split(sums.astype(F32), 2, -2)
        total = fused("add", fused("mul", of_coarse, 1 / _F), fused("mul", of_fine, 1 / _G))
        total = fused("mul", total, top)
        if factors.offset is not None:
            row_sum = sum_axis(x, -1, plan.stages[0].form)[..., None]
            total = fused("add", total, fused("mul", factors.offset, row_sum))
        total = fused("mul", total, factors.scale)
        return total if factors.bias is None else fused("add", total, factors.bias)


def _weight_quantized_matmul(
    context: Context, x: Array, w: Array, *given: Any, name: Any, transposed: bool, group: int
) -> Array:
    if w is None or x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[-1 if transposed else 0]:
        raise ArgumentError("weight_quantized_matmul takes x[..., K] and w[K, N], with the same K.")
    scale, offset, bias = given
    weight_format = format_of(w, name)
    if weight_format.name not in ("int8", "int4"):
        raise UnmodelledOpError(f"jnpu does not model {weight_format.name} weights by themselves.")
    if scale is None or (offset is not None and offset.shape != scale.shape):
        raise ArgumentError("The weights need a scale, and an offset must have its shape.")
    depth, columns = x.shape[-1], w.shape[0 if transposed else 1]
    if not group:
        scale, offset = (as_row("scale", each, columns) for each in (scale, offset))
    elif group % _GROUP_ALIGN or scale.shape != (cdiv(depth, group), columns):
        raise ArgumentError(
            f"group_size={group} must be a multiple of {_GROUP_ALIGN}, with a scale of shape "
            f"{(cdiv(depth, group), columns)}, not {scale.shape}."
        )
    operands = Factors(scale, None, as_row("bias", bias, columns), offset).given()
    op = WeightQuantizedMatmul(weight_format, transposed, group, tuple(operands))
    rows = lax.reshape(x, (math.prod(x.shape[:-1]), depth))
    return lax.reshape(op(context, rows, w, *operands.values()), (*x.shape[:-1], columns))


def weight_quantized_matmul(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    device: Device,
    bias: ArrayLike | None = None,
    format: str = "int8",
    group_size: int | None = None,
    transpose_b: bool = False,
) -> Array:
    """`x @ ((w + offset) * scale) + bias`, with the weights rounded to the dtype of `x`.

    For up to 64 rows and a scale for each column, the 910B expands `x` into integers instead. So a
    token's result changes between 64 and 65 rows, at every level.

    Args:
        x: `[..., K]`, float16 or bfloat16.
        w: `[K, N]`, int8.
        scale, offset: `[N]`, one for all, or `[K / group_size, N]`, in the dtype of `x`.
        device: the chip and its level.
        bias: `[N]`.
        format: "int8", or "int4" for values from -8 to 7.
        group_size: how many terms of K share a scale; a multiple of 32.
        transpose_b: take `w[N, K]`.

    Example:
        >>> import jnpu, numpy as np
        >>> x, w, scale = np.float16([[1, 2]]), np.int8([[4], [8]]), np.float16([0.5])
        >>> print(jnpu.ops.weight_quantized_matmul(x, w, scale, device=jnpu.Device("950")))
        [[10.]]
    """
    group = 0 if group_size is None else whole_number("group_size", group_size, least=1)
    options = {"name": format, "transposed": bool(transpose_b), "group": group}
    return call_op(_weight_quantized_matmul, device, None, x, w, scale, offset, bias, **options)
