"""How each random op turns its draws into results, with every rounding spelled out."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, F32, U8, U32
from .._errors import whole_number
from .._order.order import cdiv
from ..ops._elementwise import cast, compute
from ..ops._primitive import Launch
from ._streams import H20_MULTIPROCESSORS, draw_p, strided_pieces
from ._words import join


def _laid_out(x: Array, like: Array) -> Array:
    """A parameter is read flat, whatever its own shape."""
    return lax.reshape(x, like.shape if x.size == like.size else (1,) * like.ndim)


def linear_uniform(
    launch: Launch,
    key: Array,
    counter: Array,
    *,
    name: str = "stateless_random_uniform_v2",
    **options: Any,
) -> Array:
    return draw_p(launch, key, counter, name=name, form="low bits", layout="linear", **options)


def linear_normal(
    launch: Launch,
    key: Array,
    counter: Array,
    *,
    name: str = "stateless_random_normal_v2",
    **options: Any,
) -> Array:
    return draw_p(
        launch, key, counter, name=name, form="normal of low bits", layout="linear", **options
    )


def scale_and_shift(launch: Launch, x: Array, scale: Array, shift: Array) -> Array:
    """A multiply and an add, each rounded to the dtype of `x`, as are the parameters."""
    scale, shift = (cast(launch, _laid_out(p, x), x.dtype) for p in (scale, shift))
    return compute(launch, "add", compute(launch, "mul", x, scale), shift)


def normal_v3(
    launch: Launch, key: Array, counter: Array, mean: Array, stdev: Array, **options: Any
) -> Array:
    return scale_and_shift(
        launch,
        linear_normal(launch, key, counter, name="stateless_random_normal_v3", **options),
        stdev,
        mean,
    )


def uniform_v3(
    launch: Launch,
    key: Array,
    counter: Array,
    low: Array,
    high: Array,
    *,
    mode: int = 0,
    **options: Any,
) -> Array:
    x = linear_uniform(launch, key, counter, name="stateless_random_uniform_v3", **options)
    x, low, high = (
        cast(launch, x, F32) if x.dtype == BF16 else x,
        _laid_out(low, x),
        _laid_out(high, x),
    )
    if mode == 0:
        return cast(
            launch,
            scale_and_shift(launch, x, compute(launch, "sub", high, low), low),
            options["dtype"],
        )
    upper = compute(launch, "mul", x, cast(launch, high, x.dtype))
    return cast(
        launch,
        compute(launch, "sub", upper, scale_and_shift(launch, x, low, -low)),
        options["dtype"],
    )


def _strided(
    launch: Launch,
    seed: Array,
    offset: Array,
    name: str,
    form: str,
    shape: Any,
    dtype: np.dtype,
    sm_count: int,
) -> Array:
    pieces, _ = strided_pieces(math.prod(shape), dtype, whole_number("sm_count", sm_count, least=1))
    counter = join(offset, np.zeros(2, U32))
    return draw_p(
        launch,
        seed,
        counter,
        name=name,
        form=form,
        layout=(sm_count, tuple(pieces)),
        shape=shape,
        dtype=F32,
    )


def strided_uniform(
    launch: Launch,
    seed: Array,
    offset: Array,
    low: Array | None,
    high: Array | None,
    *,
    shape: Any,
    dtype: np.dtype,
    sm_count: int = H20_MULTIPROCESSORS,
) -> Array:
    u = _strided(launch, seed, offset, "stateless_uniform", "unit", shape, dtype, sm_count)
    if low is None or high is None:
        return jnp.where((values := cast(launch, u, dtype)) == 1, 0, values)
    low, high = (cast(launch, _laid_out(bound, u), dtype) for bound in (low, high))
    span = cast(launch, compute(launch, "sub", high, low), F32)
    values = compute(launch, "fma", u, span, cast(launch, low, F32), dtype=dtype)
    return jnp.where(values == high, low, values)


def strided_normal(
    launch: Launch,
    seed: Array,
    offset: Array,
    mean: Array | None,
    stdev: Array | None,
    *,
    shape: Any,
    dtype: np.dtype,
    sm_count: int = H20_MULTIPROCESSORS,
) -> Array:
    z = _strided(launch, seed, offset, "stateless_normal", "normal of unit", shape, dtype, sm_count)
    if mean is None or stdev is None:
        return compute(launch, "add", z, 0.0, dtype=dtype)
    return compute(launch, "fma", z, _laid_out(stdev, z), _laid_out(mean, z), dtype=dtype)


def bernoulli(
    launch: Launch, seed: Array, offset: Array, prob: Array, *, shape: Any, dtype: np.dtype
) -> Array:
    counter = join(offset, np.zeros(2, U32))
    u = draw_p(
        launch,
        seed,
        counter,
        name="stateless_bernoulli",
        form="unit",
        layout="by block",
        shape=shape,
        dtype=F32,
    )
    return (u <= _laid_out(prob, u)).astype(dtype)


def dropout_mask(launch: Launch, seed: Array, counter: Array, prob: Array, *, size: int) -> Array:
    name, written = "stateless_dropout_gen_mask", cdiv(size, 8)
    u = draw_p(
        launch,
        seed,
        counter,
        name=name,
        form="unit",
        layout="linear",
        shape=(written, 8),
        dtype=F32,
    )
    weights = (1 << np.arange(8, dtype=U8))[None]
    packed = jnp.where(u < _laid_out(prob, u), weights, np.uint8(0)).sum(1, dtype=U8)
    return jnp.pad(packed, (0, 16 * cdiv(size, 128) - written))
