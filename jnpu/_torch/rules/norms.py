"""Layer norm and batch norm, each one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ... import ops
from ..._dtypes import F32
from ..._errors import ArgumentError
from ..._plan.reductions import norm_stages
from ...ops import _batch_norm
from ...ops._sum import sum_over
from .reductions import total
from .table import Call, aten, rule, wide


def _as_rows(x: Array, normalised: Sequence[int]) -> Array:
    return x.reshape(*x.shape[: x.ndim - len(normalised)], math.prod(normalised))


def _row_mean(call: Call, x: Array) -> Array:
    return ops.mean(x, -1, keepdims=True, out_dtype=F32, device=call.device)


@rule(aten.native_layer_norm.default)
def layer_norm(
    call: Call, x: Array, shape: Sequence[int], gamma: Array | None, beta: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    """Only the backward pass reads the two statistics."""
    rows = _as_rows(x, shape)
    gamma, beta = (None if each is None else each.ravel() for each in (gamma, beta))
    width = rows.shape[-1]
    order = norm_stages(call.device, width, centres=True)[0].order

    def statistic(terms: Array) -> Array:
        return sum_over(call.context, terms, [-1], "norm_statistics", F32, order) * (
            1 / max(width, 1)
        )

    centre = statistic(rows)
    centred = wide(rows) - centre
    scale = 1 / lax.sqrt(statistic(centred * centred) + eps)
    return ops.layer_norm(rows, gamma, beta, eps=eps, device=call.device), centre, scale


def _wanted(mask: Sequence[bool], *gradients: Any) -> tuple[Array | None, ...]:
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask))


@rule(aten.native_layer_norm_backward.default, typed_by_torch=False)
def layer_norm_backward(
    call: Call,
    cotangent: Array,
    x: Array,
    shape: Sequence[int],
    centre: Array,
    scale: Array,
    gamma: Array | None,
    beta: Array | None,
    mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    count = math.prod(x.shape[: x.ndim - len(shape)])
    cotangent = wide(cotangent).reshape(count, math.prod(shape))
    scale = wide(scale).reshape(count, 1)
    unit = (wide(x).reshape(cotangent.shape) - wide(centre).reshape(count, 1)) * scale
    of_unit = cotangent if gamma is None else cotangent * wide(gamma).ravel()
    of_x = (of_unit - _row_mean(call, of_unit) - unit * _row_mean(call, of_unit * unit)) * scale

    def summed(terms: Array, parameter: Array | None) -> Array | None:
        if parameter is None:
            return None
        return total(call, terms, 0).reshape(parameter.shape).astype(parameter.dtype)

    of_x = of_x.reshape(x.shape).astype(x.dtype)
    return _wanted(mask, of_x, summed(cotangent * unit, gamma), summed(cotangent, beta))


@rule(aten._native_batch_norm_legit_functional.default, typed_by_torch=False)
def batch_norm(
    call: Call,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array | None, ...]:
    """The result, the mean and the scale that it used, and the running statistics afterwards."""
    context = call.context
    if training:
        statistics = _batch_norm.batch_statistics(context, x)
    elif running_mean is None or running_variance is None:
        raise ArgumentError("batch_norm needs running statistics unless it is training.")
    else:
        statistics = _batch_norm.Statistics(wide(running_mean), wide(running_variance))

    def updated(running: Array | None, new: Array) -> Array | None:
        if running is None or not training:
            return None
        return (wide(running) * (1 - momentum) + new * momentum).astype(running.dtype)

    count = x.shape[0] * math.prod(x.shape[2:])
    unbiased = statistics.variance * (count / max(count - 1, 1))
    return (
        _batch_norm.normalise(context, x, statistics, gamma, beta, eps),
        statistics.mean,
        _batch_norm.inverse_deviation(context, statistics.variance, eps),
        updated(running_mean, statistics.mean),
        updated(running_variance, unbiased),
    )


@rule(aten.native_batch_norm_backward.default, typed_by_torch=False)
def batch_norm_backward(
    call: Call,
    cotangent: Array,
    x: Array,
    gamma: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    mean: Array,
    scale: Array,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    def lined_up(values: Array) -> Array:
        return _batch_norm.per_channel(call.context, values, x)

    cotangent = wide(cotangent)
    unit = (wide(x) - lined_up(mean)) * lined_up(scale)
    of_beta = _batch_norm.channel_sums(call.context, cotangent)
    of_gamma = _batch_norm.channel_sums(call.context, cotangent * unit)
    if training:
        count = x.shape[0] * math.prod(x.shape[2:])
        cotangent = cotangent - lined_up(of_beta / count) - unit * lined_up(of_gamma / count)
    of_x = cotangent * lined_up(scale if gamma is None else scale * wide(gamma))
    dtype = jnp.result_type(x if gamma is None else gamma)
    return _wanted(mask, of_x.astype(x.dtype), of_gamma.astype(dtype), of_beta.astype(dtype))
