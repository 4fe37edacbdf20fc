"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._dtypes import F32, I32
from ..._errors import DtypeError
from ..._order.windows import Window, dilated
from ...ops._conv import Conv, Groups, convolve
from ...ops._pool import window_sums
from ...ops._scatter import Scatter, scatter_rows
from .reductions import total
from .table import Call, aten, each_axis, rule

Ints = Sequence[int]


def _as_ordinary(w: Array, groups: int) -> Array:
    """A transposed convolution's `w[C, O / groups, ...]` as an ordinary one's `[O, C / groups]`."""
    channels, outputs, *window = w.shape
    by_group = w.reshape(groups, channels // groups, outputs, *window).swapaxes(1, 2)
    return jnp.flip(by_group.reshape(-1, channels // groups, *window), range(2, w.ndim))


@rule(aten.convolution.default)
def convolution(
    call: Call,
    x: Array,
    w: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    if x.dtype != w.dtype:
        raise DtypeError(f"The input is {x.dtype} but the weight is {w.dtype}. Cast one of them.")
    geometry = (each_axis(each, x.ndim - 2) for each in (stride, padding, dilation, output_padding))
    windows = []
    for size, step, pad, gap, extra in zip(w.shape[2:], *geometry):
        if transposed:
            before = dilated(size, gap) - 1 - pad
            windows.append(Window(size, 1, (before, before + extra), step, gap))
        else:
            windows.append(Window(size, step, (pad, pad), dilation=gap))
    w = _as_ordinary(w, groups) if transposed else w
    channels_last = jnp.moveaxis(x, 1, -1), jnp.moveaxis(w, (0, 1), (-1, -2))
    op = Conv("conv", tuple(windows), x.dtype)
    return jnp.moveaxis(convolve(call.context, op, *channels_last, bias, Groups(groups)), -1, 1)


@rule(aten.convolution_backward.default, typed_by_torch=False)
def convolution_backward(
    call: Call, cotangent: Array, x: Array, w: Array, bias_shape: Any, *rest: Any
) -> tuple[Array | None, ...]:
    *geometry, (wants_x, wants_w, wants_bias) = rest
    of_x = of_w = of_bias = None
    if wants_x:
        (of_x,) = jax.vjp(lambda x: convolution(call, x, w, None, *geometry), x)[1](cotangent)
    if wants_w:
        (of_w,) = jax.vjp(lambda w: convolution(call, x, w, None, *geometry), w)[1](cotangent)
    if wants_bias:
        of_bias = total(call, cotangent, [0, *range(2, x.ndim)]).ravel().astype(w.dtype)
    return of_x, of_w, of_bias


def _average_pool(
    call: Call,
    x: Array,
    shape: Ints,
    rank: int,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """Pools the last `rank` axes, to the result's `shape`."""
    geometry = (each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
    windows = []
    divisors = np.ones((), F32)
    for length, places, size, step, pad in zip(x.shape[-rank:], shape[-rank:], *geometry):
        overhang = (places - 1) * step + size - length - pad
        windows.append(Window(size, step, (pad, max(pad, overhang))))
        starts = np.arange(places) * step - pad
        low, high = (-pad, length + pad) if count_include_pad else (0, length)
        counts = np.minimum(starts + size, high) - np.maximum(starts, low)
        divisors = np.multiply.outer(divisors, counts.astype(F32))
    sums = window_sums(call.context, x, windows)
    return (sums / (divisor_override or divisors)).astype(x.dtype)


def _add_average_pools(rank: int) -> None:
    @rule(getattr(aten, f"avg_pool{rank}d").default)
    def avg_pool(call: Call, x: Array, *options: Any) -> Array:
        return _average_pool(call, x, call.shape, rank, *options)

    @rule(getattr(aten, f"avg_pool{rank}d_backward").default)
    def avg_pool_backward(call: Call, cotangent: Array, x: Array, *options: Any) -> Array:
        def pool(x: Array) -> Array:
            return _average_pool(call, x, cotangent.shape, rank, *options)

        return jax.vjp(pool, x)[1](cotangent)[0]


def _add_max_pool_gradients(rank: int) -> None:
    def to_the_winners(call: Call, cotangent: Array, x: Array, winners: Array) -> Array:
        """Overlapping windows add in index order."""
        planes = x.shape[:-rank]
        places = math.prod(cotangent.shape[-rank:])
        zeros = jnp.zeros((*planes, math.prod(x.shape[-rank:]), 1), x.dtype)
        targets = winners.astype(I32).reshape(*planes, places)
        updates = cotangent.reshape(*planes, places, 1)
        return scatter_rows(call.context, Scatter("max_pool_backward"), zeros, targets, updates)

    fixed = getattr(aten, f"max_pool{rank}d_with_indices_backward")
    adaptive = getattr(aten, f"adaptive_max_pool{rank}d_backward")

    @rule(fixed.default, adaptive.default)
    def max_pool_backward(call: Call, cotangent: Array, x: Array, *rest: Any) -> Array:
        return to_the_winners(call, cotangent, x, rest[-1])


for _rank in (2, 3):
    _add_average_pools(_rank)
    _add_max_pool_gradients(_rank)
