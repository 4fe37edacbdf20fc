"""index_add and scatter_add."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import I32, Spec, as_operand, is_inexact
from .._errors import ArgumentError, DtypeError
from .._order.scatter import Combine, accumulate
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import atomic_stage
from .._plan.routing import Route, route_op
from .._plan.size_rules import Sizes
from .._source import located
from ._call import Key, call_op, checked_axis
from ._kernels import finish, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast

_PROMISED_AS = {
    "index_add": "index_put",
    "index_put": "index_put",
    "scatter_add": "scatter_add",
    "embedding_backward": "weight_gradient",
}


@dataclasses.dataclass(frozen=True)
class Scatter(Op):
    """Takes `x[..., n, D]`, `index[..., m, 1]` and `updates[..., m, D]`.

    Attributes:
        name: the operator that it stands for, which decides whether it races.
        axis, rank: for scatter_add, the scattered axis and the rank of the user's array.
    """

    name: str
    combine: Combine = "add"
    axis: int = 0
    rank: int = 1

    takes_key = True
    orders_its_outputs = False

    def _route(self, device: Device, operands: Specs) -> Route:
        x, index, _ = operands
        if self.name != "scatter_add":
            return route_op("scatter_add", x.dtype, device)

        def as_given(rows: Spec) -> tuple[int, ...]:
            *others, scattered = rows.shape[-1 - self.rank : -1]
            return (*others[: self.axis], scattered, *others[self.axis :])

        sizes = Sizes(as_given(x), self.axis, index_shape=as_given(index))
        return route_op("scatter_add", x.dtype, device, sizes)

    def check(self, device: Device, operands: Specs) -> Signature:
        x, _, updates = operands
        require_modelled(x.dtype, integers=True)
        if x.dtype != updates.dtype:
            raise DtypeError(f"updates are {updates.dtype} but x is {x.dtype}. Cast one of them.")
        batch = broadcast(*(operand.shape[:-2] for operand in operands))
        return Signature(Spec(batch + x.shape[-2:], x.dtype), self._route(device, operands))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        x, index, _ = operands
        if not is_inexact(x.dtype):
            return ()
        terms = index.shape[-2] + 1  # The updates, and `x` itself.
        on_core = self._route(device, operands).engine == "aicore"
        return (atomic_stage(device, self.name, terms, on_core=on_core),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        x, index, _ = operands
        if not is_inexact(x.dtype) or self.name == "unique_scatter":
            return None
        row = "scatter_multiply" if self.combine == "mul" else _PROMISED_AS.get(self.name)
        return Claim(row, index.shape[-2] + 1)

    def axes(self, operands: Specs) -> Axes:
        rank = len(operands[0].shape)
        return Axes.trailing(rank, ("nd", "md", "md"), "nd", n=Action.INDEX, m=Action.SCATTER)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x, index, updates = operands
        result = accumulate(x, index[..., 0], updates, key, self.combine)
        return finish(plan, result) if plan.stages else result

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        x, index, updates = operands
        dx = jnp.zeros_like(x) if tangents[0] is None else tangents[0]
        dupdates = jnp.zeros_like(updates) if tangents[2] is None else tangents[2]
        return self(context, dx, index, dupdates)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        if position == 2:
            cotangent = jnp.take_along_axis(
                cotangent, operands[1], -2, mode="fill", fill_value=0, wrap_negative_indices=False
            )
        return unbroadcast(context, cotangent, operands[position])


def scatter_rows(context: Context, op: Scatter, x: Array, index: Array, updates: Array) -> Array:
    """Combines `updates[..., m, D]` into the rows `index[..., m]` of `x[..., n, D]`."""
    return op(context, x, lax.reshape(index, (*index.shape, 1)), updates)


def _wrapped(index: Array, size: int) -> Array:
    """int32 indices: negative ones count from the end, and those out of range become -1."""
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise DtypeError(f"index must hold integers, not {index.dtype}.")
    with jax.enable_x64(True):
        wide = index.astype(np.int64)
        wide = jnp.where(wide < 0, wide + size, wide)
        return jnp.where((wide >= 0) & (wide < size), wide, -1).astype(I32)


@located()
def _check_bounds(x: Any, index: Any, axis: int) -> None:
    """Indices whose values are known are checked here; traced ones cannot be."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(index)):
        return
    shape = x.shape if hasattr(x, "shape") else as_operand(x).shape
    size = shape[checked_axis(axis, len(shape))]
    values = np.asarray(index)
    if values.dtype.kind not in "iu":
        return  # The op refuses that dtype.
    outside = values[(values < -size) | (values >= size)]
    if len(outside):
        raise ArgumentError(f"index {outside[0]} is out of range for axis {axis}, of size {size}.")


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _index_add(context: Context, x: Array, index: Array, updates: Array, *, axis: int) -> Array:
    axis = checked_axis(axis, x.ndim) % x.ndim
    wanted = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    if index.ndim != 1 or updates.shape != wanted:
        raise ArgumentError(
            f"index_add into {Spec.of(x)} needs a rank-1 index and updates of shape {wanted}, "
            f"but got {Spec.of(index)} and {Spec.of(updates)}."
        )
    row_shape = _without(x.shape, axis)

    def as_rows(y: Array) -> Array:
        return jnp.moveaxis(y, axis, 0).reshape(y.shape[axis], math.prod(row_shape))

    targets = _wrapped(index, x.shape[axis])
    result = scatter_rows(context, Scatter("index_add"), as_rows(x), targets, as_rows(updates))
    return jnp.moveaxis(result.reshape(x.shape[axis], *row_shape), 0, axis)


