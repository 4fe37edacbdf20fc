"""Sliding windows as plain data movement, for convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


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
