"""Sliding windows as plain data movement, for convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32
from .._numerics.rounding import bits, from_bits
from .hints import materialize


class Window(NamedTuple):
    """How a window slides along one axis."""

    size: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    input_dilation: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        """From the window's first element to its last."""
        return dilated(self.size, self.dilation)

    def count(self, length: int) -> int:
        """How many places the window takes along an axis of this length."""
        padded = dilated(length, self.input_dilation) + sum(self.padding)
        return max(0, (padded - self.reach) // self.stride + 1)


def dilated(length: int, dilation: int) -> int:
    return max(0, (length - 1) * dilation + 1)


def patches(x: Array, axes: Sequence[int], windows: Sequence[Window], fill: float = 0) -> Array:
    """Replaces each of `axes` with the window's places, and appends one axis of its elements.

    The elements of a window are in row-major order.
    """
    shape = list(x.shape)
    padding = [(0, 0, 0)] * x.ndim
    for axis, window in zip(axes, windows):
        shape[axis] = window.count(x.shape[axis])
        padding[axis] = (*window.padding, window.input_dilation - 1)
    x = lax.pad(x, np.asarray(fill, x.dtype), padding)
    for axis, window in zip(axes, windows):
        corners = np.arange(shape[axis]) * window.stride
        offsets = np.add.outer(corners, np.arange(window.size) * window.dilation)  # [places, size]
        taken = jnp.take(x, offsets.astype(np.int32), axis, mode="clip")
        x = jnp.moveaxis(taken, axis + 1, -1)
    return x.reshape(*shape, math.prod(window.size for window in windows))


def patch_rows(x: Array, windows: Sequence[Window]) -> Array:
    """`x[..., *space, C]` as `[..., places, window * C]`, by one gather of whole channel runs."""
    count = len(windows)
    leading, space, channels = x.shape[: -count - 1], x.shape[-count - 1 : -1], x.shape[-1]
    padding = [(0, 0, 0)] * len(leading)
    padding += [(*window.padding, window.input_dilation - 1) for window in windows]
    # As integers, which XLA moves without widening them.
    patterns = materialize(bits(x))
    padded = materialize(lax.pad(patterns, patterns.dtype.type(0), [*padding, (0, 0, 0)]))

    corners, offsets = np.zeros(1, I32), np.zeros(1, I32)
    for window, length, size in zip(windows, space, padded.shape[len(leading) :]):
        own_corners = np.arange(window.count(length), dtype=I32) * window.stride
        corners = np.add.outer(corners * size, own_corners).ravel()
        offsets = np.add.outer(
            offsets * size, np.arange(window.size, dtype=I32) * window.dilation
        ).ravel()
    shape = (*leading, len(corners), len(offsets) * channels)
    if not padded.size or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    # With the samples as an axis of their own, XLA would gather them innermost and then transpose.
    area = math.prod(padded.shape[len(leading) : -1])
    origins = lax.iota(I32, math.prod(leading)) * area
    places = origins[:, None, None] + jnp.add(corners[:, None], offsets[None])
    taken = jnp.take(padded.reshape(-1, channels), places, 0, mode="clip")
    return from_bits(materialize(taken), x.dtype).reshape(shape)
