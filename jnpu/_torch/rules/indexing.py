"""Scatters that add, each as the operator that decides whether it races."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import ops
from ..._dtypes import I32
from ..._errors import UnmodelledOpError
from ...ops._scatter import Scatter, scatter_rows
from .table import Call, aten, is_number, rule


def as_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """aten's list of indices, as NumPy writes it."""
    return tuple(slice(None) if index is None else index for index in indices)


def corner(x: Array, shape: Sequence[int]) -> Array:
    """PyTorch's gathers and scatters take an index that is smaller than the other arrays."""
    return lax.slice(x, [0] * x.ndim, shape)


def every_axis(index: Array, dim: int) -> tuple[Array, ...]:
    """A scatter's or a gather's index along `dim`, with each element's own place on the others."""
    own_places = jnp.indices(index.shape, index.dtype, sparse=True)
    return tuple(index if axis == dim % index.ndim else own for axis, own in enumerate(own_places))


@rule(aten.index_add.default)
def index_add(
    call: Call, x: Array, dim: int, index: Array, updates: Array, alpha: Any = 1
) -> Array:
    x, updates = jnp.atleast_1d(x, updates)
    if not is_number(alpha, 1):
        updates = updates * alpha
    return x.at[(slice(None),) * (dim % x.ndim) + (index.ravel(),)].add(updates)


@rule(aten.scatter_add.default)
def scatter_add(call: Call, x: Array, dim: int, index: Array, updates: Array) -> Array:
    if not index.size:
        return x
    x, index, updates = jnp.atleast_1d(x, index, updates)
    reached = list(index.shape)
    reached[dim] = x.shape[dim]
    updates = corner(updates, index.shape)
    added = ops.scatter_add(corner(x, reached), index, updates, axis=dim, device=call.device)
    return added if added.shape == x.shape else lax.dynamic_update_slice(x, added, [0] * x.ndim)


@rule(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduce(
    call: Call, x: Array, dim: int, index: Array, updates: Any, reduce: str
) -> Array:
    if np.ndim(updates) == 0:
        updates = jnp.full(index.shape, updates, x.dtype)
    return scatter_reduce(call, x, dim, index, updates, "sum" if reduce == "add" else "prod")


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    call: Call,
    x: Array,
    dim: int,
    index: Array,
    updates: Array,
    reduce: str,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    x, index, updates = jnp.atleast_1d(x, index, updates)
    updates = corner(updates, index.shape)
    places = every_axis(index, dim)
    counts = jnp.zeros(x.shape, I32).at[places].add(1)
    if not include_self:
        neutral = {"prod": 1, "amax": -math.inf, "amin": math.inf}.get(reduce, 0)
        x = jnp.where(counts > 0, neutral, x)
    if reduce in ("sum", "mean"):
        sums = scatter_add(call, x, dim, index, updates)
        return sums if reduce == "sum" else sums / jnp.maximum(counts + include_self, 1)
    method = {"prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    return getattr(x.at[places], method)(updates)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    call: Call, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    """Masks have been turned into indices by now."""
    while values.ndim and values.shape[0] == 1:  # PyTorch allows extra axes in front.
        values = values[0]
    target = x.at[as_index(indices)]
    return target.add(values) if accumulate else target.set(values)


@rule(aten.embedding_dense_backward.default)
def embedding_backward(
    call: Call, cotangent: Array, tokens: Array, rows: int, padding: int, by_frequency: bool
) -> Array:
    if by_frequency:
        raise UnmodelledOpError("jnpu does not model an embedding with scale_grad_by_freq.")
    width = cotangent.shape[-1]
    targets = jnp.where(tokens == padding, -1, tokens).astype(I32).ravel()
    zeros = jnp.zeros((rows, width), cotangent.dtype)
    updates = cotangent.reshape(targets.size, width)
    return scatter_rows(call.context, Scatter("embedding_backward"), zeros, targets, updates)
