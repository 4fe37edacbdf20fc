"""The selfcheck's chips, and inputs that are the same everywhere."""

import hashlib
import math

import numpy as np

from .._chips.device import Device
from .._dtypes import F32

TOY = Device("toy")
OLD = Device("ascend310p")
A2 = Device("ascend910b")
A5 = Device("ascend950")


def patterns(dtype: np.dtype, *shape: int, salt: str = "") -> np.ndarray:
    """Arbitrary bit patterns from a hash, which no NumPy release can change."""
    size = math.prod(shape) * dtype.itemsize
    data = hashlib.shake_128(f"{shape}{salt}".encode()).digest(size)
    return np.frombuffer(data, dtype).reshape(shape)


def values(*shape: int, dtype: np.dtype = F32, salt: str = "") -> np.ndarray:
    """Values in [-2, 2)."""
    integers = patterns(np.dtype("<i4"), *shape, salt=salt)
    return np.ldexp(integers.astype(F32), -30).astype(dtype)


def index(*shape: int) -> np.ndarray:
    return (patterns(np.dtype("u1"), *shape) % 5).astype(np.int32)
