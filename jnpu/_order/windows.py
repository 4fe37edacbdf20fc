"""Sliding windows as plain data movement, for convolutions and pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
        return dilated(self.size, self.dilation)

    def count(self, length: int) -> int:
        """How many places the window takes along an axis of this length."""
        return max(
            0,
            (dilated(length, self.input_dilation) + sum(self.padding) - self.reach) // self.stride
            + 1,
        )


def dilated(length: int, dilation: int) -> int:
    return max(0, (length - 1) * dilation + 1)


def patches(x: Array, axes: Sequence[int], windows: Sequence[Window], fill: Any = 0) -> Array:
    """Replaces each of `axes` with the window's places, and appends one axis of its elements, row-major."""
    by_axis = dict(zip(axes, windows))
    padding = [
        (*w.padding, w.input_dilation - 1)
        for w in (by_axis.get(i, Window(1)) for i in range(x.ndim))
    ]
    counts = {axis: window.count(x.shape[axis]) for axis, window in by_axis.items()}
    shape = [counts.get(axis, size) for axis, size in enumerate(x.shape)]
    x = lax.pad(x, np.asarray(fill, x.dtype), padding)
    for axis, window in by_axis.items():
        offsets = (
            np.arange(counts[axis])[:, None] * window.stride
            + np.arange(window.size) * window.dilation
        )
        x = jnp.moveaxis(jnp.take(x, offsets.astype(np.int32), axis, mode="clip"), axis + 1, -1)
    return x.reshape(*shape, int(np.prod([window.size for window in windows])))
