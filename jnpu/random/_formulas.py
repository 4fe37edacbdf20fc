"""How each random op turns its draws into results, with every rounding spelled out."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, F32, U8, U32, Spec
from .._order.order import cdiv
from ..ops._elementwise import cast, compute
from ..ops._op import Context
from ._streams import Counting, Draw, Values
from ._strides import H20, Gpu
from ._words import join


def _laid_out(x: Array, like: Array) -> Array:
    """A parameter is read flat, whatever its own shape."""
    return lax.reshape(x, like.shape if x.size == like.size else (1,) * like.ndim)


def linear_uniform(
    context: Context, key: Array, counter: Array, *, out: Spec, version: str = "v2"
) -> Array:
    name = f"stateless_random_uniform_{version}"
    return Draw(name, Values.LOW_BITS, Counting.WHOLE_COUNTER, *out)(context, key, counter)


def linear_normal(
    context: Context, key: Array, counter: Array, *, out: Spec, version: str = "v2"
) -> Array:
    name = f"stateless_random_normal_{version}"
    op = Draw(name, Values.NORMAL_OF_LOW_BITS, Counting.WHOLE_COUNTER, *out)
    return op(context, key, counter)


def scale_and_shift(context: Context, x: Array, scale: Array, shift: Array) -> Array:
    """A multiply and an add, each rounded to the dtype of `x`, as are the parameters."""
    scale = cast(context, _laid_out(scale, x), x.dtype)
    shift = cast(context, _laid_out(shift, x), x.dtype)
    return compute(context, "add", compute(context, "mul", x, scale), shift)


def normal_v3(
    context: Context, key: Array, counter: Array, mean: Array, stdev: Array, *, out: Spec
) -> Array:
    z = linear_normal(context, key, counter, out=out, version="v3")
    return scale_and_shift(context, z, stdev, mean)


def uniform_v3(
    context: Context,
    key: Array,
    counter: Array,
    low: Array,
    high: Array,
    *,
    out: Spec,
    mode: int = 0,
) -> Array:
    x = linear_uniform(context, key, counter, out=out, version="v3")
    if x.dtype == BF16:
        x = cast(context, x, F32)
    low = _laid_out(low, x)
    high = _laid_out(high, x)
    if mode == 0:
        values = scale_and_shift(context, x, compute(context, "sub", high, low), low)
    else:
        upper = compute(context, "mul", x, cast(context, high, x.dtype))
        values = compute(context, "sub", upper, scale_and_shift(context, x, low, -low))
    return cast(context, values, out.dtype)


def _from_offset(context: Context, op: Draw, seed: Array, offset: Array) -> Array:
    return op(context, seed, join(offset, np.zeros(2, U32)))


def _strided(name: str, values: Values, out: Spec, gpu: Gpu) -> Draw:
    pieces, _ = gpu.pieces(math.prod(out.shape), out.dtype)
    return Draw(name, values, tuple(pieces), out.shape, F32)


def strided_uniform(
    context: Context,
    seed: Array,
    offset: Array,
    low: Array | None,
    high: Array | None,
    *,
    out: Spec,
    gpu: Gpu = H20,
) -> Array:
    """Bounds of None stand for 0 and 1."""
    u = _from_offset(context, _strided("stateless_uniform", Values.UNIT, out, gpu), seed, offset)
    if low is None or high is None:
        values = cast(context, u, out.dtype)
        return jnp.where(values == 1, 0, values)
    low = cast(context, _laid_out(low, u), out.dtype)
    high = cast(context, _laid_out(high, u), out.dtype)
    span = cast(context, compute(context, "sub", high, low), F32)
    values = compute(context, "fma", u, span, cast(context, low, F32), dtype=out.dtype)
    return jnp.where(values == high, low, values)


def strided_normal(
    context: Context,
    seed: Array,
    offset: Array,
    mean: Array | None,
    stdev: Array | None,
    *,
    out: Spec,
    gpu: Gpu = H20,
) -> Array:
    """Parameters of None stand for 0 and 1."""
    op = _strided("stateless_normal", Values.NORMAL_OF_UNIT, out, gpu)
    z = _from_offset(context, op, seed, offset)
    if mean is None or stdev is None:
        return compute(context, "add", z, 0.0, dtype=out.dtype)
    return compute(context, "fma", z, _laid_out(stdev, z), _laid_out(mean, z), dtype=out.dtype)


def bernoulli(context: Context, seed: Array, offset: Array, prob: Array, *, out: Spec) -> Array:
    op = Draw("stateless_bernoulli", Values.UNIT, Counting.HIGH_HALF, out.shape, F32)
    u = _from_offset(context, op, seed, offset)
    return (u <= _laid_out(prob, u)).astype(out.dtype)


def dropout_mask(context: Context, seed: Array, counter: Array, prob: Array, *, size: int) -> Array:
    written = cdiv(size, 8)
    op = Draw("stateless_dropout_gen_mask", Values.UNIT, Counting.WHOLE_COUNTER, (written, 8), F32)
    u = op(context, seed, counter)
    bit_values = (1 << np.arange(8, dtype=U8))[None]
    packed = jnp.where(u < _laid_out(prob, u), bit_values, np.uint8(0)).sum(1, dtype=U8)
    return jnp.pad(packed, (0, 16 * cdiv(size, 128) - written))
