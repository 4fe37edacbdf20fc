"""Sum, mean and cumsum."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import F32, FLOATS, I32, U32, Spec, as_dtype, is_inexact
from .._errors import ArgumentError, DtypeError, UnmodelledOpError
from .._numerics import elementwise
from .._numerics.rounding import narrow
from .._order.execute import execute, load_term
from .._order.order import Order, cdiv
from .._order.scan import prefix_sums
from .._order.tree import Tree, replay
from .._plan.plan import Plan, Signature, Stage
from .._plan.reductions import atomic_stage, cumsum_stage, sum_stage
from .._plan.routing import route_op
from ._call import checked_axis, launch_op
from ._elementwise import cast, compute, engine_mode
from ._primitive import Launch, Op

if TYPE_CHECKING:
    import chex

Axes = int | Sequence[int] | None


def require_modelled(dtype: np.dtype, integers: bool = False) -> None:
    """The AI CPU sums float64 and complex values in an order that is not published."""
    if is_inexact(dtype) and dtype not in FLOATS:
        raise UnmodelledOpError(f"jnpu has no order of additions for {dtype}. Cast to float32.")
    if not is_inexact(dtype) and not integers:
        raise DtypeError(f"This op needs floats, not {dtype}. Cast to float32.")


def finish(plan: Plan, result: Array) -> Array:
    """Rounds a kernel's float32 result to the output dtype, once."""
    return narrow(result, plan.output.dtype, engine_mode(plan, plan.op).saturate)


def scale_by_count(total: Array, count: int) -> Array:
    """A mean multiplies by the rounded reciprocal; it does not divide."""
    return elementwise.fused("mul", total, 1 / count if count else math.nan)


def _result_dtype(dtype: np.dtype) -> np.dtype:
    """Booleans and narrow integers are counted in 32 bits, as in JAX."""
    return dtype if is_inexact(dtype) or dtype.itemsize >= 4 else U32 if dtype.kind == "u" else I32


def _check_sum(
    device: Device, x: Spec, *, name: str, axes: tuple[int, ...], dtype: np.dtype, order: Any
) -> Signature:
    require_modelled(x.dtype, integers=name == "sum" and order is None)
    if is_inexact(x.dtype) != is_inexact(dtype) or (is_inexact(dtype) and dtype not in FLOATS):
        raise DtypeError(f"A sum of {x.dtype} cannot be stored as out_dtype={dtype}.")
    if order is not None and (len(axes) != 1 or not isinstance(order, Order | Tree)):
        raise ArgumentError("order= takes a jnpu.Order or a jnpu.Tree, and exactly one axis.")
    if isinstance(order, Tree) and order.terms != x.shape[axes[0]]:
        raise ArgumentError(
            f"The tree adds {order.terms} terms, but the axis has {x.shape[axes[0]]}."
        )
    shape = tuple(1 if i - len(x.shape) in axes else size for i, size in enumerate(x.shape))
    return Signature(
        Spec(shape, dtype),
        route_op("reduce_mean" if name == "mean" else "reduce_sum", x.dtype, device),
    )


def _sum_stages(
    device: Device, x: Spec, *, name: str, axes: tuple[int, ...], order: Any, **_: Any
) -> tuple[Stage, ...]:
    """One stage for each axis, last first."""
    if not is_inexact(x.dtype) or isinstance(order, Tree):
        return ()
    shape, stages = list(x.shape), []
    for axis in axes:
        terms, shape[axis] = shape[axis], 1
        if name == "rms_norm_backward":
            stage = atomic_stage(
                device, name, terms, span=max(1, cdiv(terms, device.soc.vector_cores))
            )
        else:
            stage = sum_stage(device, terms, math.prod(shape), f"axis {axis + len(shape)}")
        if order is not None:
            stage = dataclasses.replace(
                stage, orders=(order,), cause="The caller gave this order.", basis="assumed"
            )
        stages.append(stage)
    return tuple(stages)


