"""Matrix multiplication on the cube."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import FLOATS, I32, Spec, as_dtype, is_float
from .._errors import ArgumentError, DtypeError
from .._order.additions import load_term
from .._order.cube import contract
from .._plan.matmul import matmul_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.promotion import promote
from .._plan.routing import cube_format, route_op
from ._call import call_op, with_rank
from ._elementwise import cast, product_tangent
from ._kernels import cube_load, finish
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast


@dataclasses.dataclass(frozen=True)
class Matmul(Op):
    """Takes `a[..., M, K]`, `b[..., K, N]` and maybe `bias[..., 1, N]`.

    Attributes:
        transposed: whether `b` is `[..., N, K]`.
        dtype: of the result; by default the operands' promoted one, or int32.
    """

    transposed: bool
    dtype: np.dtype | None

    name = "matmul"
    multiplies = True
    linear = True

    def _depth_and_columns(self, b: Spec) -> tuple[int, int]:
        first, second = b.shape[-2:]
        return (second, first) if self.transposed else (first, second)

    def check(self, device: Device, operands: Specs) -> Signature:
        a, b, *bias = operands
        depth, columns = self._depth_and_columns(b)
        if a.shape[-1] != depth:
            raise ArgumentError(f"The contracted sizes differ: {a.shape[-1]} and {depth}.")
        if is_float(a.dtype) != is_float(b.dtype):
            raise DtypeError("The cube does not mix floats with integers. Cast the integers.")
        operator = "matmul" if len(a.shape) == 2 else "batch_matmul"
        route = route_op(operator, promote(a.dtype, b.dtype), device)
        dtype = route.out_dtype if self.dtype is None else self.dtype
        allowed = FLOATS if is_float(a.dtype) else (I32,)
        for name, given in [("out_dtype", dtype), *(("bias", x.dtype) for x in bias)]:
            if given not in allowed:
                raise DtypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {given}.")
        if bias and bias[0].shape[-2:] != (1, columns):
            raise ArgumentError(f"bias must hold one value for each of the {columns} columns.")
        batch = broadcast(*(x.shape[:-2] for x in operands))
        return Signature(Spec((*batch, a.shape[-2], columns), dtype), route)

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        a, b = operands[:2]
        if not is_float(a.dtype):
            return ()
        depth, columns = self._depth_and_columns(b)
        if math.prod(b.shape[:-2]) == 1:
            # As in torch, a stack of matrices times one matrix is a single tall matmul.
            grid = (1, math.prod(a.shape[:-1]), columns)
        else:
            grid = (math.prod(map(max, a.shape[:-2], b.shape[:-2])), a.shape[-2], columns)
        operand_format = cube_format("matmul", promote(a.dtype, b.dtype), device)
        return (matmul_stage(device, operand_format, grid, depth, self.transposed),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        a, b = operands[:2]
        if not is_float(a.dtype):
            return None
        row = "matmul" if math.prod(b.shape[:-2]) == 1 else "batch_matmul"
        operand_format = cube_format("matmul", promote(a.dtype, b.dtype), device)
        return Claim(row, a.shape[-1], cube_format=operand_format)

    def axes(self, operands: Specs) -> Axes:
        inputs = ("mk", "nk" if self.transposed else "kn", "mn")[: len(operands)]
        return Axes.trailing(len(operands[0].shape), inputs, "mn", k=Action.SUM)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        a, b, *added = operands
        if not plan.stages:
            product = jnp.matmul(a, b.mT if self.transposed else b, preferred_element_type=I32)
            return product + added[0] if added else product
        dtype = promote(a.dtype, b.dtype)
        load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)
        rank = len(plan.output.shape)
        if all(math.prod(x.shape[:-2]) == 1 for x in plan.inputs[1:]):
            # One tall matmul for each launch: [*launches, 1, ..., 1, rows, K].
            rows = math.prod(a.shape[-rank:-1])
            a = a.reshape(*a.shape[:-rank], *(1,) * (rank - 2), rows, a.shape[-1])
        bias = load_term(added[0]) if added else None
        product = contract(a, b, plan.stages[0], load, self.transposed, bias, key)
        return finish(plan, product).reshape(product.shape[:-rank] + plan.output.shape)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        return product_tangent(self, context, result, operands, tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        a, b = operands
        cotangent = cast(context, cotangent, promote(a.dtype, b.dtype))
        if position == 0:
            gradient = Matmul(not self.transposed, a.dtype)(context, cotangent, b)
            return unbroadcast(context, gradient, a)
        # Matrices that shared `b` join the contraction, so their products are never stored.
        shared = [
            axis
            for axis in range(b.ndim - 2)
            if b.shape[axis] == 1 and a.shape[axis] == cotangent.shape[axis]
        ]
        left, right = (cotangent, a) if self.transposed else (a, cotangent)
        op = Matmul(transposed=False, dtype=b.dtype)
        gradient = op(context, _as_rows(left, shared).mT, _as_rows(right, shared))
        return unbroadcast(context, gradient, b)


def _as_rows(x: Array, axes: Sequence[int]) -> Array:
    """Stacks the matrices along the batch `axes` into taller ones. Those axes keep size 1."""
    batch = [1 if axis in axes else size for axis, size in enumerate(x.shape[:-2])]
    rows = math.prod(x.shape[axis] for axis in (*axes, -2))
    before_the_rows = range(x.ndim - 2 - len(axes), x.ndim - 2)
    return jnp.moveaxis(x, axes, before_the_rows).reshape(*batch, rows, x.shape[-1])


def _matmul(
    context: Context,
    a: Array,
    b: Array,
    bias: Array | None,
    *,
    transposed: bool,
    out_dtype: DTypeLike | None,
) -> Array:
    if b is None or 0 in (a.ndim, b.ndim) or (bias is not None and bias.ndim != 1):
        raise ArgumentError("matmul needs a and b of rank 1 or more, and a bias of rank 1.")
    rank = max(a.ndim, b.ndim, 2)
    # As in NumPy, a vector is one row on the left and one column on the right, and is dropped.
    vector_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    if b.ndim == 1:
        b = lax.reshape(b, (b.shape[0], 1))
        transposed = False
    operands = [with_rank(x, rank) for x in (a, b, bias) if x is not None]
    dtype = None if out_dtype is None else as_dtype(out_dtype)
    return lax.squeeze(Matmul(transposed, dtype)(context, *operands), vector_axes)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    device: Device,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    transpose_b: bool = False,
) -> Array:
    """`a @ b + bias`, with NumPy's rules for vectors and for broadcasting.

    The accumulator is float32 and starts at `bias`. Each step adds several products to it as one
    wide sum, rounded once. Below level 3 the chip may cut K or rotate it, depending on the shapes:
    `jnpu.plan` shows where. int8 gives exact int32.

    Args:
        a: `[..., M, K]`.
        b: `[..., K, N]`.
        device: the chip and its level.
        bias: `[N]`.
        out_dtype: to which the result is rounded at the end; by default the operands' dtype.
        transpose_b: take `b[..., N, K]`, as a Linear layer stores it. This can change the order.

    Example:
        >>> import jnpu, numpy as np
        >>> a, b = np.float16([[2048, 1, 1]]), np.ones((3, 1), np.float16)
        >>> print(jnpu.ops.matmul(a, b, device=jnpu.Device("ascend910b"), out_dtype="float32"))
        [[2050.]]
    """
    options = {"transposed": bool(transpose_b), "out_dtype": out_dtype}
    return call_op(_matmul, device, None, a, b, bias, **options)
