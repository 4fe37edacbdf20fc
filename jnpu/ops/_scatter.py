"""index_add and scatter_add."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import I32, Spec, as_operand, is_inexact
from .._errors import ArgumentError, DtypeError
from .._order.scatter import accumulate
from .._plan.plan import Plan, Signature, Stage
from .._plan.reductions import atomic_stage
from .._plan.routing import Route, route_op
from .._source import located
from ._call import checked_axis, launch_op
from ._primitive import Launch, Op, broadcast
from ._reduce import finish, require_modelled, unbroadcast

if TYPE_CHECKING:
    import chex


def _route(device: Device, x: Spec, along: tuple[int, int]) -> Route:
    """`along` is the scattered axis and the rank of the user's array, which `x` has flattened."""
    return route_op("scatter_add", x.dtype, device, (1,) * along[1], along[0])


def _check(
    device: Device, x: Spec, index: Spec, updates: Spec, *, along: tuple[int, int], **_: Any
) -> Signature:
    require_modelled(x.dtype, integers=True)
    if x.dtype != updates.dtype:
        raise DtypeError(f"updates are {updates.dtype} but x is {x.dtype}. Cast one of them.")
    batch = broadcast(x.shape[:-2], index.shape[:-2], updates.shape[:-2])
    return Signature(Spec(batch + x.shape[-2:], x.dtype), _route(device, x, along))


def _stages(
    device: Device, x: Spec, index: Spec, _: Spec, *, name: str, along: Any, **__: Any
) -> tuple[Stage, ...]:
    on_core = _route(device, x, along).engine == "aicore"
    return (
        (atomic_stage(device, name, index.shape[-2] + 1, on_core=on_core),)
        if is_inexact(x.dtype)
        else ()
    )


def _kernel(
    plan: Plan, x: Array, index: Array, updates: Array, *, combine: str, key: Any, **_: Any
) -> Array:
    result = accumulate(x, index[..., 0], updates, key, combine)
    return finish(plan, result) if plan.stages else result


# x[..., n, D], index[..., m, 1], updates[..., m, D]. The terms are the m updates and x itself.
scatter_p = Op(
    "scatter",
    check=_check,
    kernel=_kernel,
    stages=_stages,
    mixes=lambda *_, **__: [(-2,)] * 3,
    may_race=True,
)


def scatter_rows(
    launch: Launch,
    x: Array,
    index: Array,
    updates: Array,
    name: str,
    along: tuple[int, int] = (0, 1),
    combine: str = "add",
) -> Array:
    """Combines `updates[m, D]` into rows `index[m]` of `x[n, D]`, as the operator `name` would."""
    return scatter_p(
        launch,
        x,
        lax.reshape(index, (*index.shape, 1)),
        updates,
        name=name,
        along=along,
        combine=combine,
    )


@scatter_p.define_jvp
def _jvp(launch: Launch, result: Array, operands: Any, tangents: Any, **options: Any) -> Array:
    dx, _, dupdates = (jnp.zeros_like(x) if t is None else t for x, t in zip(operands, tangents))
    return scatter_p(launch, dx, operands[1], dupdates, **options)


@scatter_p.define_transpose
def _transpose(launch: Launch, cotangent: Array, position: int, operands: Any, **_: Any) -> Array:
    if position == 2:
        cotangent = jnp.take_along_axis(
            cotangent, operands[1], -2, mode="fill", fill_value=0, wrap_negative_indices=False
        )
    return unbroadcast(launch, cotangent, operands[position])


def _wrapped(index: Array, size: int) -> Array:
    """int32 indices: negative ones count from the end, and those out of range become -1."""
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise DtypeError(f"index must hold integers, not {index.dtype}.")
    with jax.enable_x64(True):
        wide = index.astype(np.int64)
        wide = jnp.where(wide < 0, wide + size, wide)
        return jnp.where((wide >= 0) & (wide < size), wide, -1).astype(I32)


def _check_bounds(x: Any, index: Any, axis: int) -> None:
    """Indices whose values are known are checked here; traced ones cannot be."""
    with located():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(index)):
            return
        shape = x.shape if hasattr(x, "shape") else as_operand(x).shape
        size, values = shape[checked_axis(axis, len(shape))], np.asarray(index)
        outside = (
            values[(values < -size) | (values >= size)]
            if values.dtype.kind in "iu"
            else np.empty(0)
        )
        if len(outside):
            raise ArgumentError(
                f"index {outside[0]} is out of range for axis {axis}, of size {size}."
            )


def _index_add(launch: Launch, x: Array, index: Array, updates: Array, *, axis: int) -> Array:
    axis = checked_axis(axis, x.ndim) % x.ndim
    wanted = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    if index.ndim != 1 or updates.shape != wanted:
        raise ArgumentError(
            f"index_add into {Spec.of(x)} needs a rank-1 index and updates of shape {wanted}, "
            f"but got {Spec.of(index)} and {Spec.of(updates)}."
        )
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    rows, new = (
        jnp.moveaxis(y, axis, 0).reshape(y.shape[axis], math.prod(rest)) for y in (x, updates)
    )
    result = scatter_rows(launch, rows, _wrapped(index, x.shape[axis]), new, "index_add")
    return jnp.moveaxis(result.reshape(x.shape[axis], *rest), 0, axis)


def index_add(
    x: chex.Array,
    index: chex.Array,
    updates: chex.Array,
    *,
    device: Device,
    axis: int = 0,
    key: chex.PRNGKey | int | None = None,
) -> Array:
    """Adds slice `i` of `updates` to slice `index[i]` of `x`. Every addition rounds to the dtype of `x`.

    At level 0 duplicates are added in an arrival order drawn from `key`; from level 1, in index
    order. An index out of range is an error if its value is known, and is skipped under `jit`.
    """
    _check_bounds(x, index, axis)
    return launch_op(_index_add, device, key, x, index, updates, axis=axis)


def _scatter_add(launch: Launch, x: Array, index: Array, updates: Array, *, axis: int) -> Array:
    axis = checked_axis(axis, x.ndim) % x.ndim
    beside = [y.shape[:axis] + y.shape[axis + 1 :] for y in (x, index)]
    if index.shape != updates.shape or index.ndim != x.ndim or beside[0] != beside[1]:
        raise ArgumentError(
            f"scatter_add into {Spec.of(x)} needs an index and updates of one shape, equal to that of x "
            f"except along axis {axis}, but got {Spec.of(index)} and {Spec.of(updates)}."
        )
    rows, new = (
        lax.reshape(y, (*y.shape, 1))
        for y in (jnp.moveaxis(x, axis, -1), jnp.moveaxis(updates, axis, -1))
    )
    targets = _wrapped(jnp.moveaxis(index, axis, -1), x.shape[axis])
    result = scatter_rows(launch, rows, targets, new, "scatter_add", (axis, x.ndim))
    return jnp.moveaxis(lax.reshape(result, result.shape[:-1]), -1, axis)


def scatter_add(
    x: chex.Array,
    index: chex.Array,
    updates: chex.Array,
    *,
    device: Device,
    axis: int = 0,
    key: chex.PRNGKey | int | None = None,
) -> Array:
    """Adds single elements, as `torch.scatter_add` does: along axis 0, `x[index[i, j], j] += updates[i, j]`.

    It races at level 0 on the 950 but not on the 910B. Otherwise it behaves like `index_add`.
    """
    _check_bounds(x, index, axis)
    return launch_op(_scatter_add, device, key, x, index, updates, axis=axis)
