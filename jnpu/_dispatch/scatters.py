"""Rules for JAX's scatters, which the chip runs as several different operators."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32
from .._errors import UnmodelledOpError
from .._order.scatter import Combine
from ..ops._scatter import Scatter, scatter_rows
from .site import Rule, Site, merge_axes, other_axes


class _Rows(NamedTuple):
    """A scatter in the form `x[targets[i], :] op= updates[i, :]`.

    Attributes:
        whole: whether a row is a slice of the user's array, and not a single element.
        restore: gives rows the shape of the user's array again.
    """

    x: Array
    targets: Array
    updates: Array
    whole: bool
    restore: Callable[[Array], Array]


def _as_rows(x: Array, indices: Array, updates: Array, params: dict[str, Any]) -> _Rows:
    """The axes that every update covers whole become the row."""
    numbers = params["dimension_numbers"]
    window_axes = other_axes(x, numbers.inserted_window_dims, numbers.operand_batching_dims)
    update_axis = dict(zip(window_axes, numbers.update_window_dims))
    extent = {axis: updates.shape[own] for axis, own in update_axis.items()}
    row = [
        axis
        for axis in window_axes
        if extent[axis] == x.shape[axis] and axis not in numbers.scatter_dims_to_operand_dims
    ]
    rest = other_axes(x, row)
    updates_row = [update_axis[axis] for axis in row]

    # The gather that mirrors the scatter, from an array of row numbers, finds each update's target.
    shape = [1 if axis in row else size for axis, size in enumerate(x.shape)]
    row_numbers = lax.iota(I32, math.prod(shape)).reshape(shape)
    sizes = [1 if axis in row else extent.get(axis, 1) for axis in range(x.ndim)]
    mode = "clip" if params["mode"] == lax.GatherScatterMode.CLIP else "fill"
    mirrored = lax.GatherDimensionNumbers(*numbers)
    targets = lax.gather(row_numbers, indices, mirrored, sizes, mode=mode, fill_value=-1)

    def restore(rows: Array) -> Array:
        moved = [*rest, *row]
        return rows.reshape([x.shape[axis] for axis in moved]).transpose(np.argsort(moved).tolist())

    update_rows = merge_axes(updates, [other_axes(updates, updates_row), updates_row])
    return _Rows(merge_axes(x, [rest, row]), targets.ravel(), update_rows, bool(row), restore)


def _scatter_combine(
    combine: Combine, site: Site, x: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    if 0 in (*x.shape, *updates.shape):
        return x
    rows = _as_rows(x, indices, updates, params)
    if site.unique:
        op = Scatter("unique_scatter", combine)
    elif rows.whole:
        op = Scatter("embedding_backward" if site.backward else "index_add", combine)
    else:
        op = Scatter("index_put", combine)
    return rows.restore(scatter_rows(site.context, op, rows.x, rows.targets, rows.updates))


def _scatter_sub(site: Site, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    return _scatter_combine("add", site, x, indices, -updates, **params)


def only_overwrites(params: dict[str, Any]) -> bool:
    """Whether a plain scatter comes from `.set`, and not from `.apply`."""
    return params["update_jaxpr"] is None or not params["update_jaxpr"].eqns


def _overwrite(site: Site, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    """The last duplicate wins. XLA leaves that to the host."""
    if not only_overwrites(params):
        raise UnmodelledOpError(
            "jnpu does not model x.at[...].apply(fn). Gather, apply fn and use .set instead."
        )
    if 0 in (*x.shape, *updates.shape):
        return x
    rows = _as_rows(x, indices, updates, params)
    nobody = jnp.full(rows.x.shape[:1], -1, I32)
    turns = lax.iota(I32, rows.targets.size)
    winner = nobody.at[rows.targets].max(turns, mode="drop", wrap_negative_indices=False)
    written = jnp.broadcast_to(winner[:, None] >= 0, rows.x.shape)
    return rows.restore(lax.select(written, rows.updates.at[winner].get(mode="clip"), rows.x))


SCATTER_RULES: dict[str, Rule] = {
    "scatter": _overwrite,
    "scatter-add": functools.partial(_scatter_combine, "add"),
    "scatter-mul": functools.partial(_scatter_combine, "mul"),
    "scatter-sub": _scatter_sub,
}
