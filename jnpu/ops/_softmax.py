"""Softmax: a fused float32 kernel that keeps a row on one core and rounds once."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import F32, F64, Spec
from .._numerics.elementary import reciprocal
from .._numerics.elementwise import decay, fused
from .._numerics.rounding import round_sum
from .._order.additions import load_term, loaded
from .._order.hints import materialize
from .._order.row_blocks import in_row_blocks
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import softmax_stage
from .._plan.routing import route_op
from ._call import call_op, checked_axis
from ._elementwise import add_tangents, cast, compute
from ._kernels import computed_once, finish, lie_last, require_modelled, rows_beside
from ._op import Arrays, Context, Op, Specs
from ._sum import sum_over


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    """Normalises along a negative `axis`.

    Attributes:
        name: "softmax" or "log_softmax".
        in_attention_backward: whether it is part of what a card runs as that one fused kernel.
    """

    name: str
    axis: int
    in_attention_backward: bool = False

    fused_derivative = True
    masked_term = -math.inf

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        require_modelled(x.dtype)
        return Signature(x, route_op(self.name, x.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        (x,) = operands
        return (softmax_stage(device, x.shape[self.axis], rows_beside(x, self.axis)),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        (x,) = operands
        if self.in_attention_backward:
            return Claim("attention_backward", max(x.shape[-2:]))
        return Claim("softmax", x.shape[self.axis], lie_last([self.axis]))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operands[0].shape)], [self.axis], Action.SUM)

    def for_witness(self, operands: Specs) -> tuple[Op, Specs]:
        # There is nothing to cancel, but the order does not depend on the dtype.
        return self, [Spec(operands[0].shape, F32)]

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        (x,) = operands
        if self.axis != -1:
            return self._of_rows(plan, x)
        return in_row_blocks(functools.partial(self._of_rows, plan), [x], plan.output)

    def _of_rows(self, plan: Plan, x: Array) -> Array:
        x = computed_once(x)
        top = materialize(jnp.max(x, self.axis, keepdims=True))
        weights = materialize(decay(x, top))
        row_sum = sum_axis(weights, self.axis, plan.stages[0].form, load=loaded)
        row_sum = jnp.expand_dims(row_sum, self.axis)
        if self.name == "softmax":
            # In float64, a product with the reciprocal rounds to the same float32 as the quotient.
            inverse = materialize(reciprocal(row_sum.astype(F64)))
            return finish(plan, round_sum(weights.astype(F64) * inverse))
        shifted = fused("sub", load_term(x), load_term(top))
        return finish(plan, fused("sub", shifted, materialize(fused("log", row_sum))))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        y = cast(context, result, F32)
        dx = cast(context, tangents[0], F32)
        weights = y if self.name == "softmax" else compute(context, "exp", y)
        weighted_mean = sum_over(context, compute(context, "mul", dx, weights), [self.axis])
        tangent = compute(context, "sub", dx, weighted_mean)
        if self.name == "softmax":
            tangent = compute(context, "mul", tangent, weights)
        return add_tangents(context, result, tangent)


def _softmax(context: Context, x: Array, *, name: str, axis: int) -> Array:
    return Softmax(name, checked_axis(axis, x.ndim))(context, x)


def softmax(x: ArrayLike, axis: int = -1, *, device: Device) -> Array:
    """`exp(x - max) / sum`, with a true division. The sum is one fold, then pairs.

    Below level 3, rows of up to 16 terms switch to another order when there are few or very many.

    Args:
        x: floats.
        axis: along which the results sum to 1.
        device: the chip and its level.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.softmax(np.float32([3, 3, -np.inf]), device=jnpu.Device("ascend950")))
        [0.5 0.5 0. ]
    """
    return call_op(_softmax, device, None, x, name="softmax", axis=axis)


def log_softmax(x: ArrayLike, axis: int = -1, *, device: Device) -> Array:
    """`(x - max) - log(sum)`, with the sum of `softmax`.

    Args:
        x, axis, device: as for `softmax`.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.log_softmax(np.float32([3, 3]), device=jnpu.Device("ascend950")))
        [-0.6931472 -0.6931472]
    """
    return call_op(_softmax, device, None, x, name="log_softmax", axis=axis)
