"""What a program's constants do as its size changes."""

from typing import Any

import jax
import numpy as np

from .paired import PairedValue, Shape, Sizes


def as_numpy(constant: Any) -> np.ndarray:
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(
        constant.dtype, jax.dtypes.prng_key
    ):
        return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant)


def same_bits(a: Any, b: Any) -> bool:
    """Whether two constants hold the same elements, whatever their shapes."""
    if a is b:
        return True
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    a, b = as_numpy(a), as_numpy(b)
    # Each trace wraps a NumPy array anew. Weights that a function closes over need not be read.
    if a.__array_interface__ == b.__array_interface__:
        return True
    return a.dtype == b.dtype and a.tobytes() == b.tobytes()


def corner(x: np.ndarray, shape: Shape) -> np.ndarray:
    return x[tuple(slice(size) for size in shape)]


def _tiled(value: PairedValue, block: int, shape: Shape) -> np.ndarray:
    """The first `block` items along the growing axis, repeated to `shape`."""
    (axis,) = value.growing
    return as_numpy(value.constants[0]).take(np.arange(shape[axis]) % block, axis)


def _counted(value: PairedValue, run: int, shape: Shape) -> np.ndarray:
    """The position along the growing axis, divided by `run`."""
    (axis,) = value.growing
    positions = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(positions // run, shape).astype(as_numpy(value.constants[0]).dtype)


def repeating_block(value: PairedValue, sizes: Sizes) -> int | None:
    """How many items along its one growing axis a constant repeats: 1, or one sample's share."""
    share = sizes.share(*value.sizes(value.growing[0]))
    for block in (1, share) if share else (1,):
        expected = (_tiled(value, block, shape) for shape in (value.small, value.large))
        if all(map(same_bits, value.constants, expected)):
            return block
    return None


def counting_run(value: PairedValue, sizes: Sizes) -> int | None:
    """If a constant is `arange` along its one growing axis, how often it repeats each number."""
    share = sizes.share(*value.sizes(value.growing[0]))
    if not share or getattr(value.dtype, "kind", "") not in ("i", "u"):
        return None
    for run in (1, share):
        expected = (_counted(value, run, shape) for shape in (value.small, value.large))
        if all(map(same_bits, value.constants, expected)):
            return run
    return None


def only_extends(value: PairedValue) -> bool:
    """Whether the larger constant begins with the smaller one."""
    small, large = map(as_numpy, value.constants)
    return same_bits(small, corner(large, small.shape))


def agrees_at(value: PairedValue, other: Any, sizes: Sizes, size: int, by_sample: bool) -> bool:
    """Whether `other`, from a trace at `size`, is what the two constants of `value` foretell."""
    small, large = value.constants
    if not value.growing:
        if same_bits(small, large):
            return same_bits(small, other)
        small, large, other = map(as_numpy, (small, large, other))
        if small.size != 1 or small.dtype.kind not in "iu":
            return False
        return other.item() == sizes.at(size, small.item(), large.item())
    shape = sizes.shape_at(size, value.small, value.large)
    if not by_sample:
        shared = tuple(map(min, shape, value.large))
        return same_bits(
            corner(as_numpy(large), shared), corner(as_numpy(other).reshape(shape), shared)
        )
    if len(value.growing) > 1:
        return False
    if block := repeating_block(value, sizes):
        return same_bits(_tiled(value, block, shape), other)
    if run := counting_run(value, sizes):
        return same_bits(_counted(value, run, shape), other)
    return False


def scalar(constant: Any) -> object:
    """The Python number in a 0-d constant, or None if it is being traced."""
    return None if isinstance(constant, jax.core.Tracer) else as_numpy(constant).item()
