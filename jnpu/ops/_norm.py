"""RMS norm and layer norm: fused float32 kernels that keep a row on one core and round once."""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F32, Spec
from .._errors import ArgumentError
from .._numerics.elementwise import fused
from .._numerics.rounding import to_float32
from .._numerics.single import square
from .._order.additions import Load, load_term, loaded
from .._order.hints import materialize
from .._order.row_blocks import in_row_blocks
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.reductions import norm_stages
from .._plan.routing import route_op
from ._call import Key, call_op, checked_axis
from ._elementwise import Elementwise, add_tangents, cast, compute
from ._kernels import finish, require_modelled, scale_by_count
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import sum_over


def inverse_root(device: Device, mean_square: Array, centred: bool = False) -> Array:
    """Some chips refine an RMS norm's scale until it is as if rounded once."""
    if device.soc.fused.norm_scale_rounds_once and not centred:
        return fused("rsqrt", mean_square)
    return fused("div", 1.0, fused("sqrt", mean_square))


def checked_eps(eps: object) -> float:
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ArgumentError(f"eps={eps!r} must be a number that is not negative.")
    return float(eps)


@dataclasses.dataclass(frozen=True)
class Norm(Op):
    """Takes `x`, `gamma` and maybe `beta`.

    Attributes:
        name: "rms_norm" or "layer_norm".
        gives_scale: whether the result is each row's float32 scale, and not the row.
    """

    name: str
    eps: float
    gives_scale: bool = False

    fused_derivative = True
    takes_key = True  # For the gradient of gamma.

    @property
    def centres(self) -> bool:
        return self.name == "layer_norm"

    def check(self, device: Device, operands: Specs) -> Signature:
        for operand in operands:
            require_modelled(operand.dtype)
        dtype = operands[0].dtype
        shape = broadcast(*(operand.shape for operand in operands))
        output = Spec((*shape[:-1], 1), F32) if self.gives_scale else Spec(shape, dtype)
        return Signature(output, route_op(self.name, dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        return norm_stages(device, operands[0].shape[-1], self.centres)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim(self.name, operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operand.shape) for operand in operands], [-1])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        if operands[0].dtype == F32:  # It then stores nothing of the rows' size.
            return self._of_rows(plan, *operands)
        return in_row_blocks(functools.partial(self._of_rows, plan), operands, plan.output)

    def _of_rows(self, plan: Plan, stored: Array, gamma: Array, *beta: Array) -> Array:
        def row_mean(terms: Array, stage: Stage, load: Load) -> Array:
            total = sum_axis(terms, -1, stage.form, load=load)
            return scale_by_count(total[..., None], stage.terms)

        mean = materialize(row_mean(stored, plan.stages[0], load_term)) if self.centres else None

        def centred(terms: Array) -> Array:
            """Not flushed: only products read it."""
            return terms if mean is None else terms - mean

        def squared(terms: Array) -> Array:
            """As a `Load`, it need not map 0 to 0: only a rotated sum pads before it loads."""
            return square(centred(to_float32(terms)), flushing=True)

        if stored.dtype == F32:
            variance = row_mean(stored, plan.stages[-1], squared)
        else:  # XLA would store a widened copy anyway.
            variance = row_mean(materialize(squared(stored)), plan.stages[-1], loaded)
        scale = inverse_root(plan.device, fused("add", variance, self.eps), self.centres)
        if self.gives_scale:
            return finish(plan, scale)
        unit = fused("mul", centred(load_term(stored)), materialize(scale))
        y = fused("mul", unit, load_term(gamma))
        if beta:
            y = fused("add", y, load_term(beta[0]))
        return finish(plan, y)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        mul = functools.partial(compute, context, "mul")
        sub = functools.partial(compute, context, "sub")

        def widened(values: Array) -> Array:
            return cast(context, values, F32)

        def row_mean(terms: Array) -> Array:
            return sum_over(context.without_key(), terms, [-1], "mean")

        def centred(terms: Array) -> Array:
            return sub(terms, row_mean(terms)) if self.centres else terms

        x = centred(widened(operands[0]))
        gamma = widened(operands[1])
        scale = compute(context, "rsqrt", compute(context, "add", row_mean(mul(x, x)), self.eps))
        unit = mul(x, scale)

        dx, dgamma, *dbeta = tangents
        terms = [widened(tangent) for tangent in dbeta if tangent is not None]
        if dx is not None:
            dx = centred(widened(dx))
            across_the_row = sub(dx, mul(row_mean(mul(dx, unit)), unit))
            terms.append(mul(mul(across_the_row, scale), gamma))
        if dgamma is not None:
            reduction = "sum" if self.centres else "rms_norm_backward"
            terms.append(
                Elementwise("mul", F32, reduction, fused=True)(context, widened(dgamma), unit)
            )
        return cast(context, add_tangents(context, widened(result), *terms), result.dtype)


def _norm(
    context: Context, x: Array, gamma: Array | None, beta: Array | None, *, name: str, eps: float
) -> Array:
    width = x.shape[checked_axis(-1, x.ndim)]
    parameters = [jnp.ones(width, x.dtype) if gamma is None else gamma]
    if beta is not None:
        parameters.append(beta)
    if any(parameter.shape != (width,) for parameter in parameters):
        given = " and ".join(str(Spec.of(parameter)) for parameter in parameters)
        raise ArgumentError(
            f"{name} of {Spec.of(x)} needs parameters of shape ({width},), but got {given}."
        )
    rows = lax.reshape(x, (math.prod(x.shape[:-1]), width))
    parameters = [lax.reshape(parameter, (1, width)) for parameter in parameters]
    return lax.reshape(Norm(name, checked_eps(eps))(context, rows, *parameters), x.shape)


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    *,
    device: Device,
    eps: float = 1e-6,
    key: Key | None = None,
) -> Array:
    """`x * (1 / sqrt(mean(x * x) + eps)) * gamma` over the last axis. No level changes it.

    Args:
        x: floats.
        gamma: one weight for each element of the last axis; ones by default.
        device: the chip and its level.
        eps: added to the mean square.
        key: names the run, for the gradient of `gamma`, which races at level 0 on the 910B.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.rms_norm(np.float32([2, -2]), device=jnpu.Device("ascend950"), eps=0))
        [ 1. -1.]
    """
    return call_op(_norm, device, key, x, gamma, None, name="rms_norm", eps=eps)


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    device: Device,
    eps: float = 1e-5,
) -> Array:
    """Subtracts the mean of the last axis, scales as `rms_norm` does, and adds `beta`.

    Args:
        x, gamma, device, eps: as for `rms_norm`.
        beta: one value for each element of the last axis.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.layer_norm(np.float32([7, 3]), device=jnpu.Device("ascend950"), eps=0))
        [ 1. -1.]
    """
    return call_op(_norm, device, None, x, gamma, beta, name="layer_norm", eps=eps)