def _sum_kernel(
    plan: Plan, x: Array, *, name: str, axes: tuple[int, ...], order: Any, key: Any, **_: Any
) -> Array:
    if not is_inexact(x.dtype):
        return jnp.sum(x, axes, plan.output.dtype, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    if isinstance(order, Tree):
        x = jnp.expand_dims(replay(order, load_term(jnp.moveaxis(x, axes[0], 0))), axes[0])
    for axis, stage in zip(axes, plan.stages):
        x = jnp.expand_dims(execute(x, axis, stage.order, key), axis)
    x = x if axes else load_term(x)
    return finish(plan, scale_by_count(x, count) if name == "mean" else x)


sum_p = Op(
    "sum",
    check=_check_sum,
    kernel=_sum_kernel,
    stages=_sum_stages,
    mixes=lambda x, axes, **_: [axes],
    may_race=True,
)


def reduce(
    launch: Launch,
    x: Array,
    axes: Sequence[int],
    name: str = "sum",
    dtype: np.dtype | None = None,
    order: Any = None,
) -> Array:
    """Sums over `axes`, which stay in the result with size 1."""
    last_first = tuple(sorted((axis % x.ndim - x.ndim for axis in axes), reverse=True))
    return sum_p(launch, x, name=name, axes=last_first, dtype=dtype or x.dtype, order=order)


def unbroadcast(launch: Launch, cotangent: Array, like: Any, name: str = "sum") -> Array:
    """Sums a cotangent over the axes along which its operand was broadcast, mapped ones included."""
    axes = [i for i, (own, full) in enumerate(zip(like.shape, cotangent.shape)) if own != full]
    if axes and axes[0] < launch.mapped:
        key = None if launch.key is None else launch.key.reshape(-1, 2)[0]
        launch = Launch(launch.device, 0, key)
    return cast(launch, reduce(launch, cotangent, axes, name) if axes else cotangent, like.dtype)


@sum_p.define_jvp
def _sum_jvp(launch: Launch, result: Array, operands: Any, tangents: Any, **options: Any) -> Array:
    return sum_p(launch, tangents[0], **options)


@sum_p.define_transpose
def _sum_transpose(
    launch: Launch, cotangent: Array, _: int, operands: Any, *, name: str, axes: Any, **__: Any
) -> Array:
    (x,) = operands
    count = jnp.asarray(math.prod(x.shape[axis] for axis in axes) if name == "mean" else 1).astype(
        F32
    )
    shares = jnp.broadcast_to(compute(Launch(launch.device), "div", 1.0, count), x.shape)
    return unbroadcast(launch, compute(launch, "mul", cast(launch, cotangent, F32), shares), x)


def _sum(
    launch: Launch, x: Array, *, name: str, axis: Axes, keepdims: bool, out_dtype: Any, order: Any
) -> Array:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [checked_axis(one, x.ndim) for one in given]
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"axis={axis} names an axis twice.")
    dtype = as_dtype(out_dtype) if out_dtype is not None else _result_dtype(x.dtype)
    result = reduce(launch, x, axes, name, dtype, order)
    return (
        result
        if keepdims
        else lax.reshape(result, [n for i, n in enumerate(x.shape) if i - x.ndim not in axes])
    )


def sum(
    x: chex.Array,
    axis: Axes = None,
    *,
    device: Device,
    keepdims: bool = False,
    out_dtype: Any = None,
    order: Order | Tree | None = None,
    key: chex.PRNGKey | int | None = None,
) -> Array:
    """Sums in float32, one axis at a time and the last first, and rounds once to `out_dtype`.

    A row is folded down to 64 lanes, which are added by pairs. A long row is cut first: below level
    3 by how many cores the other rows leave free, and at level 3 at fixed places. Integers are added
    exactly, in at least 32 bits.

    `order` replaces the chip's order along a single axis, for instance with a tree from
    `jnpu.reveal`. `key` is needed only if that order merges by arrival.
    """
    return launch_op(
        _sum,
        device,
        key,
        x,
        name="sum",
        axis=axis,
        keepdims=keepdims,
        out_dtype=out_dtype,
        order=order,
    )


def mean(
    x: chex.Array,
    axis: Axes = None,
    *,
    device: Device,
    keepdims: bool = False,
    out_dtype: Any = None,
) -> Array:
    """Multiplies the float32 `sum` by `float32(1 / count)`, and rounds to `out_dtype`."""
    return launch_op(
        _sum,
        device,
        None,
        x,
        name="mean",
        axis=axis,
        keepdims=keepdims,
        out_dtype=out_dtype,
        order=None,
    )


def _check_cumsum(device: Device, x: Spec, **_: Any) -> Signature:
    require_modelled(x.dtype, integers=True)
    return Signature(Spec(x.shape, _result_dtype(x.dtype)), route_op("cumsum", x.dtype, device))


def rows_beside(x: Spec, axis: int) -> int:
    return math.prod(x.shape[:axis] + x.shape[axis:][1:])


def _cumsum_stages(device: Device, x: Spec, *, axis: int, **_: Any) -> tuple[Stage, ...]:
    return (
        (cumsum_stage(device, x.shape[axis], rows_beside(x, axis)),) if is_inexact(x.dtype) else ()
    )


def _cumsum_kernel(plan: Plan, x: Array, *, axis: int, reverse: bool) -> Array:
    if not plan.stages:
        return lax.cumsum(x.astype(plan.output.dtype), axis % x.ndim, reverse)
    step = -1 if reverse else 1
    sums = prefix_sums(jnp.moveaxis(load_term(x), axis, -1)[..., ::step], plan.order.span)
    return finish(plan, jnp.moveaxis(sums[..., ::step], -1, axis))


cumsum_p = Op(
    "cumsum",
    check=_check_cumsum,
    kernel=_cumsum_kernel,
    stages=_cumsum_stages,
    mixes=lambda x, axis, **_: [(axis,)],
)
cumsum_p.define_jvp(
    lambda launch, result, operands, tangents, **options: cumsum_p(launch, *tangents, **options)
)
cumsum_p.define_transpose(
    lambda launch, cotangent, position, operands, axis, reverse: cumsum_p(
        launch, cotangent, axis=axis, reverse=not reverse
    )
)


def scan(launch: Launch, x: Array, *, axis: int, reverse: bool) -> Array:
    return cumsum_p(launch, x, axis=checked_axis(axis, x.ndim), reverse=reverse)


def cumsum(x: chex.Array, axis: int = -1, *, device: Device, reverse: bool = False) -> Array:
    """Prefix sums in float32 by Sklansky's parallel scan, each rounded once to the dtype of `x`.

    Below level 3, a long row is scanned in slices when there are few rows. That level 3 stops this
    is jnpu's assumption: the vendor's kernel does not read the level.
    """
    return launch_op(scan, device, None, x, axis=axis, reverse=reverse)