def index_add(
    x: ArrayLike,
    index: ArrayLike,
    updates: ArrayLike,
    *,
    device: Device,
    axis: int = 0,
    key: Key | None = None,
) -> Array:
    """Adds slice `i` of `updates` to slice `index[i]` of `x`. Every addition rounds to their dtype.

    At level 0 duplicates are added in an arrival order; from level 1, in index order.

    Args:
        x: the array to add to.
        index: integers of rank 1. One out of range is an error if its value is known, and is
            skipped under `jit`.
        updates: as `x`, but as long as `index` along `axis`.
        device: the chip and its level.
        axis: along which the slices lie.
        key: names the run, from which the arrival order is drawn.

    Example:
        >>> import jnpu, numpy as np
        >>> x, updates = np.float32([0, 0]), np.float32([1, 2, 4])
        >>> print(jnpu.ops.index_add(x, [1, 0, 1], updates, device=jnpu.Device("950"), key=0))
        [2. 5.]
    """
    _check_bounds(x, index, axis)
    return call_op(_index_add, device, key, x, index, updates, axis=axis)


def _scatter_add(context: Context, x: Array, index: Array, updates: Array, *, axis: int) -> Array:
    axis = checked_axis(axis, x.ndim) % x.ndim
    fits = index.ndim == x.ndim and _without(index.shape, axis) == _without(x.shape, axis)
    if index.shape != updates.shape or not fits:
        raise ArgumentError(
            f"scatter_add into {Spec.of(x)} needs an index and updates of one shape, equal to that "
            f"of x except along axis {axis}, but got {Spec.of(index)} and {Spec.of(updates)}."
        )

    def as_rows(y: Array) -> Array:
        return jnp.moveaxis(y, axis, -1)[..., None]  # Each row is one element.

    op = Scatter("scatter_add", axis=axis, rank=x.ndim)
    targets = _wrapped(jnp.moveaxis(index, axis, -1), x.shape[axis])
    result = scatter_rows(context, op, as_rows(x), targets, as_rows(updates))
    return jnp.moveaxis(lax.squeeze(result, [-1]), -1, axis)


def scatter_add(
    x: ArrayLike,
    index: ArrayLike,
    updates: ArrayLike,
    *,
    device: Device,
    axis: int = 0,
    key: Key | None = None,
) -> Array:
    """Adds single elements as `torch.scatter_add` does: `x[index[i, j], j] += updates[i, j]`.

    It races at level 0 on the 950 but not on the 910B. Otherwise it behaves like `index_add`.

    Args:
        x, device, axis, key: as for `index_add`.
        index, updates: of one shape, which is that of `x` except along `axis`.

    Example:
        >>> import jnpu, numpy as np
        >>> x, updates = np.zeros((2, 2), np.float32), np.float32([[1, 2]])
        >>> print(jnpu.ops.scatter_add(x, [[1, 0]], updates, device=jnpu.Device("910b")).tolist())
        [[0.0, 2.0], [1.0, 0.0]]
    """
    _check_bounds(x, index, axis)
    return call_op(_scatter_add, device, key, x, index, updates, axis=axis)
