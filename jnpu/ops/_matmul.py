"""Matrix multiplication on the cube."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import F16, FLOATS, I32, Spec, as_dtype, is_float
from .._errors import ArgumentError, DtypeError
from .._numerics.rounding import narrow, round_hf32, to_float32, widen_flushed
from .._order.cube import contract
from .._order.execute import Load, load_term
from .._plan.matmul import matmul_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promotion import promote
from .._plan.routing import cube_format, route_op
from ._call import launch_op, with_rank
from ._elementwise import cast, product_rule
from ._primitive import Launch, Op, broadcast
from ._reduce import finish, unbroadcast

if TYPE_CHECKING:
    import chex


def cube_load(device: Device, form: str, dtype: np.dtype) -> Load:
    """How operands, promoted to `dtype`, become the values that the cube multiplies."""
    cube = device.soc.cube
    if form == "hf32":
        return lambda x: round_hf32(widen_flushed(x), cube.hf32_bits, cube.hf32_ties)
    if form == "float16" and dtype != F16:
        return lambda x: to_float32(narrow(to_float32(x), F16, device.saturates))
    return widen_flushed


def _check(
    device: Device, a: Spec, b: Spec, bias: Spec | None = None, *, transposed: bool, dtype: Any
) -> Signature:
    depth, columns = b.shape[-2:][:: -1 if transposed else 1]
    if a.shape[-1] != depth:
        raise ArgumentError(f"The contracted sizes differ: {a.shape[-1]} and {depth}.")
    if is_float(a.dtype) != is_float(b.dtype):
        raise DtypeError("The cube does not mix floats with integers. Cast the integers.")
    route = route_op(
        "matmul" if len(a.shape) == 2 else "batch_matmul", promote(a.dtype, b.dtype), device
    )
    allowed = FLOATS if is_float(a.dtype) else (I32,)
    for name, given in (("out_dtype", dtype), ("bias", bias and bias.dtype)):
        if given is not None and given not in allowed:
            raise DtypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {given}.")
    if bias and bias.shape[-2:] != (1, columns):
        raise ArgumentError(f"bias must hold one value for each of the {columns} columns.")
    batch = broadcast(*(x.shape[:-2] for x in (a, b, bias) if x))
    return Signature(Spec((*batch, a.shape[-2], columns), dtype or route.out_dtype), route)


def _stages(
    device: Device, a: Spec, b: Spec, *_: Spec, transposed: bool, **__: Any
) -> tuple[Stage, ...]:
    if not is_float(a.dtype):
        return ()
    (rows, depth), columns = a.shape[-2:], b.shape[-2 if transposed else -1]
    matrices = math.prod(map(max, a.shape[:-2], b.shape[:-2]))
    # As in torch, a stack of matrices times one matrix is a single tall matmul.
    grid = (
        (1, matrices * rows, columns) if math.prod(b.shape[:-2]) == 1 else (matrices, rows, columns)
    )
    form = cube_format("matmul", promote(a.dtype, b.dtype), device)
    return (matmul_stage(device, form, grid, depth, transposed),)


def _kernel(
    plan: Plan, a: Array, b: Array, bias: Array | None = None, *, transposed: bool, **_: Any
) -> Array:
    if not plan.stages:
        product = jnp.matmul(a, b.mT if transposed else b, preferred_element_type=I32)
        return product if bias is None else product + bias
    dtype, rank = promote(a.dtype, b.dtype), len(plan.output.shape)
    load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)
    if math.prod(plan.inputs[1].shape[:-2]) == 1 and (
        bias is None or math.prod(bias.shape[-rank:-2]) == 1
    ):
        a = a.reshape(
            *a.shape[:-rank], *(1,) * (rank - 2), math.prod(a.shape[-rank:-1]), a.shape[-1]
        )
    product = contract(
        a, b, plan.stages[0], load, transposed, None if bias is None else load_term(bias)
    )
    return finish(plan, product).reshape(product.shape[:-rank] + plan.output.shape)


def _mixes(*specs: Spec, transposed: bool, **_: Any) -> list[tuple[int, ...]]:
    return [(-1,), (-1 if transposed else -2,), ()][: len(specs)]


matmul_p = Op("matmul", check=_check, kernel=_kernel, stages=_stages, mixes=_mixes)
matmul_p.define_jvp(product_rule(matmul_p))


@matmul_p.define_transpose
def _transpose(
    launch: Launch, cotangent: Array, position: int, operands: Any, *, transposed: bool, **_: Any
) -> Array:
    a, b = operands
    cotangent = cast(launch, cotangent, promote(a.dtype, b.dtype))
    if position == 0:
        return unbroadcast(
            launch, matmul_p(launch, cotangent, b, transposed=not transposed, dtype=a.dtype), a
        )
    # Matrices that shared `b` join the contraction, so their products are never stored one by one.
    shared = [i for i in range(b.ndim - 2) if b.shape[i] == 1 and a.shape[i] == cotangent.shape[i]]

    def stacked(x: Array) -> Array:
        batch = [1 if i in shared else size for i, size in enumerate(x.shape[:-2])]
        rows = math.prod(x.shape[i] for i in (*shared, -2))
        return jnp.moveaxis(x, shared, range(x.ndim - 2 - len(shared), x.ndim - 2)).reshape(
            *batch, rows, x.shape[-1]
        )

    left, right = (cotangent, a) if transposed else (a, cotangent)
    return unbroadcast(
        launch,
        matmul_p(launch, stacked(left).mT, stacked(right), transposed=False, dtype=b.dtype),
        b,
    )


def _matmul(
    launch: Launch, a: Array, b: Array, bias: Array | None, *, transposed: bool, out_dtype: Any
) -> Array:
    if b is None or 0 in (a.ndim, b.ndim) or (bias is not None and bias.ndim != 1):
        raise ArgumentError("matmul needs a and b of rank 1 or more, and a bias of rank 1.")
    rank = max(a.ndim, b.ndim, 2)
    right = lax.reshape(b, (b.shape[0], 1)) if b.ndim == 1 else b
    operands = [with_rank(x, rank) for x in (a, right, bias) if x is not None]
    dtype = None if out_dtype is None else as_dtype(out_dtype)
    product = matmul_p(launch, *operands, transposed=transposed and b.ndim > 1, dtype=dtype)
    rows, columns = product.shape[-2:]
    return lax.reshape(
        product, product.shape[:-2] + (rows,) * (a.ndim > 1) + (columns,) * (b.ndim > 1)
    )


def matmul(
    a: chex.Array,
    b: chex.Array,
    *,
    device: Device,
    bias: chex.Array | None = None,
    out_dtype: Any = None,
    transpose_b: bool = False,
) -> Array:
    """`a @ b + bias`, with NumPy's rules for vectors and for broadcasting.

    The accumulator is float32 and starts at `bias`. Each step adds several products to it as one
    wide sum, rounded once; the result is rounded to `out_dtype` at the end. Below level 3 the chip
    may cut K or rotate it, depending on the shapes: `jnpu.plan` shows where. int8 gives exact int32.

    `transpose_b` takes `b[..., N, K]`, as a Linear layer stores it. The layout can change the order.
    """
    return launch_op(
        _matmul, device, None, a, b, bias, transposed=bool(transpose_b), out_dtype=out_dtype
    )
