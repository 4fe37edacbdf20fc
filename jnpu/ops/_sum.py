"""Sum and mean."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import F32, FLOATS, Spec, as_dtype, is_inexact
from .._errors import ArgumentError, DtypeError
from .._order.additions import load_term
from .._order.order import Order, cdiv
from .._order.tree import Tree, replay
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import atomic_stage, sum_stage
from .._plan.routing import route_op
from ._call import Key, call_op, checked_axis, with_rank
from ._elementwise import cast, compute, spread
from ._kernels import finish, lie_last, require_modelled, scale_by_count, sum_dtype
from ._op import Arrays, Context, Op, Specs, broadcast

# A window has its own short sum, and a norm's statistics are judged with the norm.
_FIXED_BY_THEIR_KERNELS = ("avg_pool", "norm_statistics")
_PROMISED_AS = {"rms_norm_backward": "weight_gradient", "batch_norm": "batch_norm"}


@dataclasses.dataclass(frozen=True)
class Sum(Op):
    """Sums over some axes, which stay in the result with size 1.

    Attributes:
        name: "sum", "mean", or the op that it is part of.
        summed: negative axes, the last first.
        order: replaces the chip's.
    """

    name: str
    summed: tuple[int, ...]
    dtype: np.dtype
    order: Order | Tree | None

    takes_key = True
    linear = True

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        require_modelled(x.dtype, integers=self.name == "sum" and self.order is None)
        storable = self.dtype in FLOATS if is_inexact(x.dtype) else not is_inexact(self.dtype)
        if not storable:
            raise DtypeError(f"A sum of {x.dtype} cannot be stored as out_dtype={self.dtype}.")
        if self.order is not None:
            self._check_order(x)
        shape = list(x.shape)
        for axis in self.summed:
            shape[axis] = 1
        operator = "reduce_mean" if self.name == "mean" else "reduce_sum"
        return Signature(Spec(tuple(shape), self.dtype), route_op(operator, x.dtype, device))

    def _check_order(self, x: Spec) -> None:
        if len(self.summed) != 1 or not isinstance(self.order, Order | Tree):
            raise ArgumentError("order= takes a jnpu.Order or a jnpu.Tree, and exactly one axis.")
        terms = x.shape[self.summed[0]]
        if isinstance(self.order, Tree) and self.order.terms != terms:
            raise ArgumentError(
                f"The tree adds {self.order.terms} terms, but the axis has {terms}."
            )

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        (x,) = operands
        if not is_inexact(x.dtype) or isinstance(self.order, Tree):
            return ()
        shape = list(x.shape)
        stages = []
        for axis in self.summed:
            terms = shape[axis]
            shape[axis] = 1
            name = f"axis {axis + len(shape)}"
            if self.order is not None:
                cause = "The caller gave this order."
                stage = Stage(terms, (self.order,), name=name, cause=cause, basis="assumed")
            elif self.name == "rms_norm_backward":
                share = max(1, cdiv(terms, device.soc.vector_cores))
                stage = atomic_stage(device, self.name, terms, span=share)
            else:
                stage = sum_stage(device, terms, math.prod(shape), name)
            stages.append(stage)
        return tuple(stages)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        (x,) = operands
        if not is_inexact(x.dtype) or self.name in _FIXED_BY_THEIR_KERNELS:
            return None
        return Claim(_PROMISED_AS.get(self.name, "sum"), self._count(x), lie_last(self.summed))

    def axes(self, operands: Specs) -> Axes:
        # A mean also counts its terms, so zeros among them are not harmless.
        action = Action.OTHER if self.name == "mean" else Action.SUM
        return Axes.aligned([len(operands[0].shape)], self.summed, action)

    def _count(self, x: Any) -> int:
        return math.prod(x.shape[axis] for axis in self.summed)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        (x,) = operands
        if not is_inexact(x.dtype):
            return jnp.sum(x, self.summed, self.dtype, keepdims=True)
        total = x if self.summed else load_term(x)
        if isinstance(self.order, Tree):
            (axis,) = self.summed
            total = jnp.expand_dims(replay(self.order, load_term(jnp.moveaxis(x, axis, 0))), axis)
        for axis, stage in zip(self.summed, plan.stages):
            total = jnp.expand_dims(sum_axis(total, axis, stage.form, key), axis)
        if self.name == "mean":
            total = scale_by_count(total, self._count(x))
        return finish(plan, total)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        return self(context, *tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        (x,) = operands
        count = jnp.asarray(self._count(x) if self.name == "mean" else 1).astype(F32)
        share = compute(Context(context.device), "div", 1.0, count)
        scaled = compute(context, "mul", cast(context, cotangent, F32), with_rank(share, x.ndim))
        return unbroadcast(context, spread(context, scaled, broadcast(scaled.shape, x.shape)), x)


def sum_over(
    context: Context,
    x: Array,
    axes: Sequence[int],
    name: str = "sum",
    dtype: np.dtype | None = None,
    order: Order | Tree | None = None,
) -> Array:
    """Sums over `axes`, which stay in the result with size 1."""
    from_the_end = [axis % x.ndim - x.ndim for axis in axes]
    last_first = tuple(sorted(from_the_end, reverse=True))
    return Sum(name, last_first, dtype or x.dtype, order)(context, x)


def unbroadcast(context: Context, cotangent: Array, like: Any, name: str = "sum") -> Array:
    """Sums a cotangent over the axes along which its operand was broadcast, mapped or not."""
    axes = [i for i, (own, full) in enumerate(zip(like.shape, cotangent.shape)) if own != full]
    if axes and axes[0] < context.mapped:
        # A sum across launches is itself one launch, which takes the key of the first.
        key = None if context.key is None else context.key.reshape(-1, 2)[0]
        context = Context(context.device, key=key)
    if axes:
        cotangent = sum_over(context, cotangent, axes, name)
    return cast(context, cotangent, like.dtype)


def _sum(
    context: Context,
    x: Array,
    *,
    name: str,
    axis: int | tuple[int, ...] | None,
    keepdims: bool,
    out_dtype: DTypeLike | None,
    order: Order | Tree | None = None,
) -> Array:
    if axis is None:
        axis = tuple(range(x.ndim))
    axes = [checked_axis(one, x.ndim) for one in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"axis={axis} names an axis twice.")
    dtype = sum_dtype(x.dtype) if out_dtype is None else as_dtype(out_dtype)
    result = sum_over(context, x, axes, name, dtype, order)
    return result if keepdims else lax.squeeze(result, axes)


def sum(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    device: Device,
    keepdims: bool = False,
    out_dtype: DTypeLike | None = None,
    order: Order | Tree | None = None,
    key: Key | None = None,
) -> Array:
    """Sums in float32, one axis at a time and the last first, and rounds once.

    A row is folded down to 64 lanes, which are added by pairs. A long row is cut first: below level
    3 by how many rows there are, and at level 3 at fixed places. Integers are added exactly, in at
    least 32 bits.

    Args:
        x: the terms.
        axis: one axis, several, or None for all.
        device: the chip and its level.
        keepdims: whether the summed axes stay, with size 1.
        out_dtype: by default that of `x`.
        order: replaces the chip's order along a single axis, as a tree from `jnpu.reveal` can.
        key: names the run. Needed only if `order` merges by arrival.

    Example:
        >>> import jnpu, numpy as np
        >>> x, device = np.float32([2**24, 1, 1, 0]), jnpu.Device("ascend910b")
        >>> print(jnpu.ops.sum(x[[0, 3, 1, 2]], device=device) - 2**24)  # (2**24 + 0) + (1 + 1)
        2.0
        >>> print(jnpu.ops.sum(x, device=device) - 2**24)  # (2**24 + 1) + (1 + 0)
        0.0
    """
    options = {"axis": axis, "keepdims": keepdims, "out_dtype": out_dtype, "order": order}
    return call_op(_sum, device, key, x, name="sum", **options)


def mean(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    device: Device,
    keepdims: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Multiplies the float32 `sum` by `float32(1 / count)`, and rounds once.

    Args:
        x: floats.
        axis, device, keepdims, out_dtype: as for `sum`.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.mean(np.float32([[1, 2], [3, 5]]), -1, device=jnpu.Device("ascend950")))
        [1.5 4. ]
    """
    options = {"axis": axis, "keepdims": keepdims, "out_dtype": out_dtype}
    return call_op(_sum, device, None, x, name="mean", **options)
