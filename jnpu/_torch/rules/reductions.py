"""Sums, products and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ... import ops
from ..._dtypes import F32
from .table import Call, aten, axes, rule, wide

Dims = int | Sequence[int] | None


def total(call: Call, terms: Array, dim: Dims) -> Array:
    """A float32 sum that keeps its axes."""
    return ops.sum(terms, axes(terms, dim), keepdims=True, out_dtype=F32, device=call.device)


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(call: Call, x: Array, dim: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return ops.sum(x.astype(call.dtype), axes(x, dim), device=call.device)


@rule(aten.mean.default, aten.mean.dim)
def mean(call: Call, x: Array, dim: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return ops.mean(x.astype(call.dtype), axes(x, dim), device=call.device)


@rule(aten.prod.default, aten.prod.dim_int)
def prod(call: Call, x: Array, dim: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return lax.reduce_prod(wide(x.astype(call.dtype)), axes(x, dim))


@rule(aten.cumsum.default)
def cumsum(call: Call, x: Array, dim: int, **_: Any) -> Array:
    return ops.cumsum(jnp.atleast_1d(x).astype(call.dtype), dim, device=call.device)


@rule(aten.cumprod.default)
def cumprod(call: Call, x: Array, dim: int, **_: Any) -> Array:
    return jnp.cumprod(wide(jnp.atleast_1d(x).astype(call.dtype)), dim)


@rule(aten.logcumsumexp.default)
def logcumsumexp(call: Call, x: Array, dim: int) -> Array:
    x = wide(jnp.atleast_1d(x))
    return lax.cumlogsumexp(x, dim % x.ndim)


@rule(aten.var_mean.correction)
def var_mean(
    call: Call, x: Array, dim: Dims = None, correction: float | None = None, **_: Any
) -> tuple[Array, Array]:
    """In two passes."""
    count = math.prod(x.shape[axis] for axis in axes(x, dim))
    centre = ops.mean(x, axes(x, dim), keepdims=True, out_dtype=F32, device=call.device)
    centred = wide(x) - centre
    degrees = max(0, count - (1 if correction is None else correction))
    return total(call, centred * centred, dim) / degrees, centre


@rule(aten.var.correction)
def var(call: Call, *args: Any, **options: Any) -> Array:
    return var_mean(call, *args, **options)[0]


@rule(aten.std.correction)
def std(call: Call, *args: Any, **options: Any) -> Array:
    return lax.sqrt(var(call, *args, **options))


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    call: Call, x: Array, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Array:
    sizes = wide(jnp.abs(x))
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(sizes, axes(x, dim))
    if order in (0, 1):
        return total(call, sizes if order else wide(sizes != 0), dim)
    if order == 2:
        return lax.sqrt(total(call, sizes * sizes, dim))
    return total(call, sizes ** float(order), dim) ** (1 / order)


@rule(aten._softmax.default)
def softmax(call: Call, x: Array, dim: int, half_to_float: bool = False) -> Array:
    return ops.softmax(jnp.atleast_1d(x).astype(call.dtype), dim, device=call.device)


@rule(aten._safe_softmax.default)
def softmax_or_zeros(call: Call, x: Array, dim: int, dtype: Any = None) -> Array:
    all_hidden = jnp.all(jnp.atleast_1d(x) == -math.inf, dim, keepdims=True)
    return jnp.where(all_hidden, 0, softmax(call, x, dim))


@rule(aten._log_softmax.default)
def log_softmax(call: Call, x: Array, dim: int, half_to_float: bool) -> Array:
    return ops.log_softmax(jnp.atleast_1d(x).astype(call.dtype), dim, device=call.device)


@rule(aten._softmax_backward_data.default)
def softmax_backward(call: Call, cotangent: Array, y: Array, dim: int, dtype: Any) -> Array:
    cotangent, y = wide(cotangent), wide(y)
    return y * (cotangent - total(call, cotangent * y, dim))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(call: Call, cotangent: Array, y: Array, dim: int, dtype: Any) -> Array:
    return wide(cotangent) - lax.exp(wide(y)) * total(call, cotangent, dim)
