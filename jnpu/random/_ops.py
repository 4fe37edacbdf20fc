"""The stateless random operators. No value depends on the chip, its cores or its tiling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._chips.device import Device
from .._dtypes import F32, F64, FLOATS, U32, Spec, as_dtype, as_operand
from .._errors import ArgumentError, DtypeError, whole_number
from .._source import located
from ..ops._call import launch_op
from ._formulas import (
    bernoulli,
    dropout_mask,
    linear_normal,
    linear_uniform,
    normal_v3,
    strided_normal,
    strided_uniform,
    uniform_v3,
)
from ._streams import H20_MULTIPROCESSORS
from ._words import counter_words, offset_words, uint32_pair

Shape = int | Sequence[int]
_MAX_RANK = 8


def checked_shape(shape: Any) -> tuple[Any, ...]:
    if isinstance(shape, jax.core.Tracer):
        raise ArgumentError("shape must be known while tracing. Under jit, make it static.")
    sizes = (
        tuple(shape)
        if isinstance(shape, list | tuple) or getattr(shape, "ndim", None)
        else (shape,)
    )
    if len(sizes) > _MAX_RANK:
        raise ArgumentError(f"shape={sizes} has rank {len(sizes)}, but the limit is {_MAX_RANK}.")
    return tuple(
        n if jax.export.is_symbolic_dim(n) else whole_number("a size in shape", n, least=0)
        for n in sizes
    )


def checked_dtype(dtype: Any) -> np.dtype:
    if as_dtype(dtype) not in FLOATS:
        raise DtypeError(
            f"The random ops give float32, float16 or bfloat16, not {as_dtype(dtype)}."
        )
    return as_dtype(dtype)


def float32(value: Any, name: str, count: int = 1) -> Any:
    """A parameter that holds one value, or `count` of them. Python numbers are rounded to float32."""
    if isinstance(value, int | float | list | tuple):
        value = (
            as_operand(value).astype(F32)
            if isinstance(value, list | tuple)
            else np.asarray(value, F32)
        )
    if getattr(value, "weak_type", False):
        value = value.astype(F32)
    if getattr(value, "dtype", None) != F32:
        raise DtypeError(
            f"{name} must be float32, not {getattr(value, 'dtype', type(value).__name__)}. Cast it."
        )
    if value.size not in (1, count):
        wanted = "one element" + f" or {count}, as many as the output; it is not broadcast" * (
            count != 1
        )
        raise ArgumentError(f"{name} is {Spec.of(value)}, but must hold {wanted}.")
    return value


def _check_philox(alg: Any) -> None:
    if isinstance(alg, jax.core.Tracer) or np.size(alg) != 1 or np.ravel(alg)[0] not in (1, 3):
        raise ArgumentError(
            f"alg={alg!r} is not supported. Only Philox is: use 1, or 3 for auto-select."
        )


def _launch(
    body: Callable[..., Array],
    device: Device,
    shape: Any,
    dtype: Any,
    *operands: Any,
    **options: Any,
) -> Array:
    return launch_op(
        body,
        device,
        None,
        *operands,
        shape=checked_shape(shape),
        dtype=checked_dtype(dtype),
        **options,
    )


def unless_standard(first: Any, second: Any) -> tuple[Any, Any]:
    """None for parameters that are known to be 0 and 1: the exact multiply-add costs as much as the draw."""
    known = not any(isinstance(p, jax.core.Tracer) or p.ndim for p in (first, second))
    return (
        (None, None)
        if known and float(second) == 1 and np.asarray(first).view(U32) == 0
        else (first, second)
    )


@located()
def stateless_random_normal_v2(
    shape: Shape, key: Any, counter: Any, *, device: Device, alg: int = 1, dtype: Any = "float32"
) -> Array:
    """Standard normals from the linear stream, by Box-Muller in float32 with the sine first.

    Element `i` uses Philox block `counter + i // 4`, so a short draw is a prefix of a long one. Chips
    before the 950 run this op on the AI CPU.

    Args:
        key: a 64-bit integer, or a `uint32_pair`.
        counter: `[low, high]`, two 64-bit integers; or a uint32 array of their four words.
        alg: 1 (Philox), or 3 (auto-select, which is Philox).
    """
    _check_philox(alg)
    return _launch(
        linear_normal, device, shape, dtype, uint32_pair(key, "key"), counter_words(counter)
    )


@located()
def stateless_random_normal_v3(
    shape: Shape,
    key: Any,
    counter: Any,
    mean: Any,
    stdev: Any,
    *,
    device: Device,
    dtype: Any = "float32",
) -> Array:
    """`stateless_random_normal_v2` times `stdev` plus `mean`, with every step rounded to `dtype`.

    `mean` and `stdev` are float32 and hold one element or as many as the output; they do not broadcast.
    """
    size = math.prod(checked_shape(shape))
    if size == 0:
        raise ArgumentError(f"stateless_random_normal_v3 refuses the empty shape {shape}.")
    parameters = float32(mean, "mean", size), float32(stdev, "stdev", size)
    return _launch(
        normal_v3,
        device,
        shape,
        dtype,
        uint32_pair(key, "key"),
        counter_words(counter),
        *parameters,
    )


@located()
def stateless_random_uniform_v2(
    shape: Shape, key: Any, counter: Any, *, device: Device, alg: int = 1, dtype: Any = "float32"
) -> Array:
    """Uniforms in [0, 1) from the low mantissa bits of the linear stream: the same bits as TensorFlow's."""
    _check_philox(alg)
    return _launch(
        linear_uniform, device, shape, dtype, uint32_pair(key, "key"), counter_words(counter)
    )


