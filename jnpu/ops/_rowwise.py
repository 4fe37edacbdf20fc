"""Softmax and the norms: fused float32 kernels that keep a row on one core and round once."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import F32, F64, Spec
from .._errors import ArgumentError
from .._numerics.elementary import reciprocal
from .._numerics.elementwise import decay, fused
from .._numerics.rounding import round_sum
from .._order.execute import execute, load_term, loaded
from .._order.hints import materialize
from .._plan.plan import Plan, Signature, Stage
from .._plan.reductions import norm_stage, softmax_stage
from .._plan.routing import route_op
from ._call import checked_axis, launch_op
from ._elementwise import cast, compute, elementwise_p, total
from ._primitive import Launch, Op, broadcast
from ._reduce import finish, reduce, require_modelled, rows_beside, scale_by_count

if TYPE_CHECKING:
    import chex


def _check(device: Device, x: Spec, *parameters: Spec, name: str, **_: Any) -> Signature:
    for operand in (x, *parameters):
        require_modelled(operand.dtype)
    return Signature(
        Spec(broadcast(x.shape, *(p.shape for p in parameters)), x.dtype),
        route_op(name, x.dtype, device),
    )


def _softmax_kernel(plan: Plan, x: Array, *, name: str, axis: int) -> Array:
    top = materialize(jnp.max(x, axis, keepdims=True))
    weights = materialize(decay(x, top))
    row_sum = jnp.expand_dims(execute(weights, axis, plan.order, load=loaded), axis)
    if name == "softmax":
        # In float64, a product with the reciprocal rounds to the same float32 as the quotient does.
        return finish(
            plan, round_sum(weights.astype(F64) * materialize(reciprocal(row_sum.astype(F64))))
        )
    shifted = fused("sub", load_term(x), load_term(top))
    return finish(plan, fused("sub", shifted, materialize(fused("log", row_sum))))


def _softmax_stages(device: Device, x: Spec, *, axis: int, **_: Any) -> tuple[Stage, ...]:
    return (softmax_stage(device, x.shape[axis], rows_beside(x, axis)),)


softmax_p = Op(
    "softmax",
    check=_check,
    kernel=_softmax_kernel,
    stages=_softmax_stages,
    mixes=lambda x, axis, **_: [(axis,)],
)


@softmax_p.define_jvp
def _softmax_jvp(
    launch: Launch, result: Array, operands: Any, tangents: Any, *, name: str, axis: int
) -> Array:
    y, dx = cast(launch, result, F32), cast(launch, tangents[0], F32)
    weights = y if name == "softmax" else compute(launch, "exp", y)
    centred = compute(
        launch, "sub", dx, reduce(launch, compute(launch, "mul", dx, weights), [axis])
    )
    return total(
        launch, result, compute(launch, "mul", centred, weights) if name == "softmax" else centred
    )


def _softmax(launch: Launch, x: Array, *, name: str, axis: int) -> Array:
    return softmax_p(launch, x, name=name, axis=checked_axis(axis, x.ndim))


def softmax(x: chex.Array, axis: int = -1, *, device: Device) -> Array:
    """`exp(x - max) / sum`, with a true division. The sum is one fold, then pairs.

    Below level 3, rows of up to 16 terms switch to another order when there are few or very many.
    """
    return launch_op(_softmax, device, None, x, name="softmax", axis=axis)


def log_softmax(x: chex.Array, axis: int = -1, *, device: Device) -> Array:
    """`(x - max) - log(sum)`, with the sum of `softmax`."""
    return launch_op(_softmax, device, None, x, name="log_softmax", axis=axis)


def _norm_kernel(
    plan: Plan, x: Array, gamma: Array, *beta: Array, name: str, eps: float, key: Any
) -> Array:
    def row_mean(terms: Array) -> Array:
        return scale_by_count(execute(terms, -1, plan.order)[..., None], x.shape[-1])

    x = (
        fused("sub", load_term(x), materialize(row_mean(x)))
        if name == "layer_norm"
        else load_term(x)
    )
    variance = row_mean(materialize(fused("mul", x, x)))
    scale = fused("div", 1.0, fused("sqrt", fused("add", variance, eps)))
    y = fused("mul", fused("mul", x, materialize(scale)), load_term(gamma))
    return finish(plan, fused("add", y, load_term(beta[0])) if beta else y)


norm_p = Op(
    "norm",
    check=_check,
    kernel=_norm_kernel,
    stages=lambda device, x, *_, name, **__: (norm_stage(device, x.shape[-1], name),),
    mixes=lambda *specs, **_: [(-1,)] * len(specs),
    may_race=True,  # In its backward pass.
)


@norm_p.define_jvp
def _norm_jvp(
    launch: Launch, result: Array, operands: Any, tangents: Any, *, name: str, eps: float
) -> Array:
    mul, sub = functools.partial(compute, launch, "mul"), functools.partial(compute, launch, "sub")

    def row_mean(terms: Array) -> Array:
        return reduce(launch._replace(key=None), terms, [-1], "mean")

    def centred(terms: Array) -> Array:
        terms = cast(launch, terms, F32)
        return sub(terms, row_mean(terms)) if name == "layer_norm" else terms

    x, gamma = centred(operands[0]), cast(launch, operands[1], F32)
    scale = compute(launch, "rsqrt", compute(launch, "add", row_mean(mul(x, x)), eps))
    unit, terms = mul(x, scale), [None if t is None else cast(launch, t, F32) for t in tangents[2:]]
    if tangents[0] is not None:
        dx = centred(tangents[0])
        terms.append(mul(mul(sub(dx, mul(row_mean(mul(dx, unit)), unit)), scale), gamma))
    if tangents[1] is not None:
        reduction = "rms_norm_backward" if name == "rms_norm" else "sum"
        terms.append(
            elementwise_p(
                launch,
                cast(launch, tangents[1], F32),
                unit,
                name="mul",
                dtype=F32,
                reduction=reduction,
            )
        )
    return cast(launch, total(launch, cast(launch, result, F32), *terms), result.dtype)


def _norm(
    launch: Launch, x: Array, gamma: Array | None, beta: Array | None, *, name: str, eps: float
) -> Array:
    width = x.shape[checked_axis(-1, x.ndim)]
    parameters = [
        jnp.ones(width, x.dtype) if gamma is None else gamma,
        *([] if beta is None else [beta]),
    ]
    if any(p.shape != (width,) for p in parameters):
        given = " and ".join(str(Spec.of(p)) for p in parameters)
        raise ArgumentError(
            f"{name} of {Spec.of(x)} needs parameters of shape ({width},), but got {given}."
        )
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ArgumentError(f"eps={eps!r} must be a number that is not negative.")
    rows = lax.reshape(x, (math.prod(x.shape[:-1]), width))
    result = norm_p(
        launch, rows, *(lax.reshape(p, (1, width)) for p in parameters), name=name, eps=float(eps)
    )
    return lax.reshape(result, x.shape)


def rms_norm(
    x: chex.Array,
    gamma: chex.Array | None = None,
    *,
    device: Device,
    eps: float = 1e-6,
    key: chex.PRNGKey | int | None = None,
) -> Array:
    """`x * (1 / sqrt(mean(x * x) + eps)) * gamma` over the last axis. No level changes it.

    `key` is for the gradient of `gamma`, which races at level 0 on the 910B.
    """
    return launch_op(_norm, device, key, x, gamma, None, name="rms_norm", eps=eps)


def layer_norm(
    x: chex.Array,
    gamma: chex.Array | None = None,
    beta: chex.Array | None = None,
    *,
    device: Device,
    eps: float = 1e-5,
) -> Array:
    """Subtracts the mean of the last axis, scales as `rms_norm` does, and adds `beta`."""
    return launch_op(_norm, device, None, x, gamma, beta, name="layer_norm", eps=eps)
