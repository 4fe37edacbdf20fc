"""torch_npu's generator as an immutable value."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._chips.device import Device, checked_device
from .._dtypes import F16, F32, U32, Spec, as_dtype
from .._errors import ArgumentError
from .._source import located
from ..ops._call import with_rank
from ..ops._elementwise import cast, compute
from ..ops._op import Context, broadcast
from . import _formulas
from ._arguments import Shape, checked_output, checked_shape, float32, known, unless_standard
from ._strides import H20
from ._words import advanced, as_int, join, offset_words, uint32_pair

_LINEAR_STEP = 12

Path = Literal["aligned", "legacy", "composed"]
"""Which ops torch_npu calls: the strided ones, the V3 ones, or the V2 ones and then arithmetic."""

Sampler = Callable[..., tuple[Array, Any]]
"""Gives the values, and how many elements it drew for them, or None if that does not matter."""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Generator:
    """What `torch.manual_seed(seed)` leaves behind. A draw returns its values and the next one.

    It is a pytree, so it can be a `scan` carry. The 950 family draws from the strided stream, which
    GPUs share; earlier chips draw from the linear one.

    Args:
        seed, offset: 64-bit integers or uint32 pairs. The offset is a multiple of 4.
        mode: the random mode of the 950 family: 1 (PyTorch-aligned, which torch_npu selects) or 0
            (legacy, the numbers of Atlas A2 and A3). Earlier chips ignore it.

    Example:
        >>> from jnpu import Device, random
        >>> x, following = random.Generator(0).rand(1, device=Device("ascend910b"))
        >>> print(f"{x.item():.4f}", following)
        0.3118 Generator(0, offset=12, mode=1)
    """

    seed_words: Any
    offset_words: Any
    mode: int

    def __init__(self, seed: ArrayLike, offset: ArrayLike = 0, *, mode: int = 1) -> None:
        if mode not in (0, 1):
            raise ArgumentError(
                f"mode={mode!r} is not defined. Use 1 (PyTorch-aligned) or 0 (legacy)."
            )
        words = uint32_pair(seed, "seed")
        vars(self).update(seed_words=words, offset_words=offset_words(offset), mode=mode)

    def tree_flatten(self) -> tuple[tuple[Any, Any], int]:
        return (self.seed_words, self.offset_words), self.mode

    @classmethod
    def tree_unflatten(cls, mode: int, words: Any) -> Generator:
        generator = object.__new__(cls)  # JAX may pass leaves that `__init__` would refuse.
        vars(generator).update(seed_words=words[0], offset_words=words[1], mode=mode)
        return generator

    @property
    def seed(self) -> int:
        return as_int(self.seed_words)

    @property
    def offset(self) -> int:
        return as_int(self.offset_words)

    def __repr__(self) -> str:
        words = self.seed_words, self.offset_words
        if known(*words) and all(np.shape(pair) == (2,) for pair in words):
            return f"Generator({self.seed}, offset={self.offset}, mode={self.mode})"
        return f"Generator(..., mode={self.mode})"

    def rand(
        self, shape: Shape, *, device: Device, dtype: DTypeLike = "float32"
    ) -> tuple[Array, Generator]:
        """`torch.rand`: `uniform` between 0 and 1."""
        return self.uniform(shape, device=device, dtype=dtype)

    def randn(
        self, shape: Shape, *, device: Device, dtype: DTypeLike = "float32"
    ) -> tuple[Array, Generator]:
        """`torch.randn`: `normal` with mean 0 and deviation 1."""
        return self.normal(shape, device=device, dtype=dtype)

    @located()
    def uniform(
        self,
        shape: Shape,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        *,
        device: Device,
        dtype: DTypeLike = "float32",
    ) -> tuple[Array, Generator]:
        """`Tensor.uniform_(low, high)`.

        Args:
            shape, dtype: of the values.
            low, high: one float32 each.
            device: the chip, which picks the stream.
        """
        bounds = float32(low, "low"), float32(high, "high")
        if known(*bounds) and np.any(np.asarray(bounds[0]) > np.asarray(bounds[1])):
            raise ArgumentError(f"low={low} must not be above high={high}.")
        return self._draw(_uniform, bounds, checked_output(shape, dtype), device)

    @located()
    def normal(
        self,
        shape: Shape,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        *,
        device: Device,
        dtype: DTypeLike = "float32",
    ) -> tuple[Array, Generator]:
        """`Tensor.normal_(mean, std)`, or `torch.normal` if either is an array.

        Args:
            shape, dtype: of the values.
            mean, std: numbers, or float32 arrays that broadcast to `shape`.
            device: the chip, which picks the stream.
        """
        out = checked_output(shape, dtype)
        means = float32(mean, "mean", np.size(mean))
        deviations = float32(std, "std", np.size(std))
        if broadcast(means.shape, deviations.shape, out.shape) != out.shape:
            raise ArgumentError(
                f"mean {means.shape} and std {deviations.shape} must broadcast to the shape "
                f"{out.shape}."
            )
        if known(deviations) and np.any(np.asarray(deviations) < 0):
            raise ArgumentError("std must not be negative.")
        return self._draw(_normal, (means, deviations), out, device)

    @located()
    def bernoulli(
        self, shape: Shape, p: ArrayLike = 0.5, *, device: Device, dtype: DTypeLike = "bool"
    ) -> tuple[Array, Generator]:
        """`Tensor.bernoulli_(p)`. Before the 950 it is assumed to be `rand < p`.

        Args:
            shape, dtype: of the values.
            p: the chance of a 1: one float32, or one for each value.
            device: the chip, which picks the stream.
        """
        out = Spec(checked_shape(shape), as_dtype(dtype))
        chances = float32(p, "p", math.prod(out.shape))
        if known(chances) and not np.all((np.asarray(chances) >= 0) & (np.asarray(chances) <= 1)):
            raise ArgumentError("p must lie between 0 and 1.")
        return _draw(self, (chances,), device, self._path(device), _bernoulli, out)

    def _path(self, device: Device) -> Path:
        path: Path = checked_device(device).soc.random.torch
        return "legacy" if path == "aligned" and self.mode == 0 else path

    def _draw(
        self, sampler: Sampler, parameters: tuple[Any, Any], out: Spec, device: Device
    ) -> tuple[Array, Generator]:
        path = self._path(device)
        if path == "aligned":
            parameters = unless_standard(*parameters)
        return _draw(self, parameters, device, path, sampler, out)


@functools.partial(jax.jit, static_argnames=("path", "sampler", "out"))
def _draw(
    generator: Generator,
    parameters: tuple[Any, ...],
    device: Device,
    path: Path,
    sampler: Sampler,
    out: Spec,
) -> tuple[Array, Generator]:
    seed, offset = generator.seed_words, generator.offset_words
    # The linear ops take the offset as the high half of their counter, undivided.
    position = offset if path == "aligned" else join(np.zeros(2, U32), offset)
    values, drawn = sampler(Context(device), path, seed, position, *parameters, out)
    counts_draws = path == "aligned" and drawn is not None
    step = H20.pieces(drawn, out.dtype)[1] if counts_draws else _LINEAR_STEP
    return values, Generator.tree_unflatten(generator.mode, (seed, advanced(offset, step)))


def _uniform(
    context: Context, path: Path, seed: Array, position: Array, low: Array, high: Array, out: Spec
) -> tuple[Array, int]:
    if path == "aligned":
        values = _formulas.strided_uniform(context, seed, position, low, high, out=out)
    elif path == "legacy":
        values = _formulas.uniform_v3(context, seed, position, low, high, out=out)
    else:
        drawn = Spec(out.shape, F16 if out.dtype == F16 else F32)
        x = _formulas.linear_uniform(context, seed, position, out=drawn)
        span = compute(context, "sub", high.reshape(()), low.reshape(()))
        values = cast(context, _formulas.scale_and_shift(context, x, span, low), out.dtype)
    return values, math.prod(out.shape)


def _normal(
    context: Context, path: Path, seed: Array, position: Array, mean: Any, std: Any, out: Spec
) -> tuple[Array, int]:
    def full(parameter: Array) -> Array:
        return jnp.broadcast_to(parameter, out.shape) if parameter.ndim else parameter

    size = math.prod(out.shape)
    if path != "aligned":
        z = _formulas.linear_normal(context, seed, position, out=out)
        return _formulas.scale_and_shift(context, z, full(std), full(mean)), size
    if mean is None or mean.ndim == std.ndim == 0:
        return _formulas.strided_normal(context, seed, position, mean, std, out=out), size

    # StatelessNormal reads one mean and one deviation; arrays are applied by separate ops.
    drawn = Spec(mean.shape, out.dtype) if mean.ndim and std.ndim else out
    own_std = jnp.ones((), F32) if std.ndim else std
    z = _formulas.strided_normal(context, seed, position, jnp.zeros((), F32), own_std, out=drawn)
    values = with_rank(z, len(out.shape))
    if std.ndim:
        values = compute(context, "mul", values, cast(context, full(std), out.dtype))
    means = cast(context, jnp.broadcast_to(mean, out.shape), out.dtype)
    return compute(context, "add", values, means), math.prod(drawn.shape)


def _bernoulli(
    context: Context, path: Path, seed: Array, position: Array, p: Array, out: Spec
) -> tuple[Array, None]:
    if path == "aligned":
        return _formulas.bernoulli(context, seed, position, p, out=out), None
    fractions = _formulas.linear_uniform(context, seed, position, out=Spec(out.shape, F32))
    chances = p.reshape(out.shape if p.size > 1 else ())
    return (fractions < chances).astype(out.dtype), None
