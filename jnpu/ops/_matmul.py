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
from .._dtypes import F32, FLOAT8, FLOATS, I32, Spec, as_dtype, is_float
from .._errors import ArgumentError, DtypeError, UnmodelledOpError
from .._order.additions import load_term
from .._order.cube import contract
from .._order.integers import integer_product
from .._plan.cube import cube_format
from .._plan.matmul import Layout, Product, matmul_stage, tuned_splits
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.promotion import promote
from .._plan.routing import route_op
from ._call import Key, call_op, with_rank
from ._elementwise import cast, product_tangent
from ._kernels import cube_load, cube_store, finish
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast

_LAYOUTS: dict[tuple[bool, bool], Layout] = {
    (False, False): "plain",
    (False, True): "linear",
    (True, False): "a transposed",
    (True, True): "both transposed",
}


def _common(a: np.dtype, b: np.dtype) -> np.dtype:
    """The two float8 types mix as they are, and take the same steps."""
    if a in FLOAT8 and b in FLOAT8:
        return a
    if a in FLOAT8 or b in FLOAT8:
        raise UnmodelledOpError(f"jnpu does not model {a} times {b}. Cast one of them.")
    return promote(a, b)


@dataclasses.dataclass(frozen=True)
class Matmul(Op):
    """Takes `a[..., M, K]`, `b[..., K, N]` and maybe `bias[..., 1, N]`.

    Attributes:
        transposed: whether `b` is `[..., N, K]`.
        dtype: of the result; by default the operands' promoted one; int32 for int8, and
            float32 for float8.
        a_stored_transposed: whether the chip reads `a` from `[..., K, M]`, which only its choice of
            order minds.
    """

    transposed: bool
    dtype: np.dtype | None
    a_stored_transposed: bool = False

    name = "matmul"
    takes_key = True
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
        route = route_op(operator, _common(a.dtype, b.dtype), device)
        if a.dtype in FLOAT8:
            cube_format(operator, b.dtype, device)  # The chip must have both.
            route = dataclasses.replace(route, out_dtype=F32)
        dtype = route.out_dtype if self.dtype is None else self.dtype
        allowed = FLOATS if is_float(a.dtype) else (I32,)
        for name, given in [("out_dtype", dtype), *(("bias", x.dtype) for x in bias)]:
            if given not in allowed:
                raise DtypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {given}.")
        if bias and bias[0].shape[-2:] != (1, columns):
            raise ArgumentError(f"bias must hold one value for each of the {columns} columns.")
        batch = broadcast(*(x.shape[:-2] for x in operands))
        return Signature(Spec((*batch, a.shape[-2], columns), dtype), route)

    def _product(self, device: Device, operands: Specs) -> Product:
        a, b, *bias = operands
        depth, columns = self._depth_and_columns(b)
        if math.prod(b.shape[:-2]) == 1:
            # As in torch, a stack of matrices times one matrix is a single tall matmul.
            matrices = 1
            rows = math.prod(a.shape[:-1])
        else:
            matrices = math.prod(map(max, a.shape[:-2], b.shape[:-2]))
            rows = a.shape[-2]
        operand_format = cube_format("matmul", _common(a.dtype, b.dtype), device)
        layout = _LAYOUTS[self.a_stored_transposed, self.transposed]
        return Product(device, operand_format, matrices, rows, depth, columns, layout, bool(bias))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        if not is_float(operands[0].dtype):
            return ()
        return (matmul_stage(self._product(device, operands)),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        if not is_float(operands[0].dtype):
            return None
        product = self._product(device, operands)
        row = "matmul" if math.prod(operands[1].shape[:-2]) == 1 else "batch_matmul"
        return Claim(row, product.k, cube_format=product.operand_format)

    def races_at_some_sizes(self, device: Device, operands: Specs) -> bool:
        if not is_float(operands[0].dtype):
            return False
        product = self._product(device, operands)
        return any(row.k <= product.k and row.n <= product.n for row in tuned_splits(product))

    def axes(self, operands: Specs) -> Axes:
        inputs = ("mk", "nk" if self.transposed else "kn", "mn")[: len(operands)]
        return Axes.trailing(len(operands[0].shape), inputs, "mn", k=Action.SUM)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        a, b, *added = operands
        if not plan.stages:
            product = integer_product(a, b, self.transposed)
            return product + added[0] if added else product
        dtype = _common(a.dtype, b.dtype)
        load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)
        store = cube_store(plan.device, "matmul", dtype)
        rank = len(plan.output.shape)
        if all(math.prod(x.shape[:-2]) == 1 for x in plan.inputs[1:]):
            # One tall matmul for each launch: [*launches, 1, ..., 1, rows, K].
            rows = math.prod(a.shape[-rank:-1])
            a = a.reshape(*a.shape[:-rank], *(1,) * (rank - 2), rows, a.shape[-1])
        bias = store(load_term(added[0])) if added else None

        def finished(sums: Array) -> Array:
            return finish(plan, store(sums))

        product = contract(a, b, plan.stages[0], load, self.transposed, bias, key, finished)
        return product.reshape(product.shape[:-rank] + plan.output.shape)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        return product_tangent(self, context, result, operands, tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        a, b = operands
        if a.dtype in FLOAT8:
            raise UnmodelledOpError("A float8 matmul has no gradient. Quantise in a custom_vjp.")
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
        op = Matmul(transposed=False, dtype=b.dtype, a_stored_transposed=True)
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
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: DTypeLike | None,
) -> Array:
    if b is None or 0 in (a.ndim, b.ndim) or (bias is not None and bias.ndim != 1):
        raise ArgumentError("matmul needs a and b of rank 1 or more, and a bias of rank 1.")
    rank = max(a.ndim, b.ndim, 2)
    # As in NumPy, a vector is one row on the left and one column on the right, and is dropped.
    vector_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    transpose_a = transpose_a and a.ndim > 1
    transpose_b = transpose_b and b.ndim > 1
    if transpose_a:
        a = a.mT
    if b.ndim == 1:
        b = lax.reshape(b, (b.shape[0], 1))
    operands = [with_rank(x, rank) for x in (a, b, bias) if x is not None]
    dtype = None if out_dtype is None else as_dtype(out_dtype)
    return lax.squeeze(Matmul(transpose_b, dtype, transpose_a)(context, *operands), vector_axes)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    device: Device,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    key: Key | None = None,
) -> Array:
    """`a @ b + bias`, with NumPy's rules for vectors and for broadcasting.

    The accumulator is float32 and starts at `bias`. Each step adds several products to it as one
    wide sum, rounded once. Below level 3 the chip may cut K or rotate it, depending on the shapes:
    `jnpu.plan` shows where. int8 gives exact int32, and float8 gives float32.

    Args:
        a: `[..., M, K]`.
        b: `[..., K, N]`.
        device: the chip and its level.
        bias: `[N]`.
        out_dtype: to which the result is rounded at the end; by default the operands' dtype.
        transpose_a: take `a[..., K, M]`. A layout can change the order.
        transpose_b: take `b[..., N, K]`, as a Linear layer stores it.
        key: names the run. At level 0, the 910B's 24-core variants race for a few float32 Linear
            layers, in the shapes of MoE routers.

    Example:
        >>> import jnpu, numpy as np
        >>> a, b = np.float16([[2048, 1, 1]]), np.ones((3, 1), np.float16)
        >>> print(jnpu.ops.matmul(a, b, device=jnpu.Device("ascend910b"), out_dtype="float32"))
        [[2050.]]
    """
    layout = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return call_op(_matmul, device, key, a, b, bias, out_dtype=out_dtype, **layout)
