"""The stateless random operators. No value depends on the chip, its cores or its tiling."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._chips.device import Device
from .._dtypes import F32, F64, Spec, as_dtype
from .._errors import ArgumentError
from .._source import located
from ..ops._call import call_op
from . import _formulas
from ._arguments import Shape, check_philox, checked_output, checked_shape, float32, unless_standard
from ._strides import H20, Gpu
from ._words import counter_words, offset_words, uint32_pair

Counter = ArrayLike | Sequence[ArrayLike]


def _linear_position(key: ArrayLike, counter: Counter) -> tuple[Any, Any]:
    return uint32_pair(key, "key"), counter_words(counter)


def _strided_position(seed: ArrayLike, offset: ArrayLike) -> tuple[Any, Any]:
    return uint32_pair(seed, "seed"), offset_words(offset)


@located()
def stateless_random_normal_v2(
    shape: Shape,
    key: ArrayLike,
    counter: Counter,
    *,
    device: Device,
    alg: int = 1,
    dtype: DTypeLike = "float32",
) -> Array:
    """Standard normals from the linear stream, by Box-Muller in float32 with the sine first.

    Element `i` uses Philox block `counter + i // 4`, so a short draw is a prefix of a long one.

    Args:
        shape: of the result.
        key: a 64-bit integer, or a `uint32_pair`.
        counter: `[low, high]`, two 64-bit integers; or a uint32 array of their four words.
        device: chips before the 950 run this op on the AI CPU.
        alg: 1 (Philox), or 3 (auto-select, which is Philox).
        dtype: float32, float16 or bfloat16.

    Example:
        >>> from jnpu import Device, random
        >>> short, long = (
        ...     random.stateless_random_normal_v2(n, 7, [0, 0], device=Device("950"))
        ...     for n in (3, 9)
        ... )
        >>> short.tolist() == long[:3].tolist()
        True
    """
    check_philox(alg)
    out = checked_output(shape, dtype)
    return call_op(_formulas.linear_normal, device, None, *_linear_position(key, counter), out=out)


@located()
def stateless_random_normal_v3(
    shape: Shape,
    key: ArrayLike,
    counter: Counter,
    mean: ArrayLike,
    stdev: ArrayLike,
    *,
    device: Device,
    dtype: DTypeLike = "float32",
) -> Array:
    """`stateless_random_normal_v2` times `stdev` plus `mean`, with every step rounded to `dtype`.

    Args:
        shape, key, counter, device, dtype: as for `stateless_random_normal_v2`.
        mean, stdev: float32, with one element or as many as the output. They do not broadcast.

    Example:
        >>> from jnpu import Device, random
        >>> print(random.stateless_random_normal_v3(2, 7, 0, [1, 5], 0.0, device=Device("950")))
        [1. 5.]
    """
    out = checked_output(shape, dtype)
    size = math.prod(out.shape)
    if size == 0:
        raise ArgumentError(f"stateless_random_normal_v3 refuses the empty shape {shape}.")
    parameters = float32(mean, "mean", size), float32(stdev, "stdev", size)
    position = _linear_position(key, counter)
    return call_op(_formulas.normal_v3, device, None, *position, *parameters, out=out)


@located()
def stateless_random_uniform_v2(
    shape: Shape,
    key: ArrayLike,
    counter: Counter,
    *,
    device: Device,
    alg: int = 1,
    dtype: DTypeLike = "float32",
) -> Array:
    """Uniforms in [0, 1) from the low bits of the linear stream: the same bits as TensorFlow's.

    Args:
        shape, key, counter, device, alg, dtype: as for `stateless_random_normal_v2`.

    Example:
        >>> from jnpu import Device, random
        >>> x = random.stateless_random_uniform_v2(1, 0, [0, 0], device=Device("910b"))
        >>> f"{x.item():.4f}"
        '0.3118'
    """
    check_philox(alg)
    out = checked_output(shape, dtype)
    return call_op(_formulas.linear_uniform, device, None, *_linear_position(key, counter), out=out)


@located()
def stateless_random_uniform_v3(
    shape: Shape,
    key: ArrayLike,
    counter: Counter,
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    device: Device,
    dtype: DTypeLike = "float32",
    mode: int = 0,
) -> Array:
    """Scales the `x` of `stateless_random_uniform_v2`, unfused. Rounding can give `high` itself.

    Args:
        shape, key, counter, device, dtype: as for `stateless_random_normal_v2`.
        low, high: float32 bounds.
        mode: 0 is `x * (high - low) + low`; 1 is `x * high - (x * low - low)`.

    Example:
        >>> from jnpu import Device, random
        >>> x = random.stateless_random_uniform_v3(1, 0, [0, 0], 10, 20, device=Device("950"))
        >>> f"{x.item():.3f}"
        '13.118'
    """
    if mode not in (0, 1):
        raise ArgumentError(f"mode={mode!r} is not defined. Use 0 (uniform_) or 1 (random_).")
    out = checked_output(shape, dtype)
    operands = *_linear_position(key, counter), float32(low, "low"), float32(high, "high")
    return call_op(_formulas.uniform_v3, device, None, *operands, out=out, mode=mode)


def _bound(value: Any, name: str) -> Any:
    """The op takes its bounds as float64, and rounds them first."""
    is_wide = hasattr(value, "dtype") and value.dtype == F64
    return float32(value.astype(F32) if is_wide else value, name)


@located()
def stateless_uniform(
    shape: Shape,
    seed: ArrayLike,
    offset: ArrayLike,
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    device: Device,
    dtype: DTypeLike = "float32",
    sm_count: int = H20.sm_count,
    threads_per_sm: int = H20.threads_per_sm,
) -> Array:
    """Uniforms in [low, high) from the strided stream: what PyTorch's CUDA kernel gives on an H20.

    The multiply-add is fused, which is assumed.

    Args:
        shape: of the result.
        seed, offset: 64-bit integers or `uint32_pair`s. The offset is a multiple of 4.
        low, high: the bounds.
        device: a chip of the 950 family.
        dtype: float32, float16 or bfloat16.
        sm_count, threads_per_sm: the chip always acts as an H20; others show what that GPU gives.

    Example:
        >>> from jnpu import Device, random
        >>> f"{random.stateless_uniform(1, 0, 0, device=Device('950')).item():.4f}"
        '0.3990'
    """
    options = {"out": checked_output(shape, dtype), "gpu": Gpu.checked(sm_count, threads_per_sm)}
    bounds = unless_standard(_bound(low, "low"), _bound(high, "high"))
    position = _strided_position(seed, offset)
    return call_op(_formulas.strided_uniform, device, None, *position, *bounds, **options)


@located()
def stateless_normal(
    shape: Shape,
    seed: ArrayLike,
    offset: ArrayLike,
    mean: ArrayLike = 0.0,
    stdev: ArrayLike = 1.0,
    *,
    device: Device,
    dtype: DTypeLike = "float32",
    sm_count: int = H20.sm_count,
    threads_per_sm: int = H20.threads_per_sm,
) -> Array:
    """Normals from the strided stream, scaled in float32 and rounded to `dtype` once.

    Args:
        shape, seed, offset, device, dtype, sm_count, threads_per_sm: as for `stateless_uniform`.
        mean, stdev: one float32 each.

    Example:
        >>> from jnpu import Device, random
        >>> f"{random.stateless_normal(1, 0, 0, device=Device('950')).item():.4f}"
        '-0.9247'
    """
    options = {"out": checked_output(shape, dtype), "gpu": Gpu.checked(sm_count, threads_per_sm)}
    parameters = unless_standard(float32(mean, "mean"), float32(stdev, "stdev"))
    position = _strided_position(seed, offset)
    return call_op(_formulas.strided_normal, device, None, *position, *parameters, **options)


@located()
def stateless_bernoulli(
    shape: Shape,
    seed: ArrayLike,
    offset: ArrayLike,
    prob: ArrayLike,
    *,
    device: Device,
    dtype: DTypeLike = "bool",
) -> Array:
    """1 with probability `prob`, and else 0.

    Args:
        shape, seed, offset, device: as for `stateless_uniform`.
        prob: float32, with one element or as many as the output.
        dtype: of the result.

    Example:
        >>> from jnpu import Device, random
        >>> print(random.stateless_bernoulli(2, 7, 0, [0, 1], device=Device("950")))
        [False  True]
    """
    out = Spec(checked_shape(shape), as_dtype(dtype))
    operands = *_strided_position(seed, offset), float32(prob, "prob", math.prod(out.shape))
    return call_op(_formulas.bernoulli, device, None, *operands, out=out)


@located()
def stateless_dropout_gen_mask(
    shape: Shape, seed: ArrayLike, offset: Counter, keep_prob: ArrayLike, *, device: Device
) -> Array:
    """A dropout mask as uint8, one bit for each element and the least significant first.

    Its length is rounded up to 16 bytes; the chip leaves that padding unwritten, and here it is 0.

    Args:
        shape: of the array to be masked.
        seed: a 64-bit integer, or a `uint32_pair`.
        offset: the counter `[low, high]`, or its high half alone.
        keep_prob: the chance that a bit is set.
        device: a chip of the 950 family.

    Example:
        >>> from jnpu import Device, random
        >>> print(random.stateless_dropout_gen_mask(16, 7, 0, 1.0, device=Device("950"))[:3])
        [255 255   0]
    """
    size = math.prod(checked_shape(shape))
    if size == 0:
        raise ArgumentError(f"stateless_dropout_gen_mask refuses the empty shape {shape}.")
    position = uint32_pair(seed, "seed"), counter_words(offset, "offset", lone="high")
    prob = float32(keep_prob, "keep_prob")
    return call_op(_formulas.dropout_mask, device, None, *position, prob, size=size)
