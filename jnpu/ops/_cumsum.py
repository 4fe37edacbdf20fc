"""Prefix sums."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import Spec, is_inexact
from .._order.additions import load_term
from .._order.prefix import prefix_sums
from .._order.row_blocks import in_row_blocks
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import cumsum_stage
from .._plan.routing import route_op
from ._call import call_op, checked_axis
from ._kernels import finish, lie_last, require_modelled, rows_beside, sum_dtype
from ._op import Arrays, Context, Op, Specs


@dataclasses.dataclass(frozen=True)
class Cumsum(Op):
    axis: int
    reverse: bool

    name = "cumsum"
    linear = True

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        require_modelled(x.dtype, integers=True)
        return Signature(Spec(x.shape, sum_dtype(x.dtype)), route_op("cumsum", x.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        (x,) = operands
        if not is_inexact(x.dtype):
            return ()
        return (cumsum_stage(device, x.shape[self.axis], rows_beside(x, self.axis)),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        (x,) = operands
        if not is_inexact(x.dtype):
            return None
        return Claim("cumsum", x.shape[self.axis], lie_last([self.axis]))

    def axes(self, operands: Specs) -> Axes:
        action = Action.OTHER if self.reverse else Action.PREFIX
        return Axes.aligned([len(operands[0].shape)], [self.axis], action)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        (x,) = operands
        if not plan.stages:
            return lax.cumsum(x.astype(plan.output.dtype), self.axis % x.ndim, self.reverse)
        direction = -1 if self.reverse else 1

        def of_rows(rows: Array) -> Array:
            sums = prefix_sums(load_term(rows)[..., ::direction], plan.stages[0].form)
            return finish(plan, sums[..., ::direction])

        rows = jnp.moveaxis(x, self.axis, -1)
        sums = in_row_blocks(of_rows, [rows], Spec(rows.shape, plan.output.dtype), copies=3)
        return jnp.moveaxis(sums, -1, self.axis)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        return self(context, *tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        return Cumsum(self.axis, not self.reverse)(context, cotangent)


def cumsum_along(context: Context, x: Array, *, axis: int, reverse: bool) -> Array:
    return Cumsum(checked_axis(axis, x.ndim), reverse)(context, x)


def cumsum(x: ArrayLike, axis: int = -1, *, device: Device, reverse: bool = False) -> Array:
    """Prefix sums in float32 by Sklansky's parallel scan, each rounded once to the dtype of `x`.

    Below level 3, a long row is scanned in slices when there are few rows. That level 3 stops this
    is jnpu's assumption: the vendor's kernel does not read the level.

    Args:
        x: the terms.
        axis: along which they are added.
        device: the chip and its level.
        reverse: whether to add from the end.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.cumsum(np.float32([1, 2, 3]), device=jnpu.Device("ascend950")))
        [1. 3. 6.]
    """
    return call_op(cumsum_along, device, None, x, axis=axis, reverse=reverse)
