"""Batch norm, as float32 steps that are rounded once at the end."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._chips.device import Device
from .._dtypes import F32, Spec
from .._errors import ArgumentError
from ._call import call_op
from ._elementwise import cast, compute
from ._kernels import require_modelled
from ._op import Context
from ._sum import sum_over


class Statistics(NamedTuple):
    """Float32, one for each channel."""

    mean: Array
    variance: Array


def per_channel(context: Context, values: Array, like: Array) -> Array:
    """`values[C]` in float32, lined up with `like[N, C, ...]`."""
    return cast(context, values, F32).reshape(1, values.size, *[1] * (like.ndim - 2))


def channel_sums(context: Context, terms: Array) -> Array:
    """A channel's terms, in row-major order, are added as one row of a sum."""
    count = terms.shape[0] * math.prod(terms.shape[2:])
    rows = jnp.moveaxis(terms, 1, 0).reshape(terms.shape[1], count)
    return lax.squeeze(sum_over(context, rows, [1], "batch_norm", F32), [1])


def batch_statistics(context: Context, x: Array) -> Statistics:
    count = x.shape[0] * math.prod(x.shape[2:])
    mean = compute(context, "div", channel_sums(context, x), count)
    centred = compute(context, "sub", cast(context, x, F32), per_channel(context, mean, x))
    squares = compute(context, "mul", centred, centred)
    return Statistics(mean, compute(context, "div", channel_sums(context, squares), count))


def inverse_deviation(context: Context, variance: Array, eps: float) -> Array:
    deviation = compute(context, "sqrt", compute(context, "add", cast(context, variance, F32), eps))
    return compute(context, "div", 1.0, deviation)


def normalise(
    context: Context,
    x: Array,
    statistics: Statistics,
    gamma: Array | None,
    beta: Array | None,
    eps: float,
) -> Array:
    scale = inverse_deviation(context, statistics.variance, eps)
    y = cast(context, x, F32)
    for name, values in (("sub", statistics.mean), ("mul", scale), ("mul", gamma), ("add", beta)):
        if values is not None:
            y = compute(context, name, y, per_channel(context, values, x))
    return cast(context, y, x.dtype)


def _batch_norm(context: Context, x: Array, *parameters: Array | None, eps: float) -> Array:
    require_modelled(x.dtype)
    gamma, beta, mean, variance = parameters
    given = [values for values in parameters if values is not None]
    if x.ndim < 2 or any(values.shape != x.shape[1:2] for values in given):
        raise ArgumentError(f"batch_norm of {Spec.of(x)} takes x[N, C, ...] and parameters of [C].")
    if mean is None and variance is None:
        return normalise(context, x, batch_statistics(context, x), gamma, beta, eps)
    if mean is None or variance is None:
        raise ArgumentError("batch_norm takes both mean and variance, or neither.")
    return normalise(context, x, Statistics(mean, variance), gamma, beta, eps)


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    device: Device,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) * (1 / sqrt(variance + eps)) * gamma + beta` in float32, rounded once.

    Without `mean` and `variance` it takes the batch's own, in two passes. Each channel is added as
    one row of `sum`. That order is assumed.

    Args:
        x: `[N, C, ...]`.
        gamma, beta, mean, variance: `[C]`.
        device: the chip and its level.
        eps: is added to the variance.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.batch_norm(np.float16([[1], [5]]), device=jnpu.Device("950")).ravel())
        [-1.  1.]
    """
    return call_op(_batch_norm, device, None, x, gamma, beta, mean, variance, eps=eps)
