"""All-reduce and reduce-scatter, with all ranks held in one array."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import Spec, is_inexact
from .._errors import ArgumentError
from .._order.execute import execute, split_axis
from .._order.order import Order
from .._plan.plan import Plan, Signature, Stage
from .._plan.reductions import collective_stage
from .._plan.routing import route_op
from ._call import launch_op
from ._elementwise import spread
from ._primitive import Launch, Op
from ._reduce import finish, require_modelled, rows_beside, unbroadcast

if TYPE_CHECKING:
    import chex


def _check(device: Device, x: Spec, *, axis: int, **_: Any) -> Signature:
    require_modelled(x.dtype, integers=True)
    if x.shape[axis] == 0:
        raise ArgumentError("There must be at least one rank.")
    route = dataclasses.replace(route_op("add", x.dtype, device), op="all_reduce", engine="aicore")
    return Signature(Spec((*x.shape[:axis], 1, *x.shape[axis:][1:]), x.dtype), route)


def _stages(device: Device, x: Spec, *, axis: int, **_: Any) -> tuple[Stage, ...]:
    return (
        (collective_stage(device, x.shape[axis], rows_beside(x, axis)),)
        if is_inexact(x.dtype)
        else ()
    )


def _kernel(plan: Plan, x: Array, *, axis: int, key: Any, **_: Any) -> Array:
    if not plan.stages:
        return jnp.sum(x, axis, x.dtype, keepdims=True)
    (stage,), launches = plan.stages, x.shape[: x.ndim - len(plan.output.shape)]
    if stage.uniform:
        return finish(plan, jnp.expand_dims(execute(x, axis, stage.order, key, x.dtype), axis))
    # Rotate each slice's ranks so that one chain serves all slices.
    size, ranks = math.prod(plan.output.shape), stage.terms
    slices = split_axis(
        jnp.moveaxis(x, axis, len(launches)).reshape(*launches, ranks, size), -1, stage.tile[1]
    )
    number = np.arange(slices.shape[-2])
    rotated = slices[
        ...,
        (np.arange(ranks)[:, None] + [stage.orders[i].start for i in number]) % ranks,
        number,
        :,
    ]
    total = execute(rotated, -3, Order(), dtype=x.dtype).reshape(*launches, -1)[..., :size]
    return finish(plan, total).reshape(launches + plan.output.shape)


collective_p = Op(
    "collective",
    check=_check,
    kernel=_kernel,
    stages=_stages,
    mixes=lambda x, axis, **_: [(axis,)],
    may_race=True,
)
collective_p.define_jvp(
    lambda launch, result, operands, tangents, **options: collective_p(launch, *tangents, **options)
)


@collective_p.define_transpose
def _transpose(launch: Launch, cotangent: Array, position: int, operands: Any, **_: Any) -> Array:
    shape = lax.broadcast_shapes(cotangent.shape, operands[0].shape)
    return unbroadcast(launch, spread(launch, cotangent, shape), operands[0])


def sum_ranks(launch: Launch, x: Array, *, name: str) -> Array:
    """Sums over axis 0. For "reduce_scatter", axis 0 of the result again holds the ranks."""
    scatters = name == "reduce_scatter"
    if x.ndim < 1 + scatters or (scatters and (x.shape[0] == 0 or x.shape[1] % x.shape[0])):
        wanted = "[ranks, n, ...] with n a multiple of the ranks" if scatters else "[ranks, ...]"
        raise ArgumentError(f"{name} needs an array of shape {wanted}, but got {Spec.of(x)}.")
    total = collective_p(launch, x, name=name, axis=-x.ndim)
    return lax.reshape(
        total, (x.shape[0], x.shape[1] // x.shape[0], *x.shape[2:]) if scatters else x.shape[1:]
    )


def all_reduce(x: chex.Array, *, device: Device, key: chex.PRNGKey | int | None = None) -> Array:
    """Sums over axis 0, which holds the ranks. Every addition rounds to the dtype of `x`.

    `device.hccl` picks the order. False: arrival order, drawn from `key`, on chips where it varies.
    True: a ring, whose order depends on an element's place in the buffer. "strict": one fold.
    """
    return launch_op(sum_ranks, device, key, x, name="all_reduce")


def reduce_scatter(
    x: chex.Array, *, device: Device, key: chex.PRNGKey | int | None = None
) -> Array:
    """`all_reduce` of `x[ranks, n, ...]`, dealt out as `[ranks, n / ranks, ...]`."""
    return launch_op(sum_ranks, device, key, x, name="reduce_scatter")
