"""What a public op does before its primitive: checks its arguments and stages one compiled call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device, checked_device
from .._dtypes import U32, Spec, as_operand
from .._errors import ArgumentError
from .._source import located
from ._op import Context

Key = Array | np.ndarray | int
"""Names a run: a `jax.random.key`, its raw data, or an integer."""

Result = TypeVar("Result")
_Keywords = tuple[tuple[str, Any], ...]


def with_rank(x: Array, rank: int) -> Array:
    """`x` with leading axes of size 1."""
    return lax.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def checked_axis(axis: Any, rank: int) -> int:
    """`axis` counted from the end, where mapped axes cannot shift it."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise ArgumentError(f"axis={axis!r} is not an axis of an array of rank {rank}.")
    return int(axis) % rank - rank


def run_key(key: Any) -> Array | None:
    """A `Key` as two uint32 words."""
    if key is None:
        return None
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        high_and_low = divmod(int(key) % 2**64, 2**32)
        return jax.device_put(np.array(high_and_low, U32))
    if isinstance(key, Array) and key.ndim == 0:
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.key_data(key)
        elif jnp.issubdtype(key.dtype, jnp.integer):
            key = jnp.stack([jnp.zeros((), U32), key.astype(U32)])
    if getattr(key, "dtype", None) != U32 or key.shape not in ((2,), (4,)):
        given = Spec.of(key) if hasattr(key, "shape") else repr(key)
        raise ArgumentError(
            f"key must be one jax.random.key or an integer, not {given}. "
            "Map over keys with jax.vmap."
        )
    if key.shape == (2,):
        return jnp.asarray(key)
    # Some four-word keys repeat two words, which a plain xor would cancel.
    return key[:2] ^ (key[2:] * np.uint32(0x9E3779B8))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _staged(
    body: Callable[..., Result], options: _Keywords, device: Device, key: Array | None, *arrays: Any
) -> Result:
    return body(Context(device, key=key), *arrays, **dict(options))


def _frozen(name: str, value: Any) -> Any:
    if isinstance(value, list) or type(value) is tuple:
        return tuple(_frozen(name, item) for item in value)
    if isinstance(value, Array) or not isinstance(value, Hashable):
        raise ArgumentError(
            f"{name} must be a plain Python value, not {type(value).__name__}. "
            "Under jit, make it static."
        )
    return value


def call_op(
    body: Callable[..., Result], device: Any, key: Any, first: Any, *others: Any, **options: Any
) -> Result:
    """Runs `body(context, first, *others, **options)` for a public op, as one compiled call.

    Compiling the reshapes around a primitive together with it saves an eager call their copies.
    Any of the `others` may be None.
    """
    with located():
        arrays = [as_operand(first), *(None if x is None else as_operand(x) for x in others)]
        frozen = tuple((name, _frozen(name, value)) for name, value in options.items())
        return _staged(body, frozen, checked_device(device), run_key(key), *arrays)
