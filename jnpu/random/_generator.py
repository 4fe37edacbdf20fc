"""torch_npu's generator as an immutable value."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._chips.device import Device, checked_device
from .._dtypes import F16, F32, U32
from .._errors import ArgumentError
from .._source import located
from ..ops._call import with_rank
from ..ops._elementwise import cast, compute
from ..ops._primitive import Launch, broadcast
from . import _formulas, _ops
from ._streams import strided_pieces
from ._words import advanced, as_int, join, offset_words, uint32_pair

_LEGACY_STEP = 12


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Generator:
    """What `torch.manual_seed(seed)` leaves behind on an NPU. Each draw returns `(values, next generator)`.

    It is a pytree, so it can be a `scan` carry. The 950 family draws from the strided stream, which
    GPUs share; earlier chips draw from the linear one.

    Args:
        seed, offset: 64-bit integers or uint32 pairs. The offset is a multiple of 4.
        mode: the random mode of the 950 family: 1 (PyTorch-aligned, which torch_npu selects) or 0
            (legacy, the numbers of Atlas A2 and A3). Earlier chips ignore it.
    """

    seed_words: Any
    offset_words: Any
    mode: int

    def __init__(self, seed: Any, offset: Any = 0, *, mode: int = 1) -> None:
        if mode not in (0, 1):
            raise ArgumentError(
                f"mode={mode!r} is not defined. Use 1 (PyTorch-aligned) or 0 (legacy)."
            )
        vars(self).update(
            seed_words=uint32_pair(seed, "seed"), offset_words=offset_words(offset), mode=mode
        )

    def tree_flatten(self) -> tuple[tuple[Any, Any], int]:
        return (self.seed_words, self.offset_words), self.mode

    @classmethod
    def tree_unflatten(cls, mode: int, words: Any) -> Generator:
        generator = object.__new__(cls)
        vars(generator).update(seed_words=words[0], offset_words=words[1], mode=mode)
        return generator

    @property
    def seed(self) -> int:
        return as_int(self.seed_words)

    @property
    def offset(self) -> int:
        return as_int(self.offset_words)

    def __repr__(self) -> str:
        known = all(
            np.shape(w) == (2,) and not isinstance(w, jax.core.Tracer)
            for w in self.tree_flatten()[0]
        )
        return f"Generator({f'{self.seed}, offset={self.offset}' if known else '...'}, mode={self.mode})"

    def rand(
        self, shape: _ops.Shape, *, device: Device, dtype: Any = "float32"
    ) -> tuple[Array, Generator]:
        """`torch.rand`."""
        return self.uniform(shape, device=device, dtype=dtype)

    def randn(
        self, shape: _ops.Shape, *, device: Device, dtype: Any = "float32"
    ) -> tuple[Array, Generator]:
        """`torch.randn`."""
        return self.normal(shape, device=device, dtype=dtype)

    @located()
    def uniform(
        self,
        shape: _ops.Shape,
        low: Any = 0.0,
        high: Any = 1.0,
        *,
        device: Device,
        dtype: Any = "float32",
    ) -> tuple[Array, Generator]:
        """`Tensor.uniform_(low, high)`."""
        low, high = _ops.float32(low, "low"), _ops.float32(high, "high")
        if _known(low, high) and np.any(np.asarray(low) > np.asarray(high)):
            raise ArgumentError(f"low={low} must not be above high={high}.")
        return self._draw(_uniform, low, high, _ops.checked_shape(shape), device, dtype)

    @located()
    def normal(
        self,
        shape: _ops.Shape,
        mean: Any = 0.0,
        std: Any = 1.0,
        *,
        device: Device,
        dtype: Any = "float32",
    ) -> tuple[Array, Generator]:
        """`Tensor.normal_(mean, std)`, or `torch.normal` if either is a float32 array that broadcasts to `shape`."""
        shape = _ops.checked_shape(shape)
        mean, std = (
            _ops.float32(mean, "mean", np.size(mean)),
            _ops.float32(std, "std", np.size(std)),
        )
        if broadcast(mean.shape, std.shape, shape) != shape:
            raise ArgumentError(
                f"mean {mean.shape} and std {std.shape} must broadcast to the shape {shape}."
            )
        if _known(std) and np.any(np.asarray(std) < 0):
            raise ArgumentError("std must not be negative.")
        return self._draw(_normal, mean, std, shape, device, dtype)

    def _draw(
        self, method: Any, first: Any, second: Any, shape: Any, device: Device, dtype: Any
    ) -> tuple[Array, Generator]:
        path: str = checked_device(device).soc.random.torch
        path = "legacy" if path == "aligned" and self.mode == 0 else path
        parameters = _ops.unless_standard(first, second) if path == "aligned" else (first, second)
        return _draw(self, *parameters, device, path, method, shape, _ops.checked_dtype(dtype))


def _known(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _draw(
    g: Generator,
    first: Any,
    second: Any,
    device: Device,
    path: str,
    method: Any,
    shape: Any,
    dtype: np.dtype,
) -> tuple[Array, Generator]:
    # The linear ops take the offset as the high half of their counter, undivided.
    position = g.offset_words if path == "aligned" else join(np.zeros(2, U32), g.offset_words)
    values, drawn = method(
        Launch(device), path, g.seed_words, position, first, second, shape=shape, dtype=dtype
    )
    step = strided_pieces(drawn, dtype)[1] if path == "aligned" else _LEGACY_STEP
    return values, Generator.tree_unflatten(g.mode, (g.seed_words, advanced(g.offset_words, step)))


def _uniform(
    launch: Launch,
    path: str,
    seed: Array,
    position: Array,
    low: Array,
    high: Array,
    *,
    shape: Any,
    dtype: np.dtype,
) -> tuple[Array, int]:
    if path == "composed":
        x = _formulas.linear_uniform(
            launch, seed, position, shape=shape, dtype=F16 if dtype == F16 else F32
        )
        span = compute(launch, "sub", high.reshape(()), low.reshape(()))
        return cast(launch, _formulas.scale_and_shift(launch, x, span, low), dtype), math.prod(
            shape
        )
    op = _formulas.strided_uniform if path == "aligned" else _formulas.uniform_v3
    return op(launch, seed, position, low, high, shape=shape, dtype=dtype), math.prod(shape)


def _normal(
    launch: Launch,
    path: str,
    seed: Array,
    position: Array,
    mean: Any,
    std: Any,
    *,
    shape: Any,
    dtype: np.dtype,
) -> tuple[Array, int]:
    def full(parameter: Array) -> Array:
        return jnp.broadcast_to(parameter, shape) if parameter.ndim else parameter

    if path != "aligned":
        z = _formulas.linear_normal(launch, seed, position, shape=shape, dtype=dtype)
        return _formulas.scale_and_shift(launch, z, full(std), full(mean)), math.prod(shape)
    if mean is None or not (mean.ndim or std.ndim):
        return _formulas.strided_normal(
            launch, seed, position, mean, std, shape=shape, dtype=dtype
        ), math.prod(shape)
    # StatelessNormal reads one mean and one deviation; arrays are applied by separate ops.
    drawn = mean.shape if mean.ndim and std.ndim else shape
    inner = jnp.zeros((), F32), jnp.ones((), F32) if std.ndim else std
    values = with_rank(
        _formulas.strided_normal(launch, seed, position, *inner, shape=drawn, dtype=dtype),
        len(shape),
    )
    if std.ndim:
        values = compute(launch, "mul", values, cast(launch, full(std), dtype))
    values = compute(launch, "add", values, cast(launch, jnp.broadcast_to(mean, shape), dtype))
    return values, math.prod(drawn)
