"""Matmuls, in the layouts in which torch_npu hands them to the cube."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from ... import ops
from ..._dtypes import F32, I32
from ..._errors import DtypeError, UnmodelledOpError
from ...ops._grouped import GroupedGradient, GroupedMatmul
from .. import arrays
from .table import Call, Matrix, aten, is_number, plain, rule, stored, wide


def _product(call: Call, a: Matrix, b: Matrix, **options: Any) -> Array:
    left, transpose_a = stored(a)
    right, transpose_b = stored(b)
    if left.dtype != right.dtype:
        raise DtypeError(f"Expected matrices of one dtype, but got {left.dtype} and {right.dtype}.")
    layout: dict[str, Any] = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return ops.matmul(left, right, device=call.device, **layout, **options)


@rule(aten.mm.default, aten._int_mm.default, minds_layout=True)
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
    added = wide(plain(added))
    return product + (added if is_number(beta, 1) else added * beta)


@rule(aten.addmm.default, minds_layout=True)
def addmm(
    call: Call, added: Matrix, a: Matrix, b: Matrix, beta: float = 1, alpha: float = 1
) -> Array:
    """A bias goes into the accumulator."""
    bias = plain(added)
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
    left = plain(a)
    right, transposed = stored(b)
    other_dtype = out_dtype is not None and str(out_dtype) != f"torch.{left.dtype}"
    if bias is not None or other_dtype or (left.ndim == 3 and offs is not None):
        raise UnmodelledOpError("jnpu does not model _grouped_mm with this bias, dtype or form.")
    if offs is None:
        return _product(call, left, plain(b))
    ends = offs.astype(I32)
    if right.ndim == 3:
        return GroupedMatmul(transposed, left.dtype)(call.context, left, right, ends)
    return GroupedGradient(left.dtype)(call.context, left.T, plain(b), ends)


@rule(aten._scaled_mm.default, minds_layout=True, typed_by_torch=False)
def scaled_mm(
    call: Call,
    a: Matrix,
    b: Matrix,
    scale_a: Matrix,
    scale_b: Matrix,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Array:
    """The cube has one accumulator, so `use_fast_accum` has nothing to choose."""
    left = plain(a)
    right, transposed = stored(b)
    token_scale, scale = plain(scale_a), plain(scale_b)
    by_vectors = token_scale.size in (1, len(left)) and scale.size in (1, plain(b).shape[1])
    if scale_result is not None or not by_vectors or scale.dtype != F32:
        raise UnmodelledOpError(
            "jnpu does not model _scaled_mm with scale_result or block scales. Use "
            "torch_npu.npu_quant_matmul."
        )
    return ops.quantized_matmul(
        left,
        right,
        scale.ravel(),
        token_scale=token_scale.ravel(),
        bias=bias,
        out_dtype=arrays.numpy_dtype(out_dtype) if out_dtype else left.dtype,
        transpose_b=transposed,
        device=call.device,
    )


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    call: Call, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    options: dict[str, Any] = {"device": call.device, "unit_diagonal": unitriangular}
    if left:
        return ops.solve_triangular(a, b, lower=not upper, **options)
    return jnp.matrix_transpose(ops.solve_triangular(a.mT, b.mT, lower=upper, **options))