@located()
def stateless_random_uniform_v3(
    shape: Shape,
    key: Any,
    counter: Any,
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    device: Device,
    dtype: Any = "float32",
    mode: int = 0,
) -> Array:
    """Scales V2's `x`, unfused: mode 0 is `x * (high - low) + low`; mode 1, `x * high - (x * low - low)`.

    Rounding can give `high` itself.
    """
    if mode not in (0, 1):
        raise ArgumentError(f"mode={mode!r} is not defined. Use 0 (uniform_) or 1 (random_).")
    bounds = float32(low, "low"), float32(high, "high")
    return _launch(
        uniform_v3,
        device,
        shape,
        dtype,
        uint32_pair(key, "key"),
        counter_words(counter),
        *bounds,
        mode=mode,
    )


@located()
def stateless_uniform(
    shape: Shape,
    seed: Any,
    offset: Any,
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    device: Device,
    dtype: Any = "float32",
    sm_count: int = H20_MULTIPROCESSORS,
) -> Array:
    """Uniforms in [low, high) from the strided stream: what PyTorch's CUDA kernel gives on an H20.

    The multiply-add is fused, which is assumed. `offset` must be a multiple of 4.
    The chip always acts as a GPU with 78 multiprocessors; another `sm_count` shows what that GPU gives.
    """
    low, high = (
        x.astype(F32) if hasattr(x, "dtype") and x.dtype == F64 else x for x in (low, high)
    )
    operands = (
        uint32_pair(seed, "seed"),
        offset_words(offset),
        *unless_standard(float32(low, "low"), float32(high, "high")),
    )
    return _launch(strided_uniform, device, shape, dtype, *operands, sm_count=sm_count)


@located()
def stateless_normal(
    shape: Shape,
    seed: Any,
    offset: Any,
    mean: Any = 0.0,
    stdev: Any = 1.0,
    *,
    device: Device,
    dtype: Any = "float32",
    sm_count: int = H20_MULTIPROCESSORS,
) -> Array:
    """Normals from the stream of `stateless_uniform`, scaled in float32 and rounded to `dtype` once."""
    operands = (
        uint32_pair(seed, "seed"),
        offset_words(offset),
        *unless_standard(float32(mean, "mean"), float32(stdev, "stdev")),
    )
    return _launch(strided_normal, device, shape, dtype, *operands, sm_count=sm_count)


@located()
def stateless_bernoulli(
    shape: Shape, seed: Any, offset: Any, prob: Any, *, device: Device, dtype: Any = "bool"
) -> Array:
    """1 with probability `prob`, which holds one element or as many as the output."""
    shape = checked_shape(shape)
    operands = (
        uint32_pair(seed, "seed"),
        offset_words(offset),
        float32(prob, "prob", math.prod(shape)),
    )
    return launch_op(bernoulli, device, None, *operands, shape=shape, dtype=as_dtype(dtype))


@located()
def stateless_dropout_gen_mask(
    shape: Shape, seed: Any, offset: Any, keep_prob: Any, *, device: Device
) -> Array:
    """A dropout mask as uint8, one bit for each element and the least significant first.

    Its length is rounded up to 16 bytes; the chip leaves that padding unwritten, and here it is zero.
    `offset` is the counter `[low, high]`, or its high half alone.
    """
    size = math.prod(checked_shape(shape))
    if size == 0:
        raise ArgumentError(f"stateless_dropout_gen_mask refuses the empty shape {shape}.")
    operands = (
        uint32_pair(seed, "seed"),
        counter_words(offset, "offset", lone="high"),
        float32(keep_prob, "keep_prob"),
    )
    return launch_op(dropout_mask, device, None, *operands, size=size)
