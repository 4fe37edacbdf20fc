"""A residual addition and an RMS norm, as one kernel."""

import dataclasses
import functools
import math

from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F32, Spec
from .._errors import ArgumentError, DtypeError
from .._numerics.elementwise import fused
from .._order.additions import loaded
from .._order.hints import materialize
from .._order.row_blocks import in_row_blocks
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import Route
from .._plan.serving import ROUNDED, UNROUNDED_SQUARES, add_norm_stage
from ._activations import Arithmetic, Pointwise
from ._call import Key, call_op
from ._elementwise import add_tangents
from ._kernels import finish, offered_route, rows_beside, scale_by_count, stored_as
from ._norm import Norm, checked_eps, inverse_root
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast


@dataclasses.dataclass(frozen=True)
class AddRmsNorm(Op):
    """Takes `x1`, `x2` and `gamma`.

    Attributes:
        gives_scale: whether the result is each row's float32 `1 / rms`, and not the row.
    """

    eps: float
    gives_scale: bool = False

    name = "add_rms_norm"
    fused_derivative = True
    takes_key = True  # For the gradient of gamma.

    def check(self, device: Device, operands: Specs) -> Signature:
        dtype = operands[0].dtype
        if any(operand.dtype != dtype for operand in operands):
            raise DtypeError("x1, x2 and gamma must have one dtype. Cast them.")
        shape = broadcast(*(operand.shape for operand in operands))
        output = Spec((*shape[:-1], 1), F32) if self.gives_scale else Spec(shape, dtype)
        return Signature(output, offered_route(self.name, self.name, dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        return (add_norm_stage(device, rows_beside(operands[0], -1), operands[0]),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("rms_norm", operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operand.shape) for operand in operands], [-1])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return in_row_blocks(functools.partial(self._of_rows, plan), operands, plan.output)

    def _of_rows(self, plan: Plan, x1: Array, x2: Array, gamma: Array) -> Array:
        (stage,) = plan.stages
        rounds_twice = plan.device.soc.fused.add_norm_rounds_twice

        def rounded(x: Array) -> Array:
            return stored_as(plan, x, gamma.dtype)

        total = fused("add", x1, x2)
        total = materialize(rounded(total) if stage.variant == ROUNDED else total)
        squares = fused("mul", total, total)
        if rounds_twice:  # That kernel also divides each square, and not their sum.
            squares = scale_by_count(squares, stage.terms)
        mean_square = sum_axis(materialize(squares), -1, stage.form, load=loaded)[..., None]
        if not rounds_twice:
            mean_square = scale_by_count(mean_square, stage.terms)
        scale = materialize(inverse_root(plan.device, fused("add", mean_square, self.eps)))
        if self.gives_scale:
            return finish(plan, scale)

        unit = fused("mul", rounded(total) if stage.variant == UNROUNDED_SQUARES else total, scale)
        return rounded(fused("mul", rounded(unit) if rounds_twice else unit, gamma))

    def jvp(
        self, context: Context, result: Array, operands: Arrays, tangents: Tangents
    ) -> Array | None:
        """As the vendor's, whose backward kernel is that of the RMS norm of the stored sum."""
        if self.gives_scale:
            return None
        x1, x2, gamma = operands
        dx1, dx2, dgamma = tangents
        total = Residual()(context, x1, x2)
        moved = None if dx1 is None and dx2 is None else add_tangents(context, total, dx1, dx2)
        return Norm("rms_norm", self.eps).jvp(context, result, [total, gamma], [moved, dgamma])


@dataclasses.dataclass(frozen=True)
class Residual(Pointwise):
    """The sum that the same kernel stores."""

    name = "add_rms_norm"

    def route(self, device: Device, x: Spec) -> Route:
        return offered_route(self.name, self.name, x.dtype, device)

    def formula(self, plan: Plan, *operands: Array) -> Array:
        return fused("add", *operands)

    def slope(self, do: Arithmetic, position: int, *operands: Array) -> Array:
        return lax.full((1,) * operands[0].ndim, 1, F32)


def add_and_normalise(
    context: Context, x1: Array, x2: Array, gamma: Array, *, eps: float, with_scale: bool = False
) -> tuple[Array, ...]:
    """The norm, the sum and, if asked for, each row's `1 / rms`."""
    if x2 is None or gamma is None or x1.shape != x2.shape or gamma.shape != x1.shape[-1:]:
        raise ArgumentError("add_rms_norm takes x1 and x2 of one shape [..., R], and gamma[R].")
    width = x1.shape[-1]
    rows = [lax.reshape(x, (math.prod(x.shape[:-1]), width)) for x in (x1, x2, gamma)]
    op = AddRmsNorm(checked_eps(eps))
    results = [lax.reshape(op(context, *rows), x1.shape), Residual()(context, x1, x2)]
    if with_scale:
        scale = dataclasses.replace(op, gives_scale=True)(context, *rows)
        results.append(lax.reshape(scale, (*x1.shape[:-1], 1)))
    return tuple(results)


def add_rms_norm(
    x1: ArrayLike,
    x2: ArrayLike,
    gamma: ArrayLike,
    *,
    device: Device,
    eps: float = 1e-6,
    key: Key | None = None,
) -> tuple[Array, ...]:
    """The RMS norm of `x1 + x2`, and that sum. It rounds otherwise than an add and `rms_norm`.

    On the 910B, a bfloat16 row of 2,001 to 12,288 elements changes when there are more rows than
    vector cores, at every level.

    Args:
        x1, x2: floats of one shape and dtype.
        gamma, device, eps, key: as for `rms_norm`.

    Example:
        >>> import jnpu, numpy as np
        >>> x, gamma = np.float32([1, -1]), np.float32([1, 3])
        >>> print(*jnpu.ops.add_rms_norm(x, x, gamma, eps=0, device=jnpu.Device("910b")))
        [ 1. -3.] [ 2. -2.]
    """
    return call_op(add_and_normalise, device, key, x1, x2, gamma, eps=eps)
