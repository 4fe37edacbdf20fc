"""All-reduce and reduce-scatter, with all ranks held in one array."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import Spec, is_inexact
from .._errors import ArgumentError
from .._order.axes import split_axis
from .._order.form import Run, refusal
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import collective_stage
from .._plan.routing import route_op
from ._call import Key, call_op
from ._elementwise import spread
from ._kernels import finish, require_modelled, rows_beside
from ._op import Arrays, Context, Op, Specs
from ._sum import unbroadcast


@dataclasses.dataclass(frozen=True)
class Collective(Op):
    """Sums over the ranks, which lie along the negative `axis`. That axis keeps size 1."""

    name: str
    axis: int

    takes_key = True
    across_ranks = True

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        require_modelled(x.dtype, integers=True)
        if x.shape[self.axis] == 0:
            raise ArgumentError("There must be at least one rank.")
        shape = list(x.shape)
        shape[self.axis] = 1
        as_addition = route_op("add", x.dtype, device)
        route = dataclasses.replace(as_addition, op="all_reduce", engine="aicore")
        return Signature(Spec(tuple(shape), x.dtype), route)

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        (x,) = operands
        if not is_inexact(x.dtype):
            return ()
        return (collective_stage(device, x.shape[self.axis], rows_beside(x, self.axis)),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        (x,) = operands
        return Claim("collective", x.shape[self.axis]) if is_inexact(x.dtype) else None

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operands[0].shape)], [self.axis], Action.SUM)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        (x,) = operands
        if not plan.stages:
            return jnp.sum(x, self.axis, x.dtype, keepdims=True)
        (stage,) = plan.stages
        if stage.uniform:
            total = sum_axis(x, self.axis, stage.form, key, x.dtype)
            return finish(plan, jnp.expand_dims(total, self.axis))
        launches = x.shape[: x.ndim - len(plan.output.shape)]
        buffers = jnp.moveaxis(x, self.axis, len(launches))
        buffers = buffers.reshape(*launches, stage.terms, math.prod(plan.output.shape))
        return finish(plan, _ring_sum(buffers, stage)).reshape(launches + plan.output.shape)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        return self(context, *tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        (x,) = operands
        shape = lax.broadcast_shapes(cotangent.shape, x.shape)
        return unbroadcast(context, spread(context, cotangent, shape), x)


def _ring_sum(buffers: Array, stage: Stage) -> Array:
    """Sums `[..., ranks, size]` where each slice of the buffer begins at a rank of its own."""
    ranks, size = buffers.shape[-2:]
    starts = []
    for form in stage.forms:
        if not isinstance(form, Run) or form._replace(start=0) != stage.form:
            raise refusal("ring", form)
        starts.append(form.start)
    slices = split_axis(buffers, -1, stage.tile[1])  # [..., ranks, slices, length]
    count = slices.shape[-2]
    # With each slice's ranks rotated to its start, one order serves them all.
    turns = np.add.outer(np.arange(ranks), starts[:count]) % ranks
    rotated = slices[..., turns, np.arange(count), :]
    total = sum_axis(rotated, -3, stage.form, dtype=buffers.dtype)
    return total.reshape(*buffers.shape[:-2], -1)[..., :size]


def all_reduce_rows(context: Context, x: Array) -> Array:
    """Sums over axis 0, which holds the ranks."""
    if x.ndim == 0:
        raise ArgumentError(f"all_reduce needs an array [ranks, ...], but got {Spec.of(x)}.")
    return lax.reshape(Collective("all_reduce", -x.ndim)(context, x), x.shape[1:])


def reduce_scatter_rows(context: Context, x: Array) -> Array:
    """Sums over axis 0, which holds the ranks both before and after."""
    if x.ndim < 2 or x.shape[0] == 0 or x.shape[1] % x.shape[0]:
        raise ArgumentError(
            "reduce_scatter needs an array [ranks, n, ...] with n a multiple of the ranks, "
            f"but got {Spec.of(x)}."
        )
    ranks, count, *rest = x.shape
    total = Collective("reduce_scatter", -x.ndim)(context, x)
    return lax.reshape(total, (ranks, count // ranks, *rest))


def all_reduce(x: ArrayLike, *, device: Device, key: Key | None = None) -> Array:
    """Sums the ranks' arrays. Every addition rounds to their dtype.

    `device.hccl` picks the order. False: arrival order, on chips where it varies. True: a ring,
    whose order depends on an element's place in the buffer. "strict": one fold.

    Args:
        x: `[ranks, ...]`.
        device: the chip, its level and its `hccl` option.
        key: names the run. Needed only if the ranks are added as they arrive.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float16([[2048] * 3, [1] * 3, [1] * 3])  # 2048 + 1 rounds to 2048.
        >>> print(jnpu.ops.all_reduce(x, device=jnpu.Device("ascend910b", hccl=True)).tolist())
        [2048.0, 2050.0, 2048.0]
    """
    return call_op(all_reduce_rows, device, key, x)


def reduce_scatter(x: ArrayLike, *, device: Device, key: Key | None = None) -> Array:
    """`all_reduce`, with the result dealt out to the ranks as `[ranks, n / ranks, ...]`.

    Args:
        x: `[ranks, n, ...]`.
        device, key: as for `all_reduce`.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float32([[1, 2], [10, 20]])
        >>> print(jnpu.ops.reduce_scatter(x, device=jnpu.Device("ascend950")).tolist())
        [[11.0], [22.0]]
    """
    return call_op(reduce_scatter_rows, device, key, x)
