"""Matmuls, in the layouts in which torch_npu hands them to the cube."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from ... import ops
from ..._dtypes import F32, I32
from ..._errors import DtypeError, UnmodelledOpError
from ...ops._grouped import GroupedGradient, GroupedMatmul
from .table import Call, Transposed, aten, is_number, rule, wide

Matrix = Array | Transposed


def _stored(x: Matrix) -> tuple[Array, bool]:
    return (x.stored, True) if isinstance(x, Transposed) else (x, False)


def _plain(x: Matrix) -> Array:
    return x.stored.mT if isinstance(x, Transposed) else x


def _product(call: Call, a: Matrix, b: Matrix, **options: Any) -> Array:
    left, transpose_a = _stored(a)
    right, transpose_b = _stored(b)
    if left.dtype != right.dtype:
        raise DtypeError(f"Expected matrices of one dtype, but got {left.dtype} and {right.dtype}.")
    layout: dict[str, Any] = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return ops.matmul(left, right, device=call.device, **layout, **options)


@rule(aten.mm.default, minds_layout=True)
def mm(call: Call, a: Matrix, b: Matrix) -> Array:
    return _product(call, a, b)


# Whether a stack is copied into another layout first depends on its sizes, so theirs is ignored.
@rule(aten.bmm.default, aten.mv.default)
def bmm(call: Call, a: Array, b: Array) -> Array:
    return _product(call, a, b)


@rule(aten.dot.default, aten.vdot.default)
def dot(call: Call, a: Array, b: Array) -> Array:
    return ops.sum(wide(a) * wide(b), device=call.device)


@rule(aten.baddbmm.default, aten.addmv.default)
def add_product(
    call: Call, added: Matrix, a: Matrix, b: Matrix, beta: float = 1, alpha: float = 1
) -> Array:
    """A separate addition, in float32."""
    product = _product(call, a, b, out_dtype=F32)
    if not is_number(alpha, 1):
        product = product * alpha
    if is_number(beta, 0):
        return product
    added = wide(_plain(added))
    return product + (added if is_number(beta, 1) else added * beta)


@rule(aten.addmm.default, minds_layout=True)
def addmm(
    call: Call, added: Matrix, a: Matrix, b: Matrix, beta: float = 1, alpha: float = 1
) -> Array:
    """A bias goes into the accumulator."""
    bias = _plain(added)
    columns = call.shape[-1]
    if bias.shape in ((columns,), (1, columns)) and is_number(beta, 1) and is_number(alpha, 1):
        return _product(call, a, b, bias=bias.reshape(columns))
    return add_product(call, added, a, b, beta, alpha)


@rule(aten._grouped_mm.default, minds_layout=True, typed_by_torch=False)
def grouped_mm(
    call: Call,
    a: Matrix,
    b: Matrix,
    offs: Array | None = None,
    bias: Array | None = None,
    out_dtype: torch.dtype | None = None,
) -> Array:
    left = _plain(a)
    right, transposed = _stored(b)
    other_dtype = out_dtype is not None and str(out_dtype) != f"torch.{left.dtype}"
    if bias is not None or other_dtype or (left.ndim == 3 and offs is not None):
        raise UnmodelledOpError("jnpu does not model _grouped_mm with this bias, dtype or form.")
    if offs is None:
        return _product(call, left, _plain(b))
    ends = offs.astype(I32)
    if right.ndim == 3:
        return GroupedMatmul(transposed, left.dtype)(call.context, left, right, ends)
    return GroupedGradient(left.dtype)(call.context, left.T, _plain(b), ends)


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    call: Call, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    options: dict[str, Any] = {"device": call.device, "unit_diagonal": unitriangular}
    if left:
        return ops.solve_triangular(a, b, lower=not upper, **options)
    return jnp.matrix_transpose(ops.solve_triangular(a.mT, b.mT, lower=upper, **options))
