"""What a public op does before its primitive: checks its arguments and stages one compiled call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device, checked_device
from .._dtypes import U32, Spec, as_operand
from .._errors import ArgumentError
from .._source import located
from ._primitive import Launch

Options = tuple[tuple[str, Any], ...]


def with_rank(x: Array, rank: int) -> Array:
    return lax.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def checked_axis(axis: Any, rank: int) -> int:
    """`axis` counted from the end, where mapped axes cannot shift it."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise ArgumentError(f"axis={axis!r} is not an axis of an array of rank {rank}.")
    return int(axis) % rank - rank


def run_key(key: Any) -> Array | None:
    """A JAX key, its raw uint32 data or an integer, as two uint32 words."""
    if key is None:
        return None
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return jax.device_put(np.array(divmod(int(key) % 2**64, 2**32), U32))
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key) if key.ndim == 0 else key
    elif isinstance(key, Array) and key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
        key = jnp.stack([jnp.zeros((), U32), key.astype(U32)])
    if getattr(key, "dtype", None) != U32 or key.shape not in ((2,), (4,)):
        given = Spec.of(key) if hasattr(key, "shape") else repr(key)
        raise ArgumentError(
            f"key must be one jax.random.key or an integer, not {given}. Map over keys with jax.vmap."
        )
    return jnp.asarray(key) if key.shape == (2,) else key[:2] ^ (key[2:] * np.uint32(0x9E3779B8))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _staged(
    body: Callable[..., Array], options: Options, device: Device, key: Array | None, *operands: Any
) -> Array:
    return body(Launch(device, 0, key), *operands, **dict(options))


def _frozen(name: str, value: Any) -> Any:
    if isinstance(value, list) or type(value) is tuple:
        return tuple(_frozen(name, item) for item in value)
    if isinstance(value, Array) or not isinstance(value, Hashable):
        raise ArgumentError(
            f"{name} must be a plain Python value, not {type(value).__name__}. Under jit, make it static."
        )
    return value


def launch_op(
    body: Callable[..., Array], device: Any, key: Any, *operands: Any, **options: Any
) -> Array:
    """Runs `body(launch, *operands, **options)` for a public op, as one compiled call.

    Compiling the reshapes around a primitive together with it saves an eager call their copies.
    """
    with located():
        arrays = [
            x if x is None and position else as_operand(x) for position, x in enumerate(operands)
        ]
        frozen = tuple((name, _frozen(name, value)) for name, value in options.items())
        return _staged(body, frozen, checked_device(device), run_key(key), *arrays)
