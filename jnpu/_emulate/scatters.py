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
from ..ops._scatter import scatter_rows
from .site import Rule, Site, merge_axes, other_axes


class _Rows(NamedTuple):
    """A scatter in the form `x[targets[i], :] op= updates[i, :]`."""

    x: Array
    targets: Array
    updates: Array
    whole: bool
    restore: Callable[[Array], Array]


def _as_rows(x: Array, indices: Array, updates: Array, numbers: Any, mode: Any) -> _Rows:
    """Axes that every update covers whole become the row. A gather of positions finds each update's target."""
    window_axes = other_axes(x, numbers.inserted_window_dims, numbers.operand_batching_dims)
    extent = {
        axis: updates.shape[own] for axis, own in zip(window_axes, numbers.update_window_dims)
    }
    row = [
        a
        for a in window_axes
        if extent[a] == x.shape[a] and a not in numbers.scatter_dims_to_operand_dims
    ]
    rest, updates_row = (
        other_axes(x, row),
        [numbers.update_window_dims[window_axes.index(axis)] for axis in row],
    )
    shape = [1 if axis in row else size for axis, size in enumerate(x.shape)]
    gather = lax.GatherDimensionNumbers(*numbers)
    sizes = [1 if axis in row else extent.get(axis, 1) for axis in range(x.ndim)]
    mode = mode if mode == lax.GatherScatterMode.CLIP else "fill"
    targets = lax.gather(
        lax.iota(I32, math.prod(shape)).reshape(shape),
        indices,
        gather,
        sizes,
        mode=mode,
        fill_value=-1,
    )

    def restore(rows: Array) -> Array:
        return rows.reshape([x.shape[axis] for axis in (*rest, *row)]).transpose(
            np.argsort([*rest, *row]).tolist()
        )

    new = merge_axes(updates, [other_axes(updates, updates_row), updates_row])
    return _Rows(merge_axes(x, [rest, row]), targets.ravel(), new, bool(row), restore)


def _scatter_combine(
    combine: str,
    site: Site,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    if 0 in (*x.shape, *updates.shape):
        return x
    rows = _as_rows(x, indices, -updates if combine == "sub" else updates, dimension_numbers, mode)
    along = 0, 1
    if site.unique:
        name = "unique_scatter"
    elif rows.whole:
        name = "embedding_backward" if site.backward else "index_add"
    else:
        name, along = (
            "scatter_add",
            (max(dimension_numbers.scatter_dims_to_operand_dims, default=0), x.ndim),
        )
    result = scatter_rows(
        site.launch,
        rows.x,
        rows.targets,
        rows.updates,
        name,
        along,
        "mul" if combine == "mul" else "add",
    )
    return rows.restore(result)


def _scatter(
    site: Site,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **params: Any,
) -> Array:
    """The last duplicate wins. XLA leaves that to the host."""
    if params["update_jaxpr"] is not None and params["update_jaxpr"].eqns:
        raise UnmodelledOpError(
            "jnpu does not model x.at[...].apply(fn). Gather, apply fn and use .set instead."
        )
    if 0 in (*x.shape, *updates.shape):
        return x
    rows = _as_rows(x, indices, updates, dimension_numbers, mode)
    nobody = jnp.full(rows.x.shape[:1], -1, I32)
    winner = nobody.at[rows.targets].max(
        lax.iota(I32, rows.targets.size), mode="drop", wrap_negative_indices=False
    )
    written = jnp.broadcast_to(winner[:, None] >= 0, rows.x.shape)
    return rows.restore(lax.select(written, rows.updates.at[winner].get(mode="clip"), rows.x))


SCATTER_RULES: dict[str, Rule] = {"scatter": _scatter}
SCATTER_RULES |= {
    f"scatter-{combine}": functools.partial(_scatter_combine, combine)
    for combine in ("add", "sub", "mul")
}
