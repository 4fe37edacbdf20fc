"""Padding and cutting the axes of arrays, for all executors."""

from jax import Array, lax

from .order import cdiv


def pad_axis(x: Array, axis: int, size: int) -> Array:
    """Appends zeros, which change no sum."""
    if x.shape[axis] == size:
        return x
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis], 0)
    return lax.pad(x, x.dtype.type(0), padding)


def split_axis(x: Array, axis: int, length: int) -> Array:
    """Cuts `axis` into pieces of `length`, the last padded with zeros; the new axis follows it."""
    axis %= x.ndim
    count = cdiv(x.shape[axis], length)
    padded = pad_axis(x, axis, count * length)
    return padded.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :])
