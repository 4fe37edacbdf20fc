"""Rewrites of the primitives that multiply matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, FLOAT8, FLOATS, I8, I32, is_inexact
from .._errors import UnmodelledOpError
from .._order.windows import Window
from .._plan.promotion import promote
from ..ops._call import with_rank
from ..ops._conv import Conv, Groups, convolve
from ..ops._elementwise import cast
from ..ops._grouped import GroupedGradient, GroupedMatmul
from ..ops._matmul import Matmul
from ..ops._solve import solve
from .site import Rule, Site, each_alone, merge_axes, other_axes

_SMALL_INTEGERS = (I8, np.dtype(jnp.int4))


def _result_dtype(a: Array, b: Array, preferred: Any) -> np.dtype:
    return np.dtype(preferred or promote(a.dtype, b.dtype))


def _for_the_cube(site: Site, a: Array, b: Array, result: np.dtype) -> list[Array]:
    """Pairs of int8 or of float8 go to the cube as they are. Other narrow operands are widened."""
    if a.dtype in _SMALL_INTEGERS and b.dtype in _SMALL_INTEGERS:
        return [a.astype(I8), b.astype(I8)]
    if a.dtype in FLOAT8 and b.dtype in FLOAT8:
        return [a, b]

    def widened(x: Array, other: Array) -> Array:
        if x.dtype in FLOAT8:
            return cast(site.context, x, other.dtype if other.dtype in FLOATS else F32)
        return x if is_inexact(x.dtype) else cast(site.context, x, result)

    return [widened(a, b), widened(b, a)]


def _stored_dtype(operand: Array, result: np.dtype) -> np.dtype:
    """What leaves the cube. A separate cast makes any other result."""
    if operand.dtype == I8:
        return I32
    return F32 if result in FLOAT8 else result


def _dot_general(
    site: Site, a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    """The chip's options decide the precision, so JAX's `precision` is ignored."""
    (a_inner, b_inner), (a_batch, b_batch) = dimension_numbers
    a_free = other_axes(a, a_inner, a_batch)
    b_free = other_axes(b, b_inner, b_batch)
    shape = [a.shape[axis] for axis in (*a_batch, *a_free)] + [b.shape[axis] for axis in b_free]
    dtype = _result_dtype(a, b, preferred_element_type)
    a, b = _for_the_cube(site, a, b, dtype)
    # An operand is plain if it is stored as [M, K] or as [K, N].
    a_transposed = bool(a_free and a_inner) and a.ndim - 1 not in a_inner
    transposed = bool(b_free) and b.ndim - 1 in b_inner
    b_matrix = (b_free, b_inner) if transposed else (b_inner, b_free)
    left = merge_axes(a, [*each_alone(a_batch), a_free, a_inner])
    right = merge_axes(b, [*each_alone(b_batch), *b_matrix])
    product = Matmul(transposed, _stored_dtype(a, dtype), a_transposed)(site.context, left, right)
    return lax.reshape(cast(site.context, product, dtype), shape)


def _ragged_dot(
    site: Site,
    a: Array,
    b: Array,
    sizes: Array,
    *,
    ragged_dot_dimension_numbers: Any,
    **params: Any,
) -> Array:
    """The grouped matmul, or the gradient of its weights if the groups lie along the sum."""
    numbers = ragged_dot_dimension_numbers
    (a_inner, b_inner), (a_batch, b_batch) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    groups = numbers.rhs_group_dimensions
    a_free, b_free = other_axes(a, a_inner, a_batch), other_axes(b, b_inner, b_batch, groups)
    has_one_ragged_axis = [ragged] in (a_free, list(a_inner))
    if params["group_offset"] is not None or not has_one_ragged_axis:
        raise UnmodelledOpError(
            "jnpu does not model ragged_dot with these axes, or a group_offset."
        )
    dtype = _result_dtype(a, b, params["preferred_element_type"])
    a, b = _for_the_cube(site, a, b, dtype)
    if a.dtype != b.dtype:
        a, b = (cast(site.context, x, promote(a.dtype, b.dtype)) for x in (a, b))
    batch, rows, columns = (
        [x.shape[i] for i in own] for x, own in ((a, a_batch), (a, a_free), (b, b_free))
    )
    ends = with_rank(lax.cumsum(sizes.astype(I32), sizes.ndim - 1), len(batch) + 1)

    if ragged in a_inner:
        left = merge_axes(a, [*each_alone(a_batch), a_inner, a_free])
        right = merge_axes(b, [*each_alone(b_batch), b_inner, b_free])
        product = jnp.moveaxis(GroupedGradient(dtype)(site.context, left, right, ends), -3, 0)
        return lax.reshape(product, [len(product), *batch, *rows, *columns])
    transposed = b.ndim - 1 in b_inner
    matrix = (b_free, b_inner) if transposed else (b_inner, b_free)
    left = merge_axes(a, [*each_alone(a_batch), a_free, a_inner])
    right = merge_axes(b, [*each_alone(b_batch), groups, *matrix])
    product = GroupedMatmul(transposed, _stored_dtype(a, dtype))(site.context, left, right, ends)
    return lax.reshape(cast(site.context, product, dtype), [*batch, *rows, *columns])


def _triangular_solve(
    site: Site,
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    **params: Any,
) -> Array:
    """From the right, `x @ a = b` is `a.T @ x.T = b.T`."""
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    options = {"lower": lower, "unit_diagonal": params["unit_diagonal"]}
    if left_side:
        return solve(site.context, a, b, **options)
    return solve(site.context, a, b.mT, **options).mT


def _conv(site: Site, x: Array, w: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    x_batch, x_feature, *x_space = dimension_numbers.lhs_spec
    w_out, w_in, *w_space = dimension_numbers.rhs_spec
    out_batch, out_feature, *out_space = dimension_numbers.out_spec
    sizes = [w.shape[axis] for axis in w_space]
    geometry = [
        params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    ]
    # The weight gradient is the convolution in which the input's batch and features trade places.
    name = "conv_backward" if site.backward and x_batch > x_feature else "conv"
    dtype = np.dtype(params["preferred_element_type"] or x.dtype)
    op = Conv(name, tuple(map(Window, sizes, *geometry)), dtype)
    groups = Groups(params["feature_group_count"], params["batch_group_count"])
    x = x.transpose(x_batch, *x_space, x_feature)
    w = w.transpose(*w_space, w_in, w_out)
    result = convolve(site.context, op, x, w, None, groups)
    return result.transpose(np.argsort([out_batch, *out_space, out_feature]).tolist())


PRODUCT_RULES: dict[str, Rule] = {
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot,
    "triangular_solve": _triangular_solve,
    "conv_general_dilated": _conv,
}
