"""Hints to XLA's CPU compiler. They change speed and never bits.

Other platforms and sharded programs go without them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .. import _compat
from .._dtypes import BF16, F32, FLOAT8, I32, Spec
from .._numerics.rounding import bits, from_bits

Kernel = Callable[..., Array]
Index = int | Array
"""A position that is known while tracing, or a traced int32."""

_call_p = Primitive("jnpu_hinted_call")
_call_p.def_abstract_eval(lambda *_, fn, result: _compat.abstract(result))


def _lower_without_hint(context: Any, *values: Any, fn: Kernel | None, result: Spec) -> Any:
    return values if fn is None else _compat.lower_inline(context, fn, values)


def _lower_for_cpu(context: Any, *values: Any, fn: Kernel | None, result: Spec) -> Any:
    if _compat.runs_on_one_device(context):
        return _compat.lower_as_call(context, fn, values)
    # XLA's partitioner does not take the call's tuples.
    return _lower_without_hint(context, *values, fn=fn, result=result)


mlir.register_lowering(_call_p, _lower_without_hint)
mlir.register_lowering(_call_p, _lower_for_cpu, platform="cpu")


def materialize(x: Array) -> Array:
    """Has `x` written to memory, where XLA would fuse a copy of its computation into each consumer.

    `lax.optimization_barrier` does not do this on the CPU in JAX 0.10.
    """
    return _call_p.bind(x, fn=None, result=Spec.of(x))


def materialize_flat(x: Array) -> Array:
    """As `materialize`, in row-major order: XLA can pick no other layout, and copy it again."""
    return materialize(x.ravel()).reshape(x.shape)


def as_one_kernel(fn: Kernel, result: Spec, *args: Any) -> Array:
    """Compiles `fn`, loops and all, into one single-threaded function.

    It pays where a loop's passes are too short to be worth dispatching. `fn` must not close over
    traced values, and may only slice, reshape and compute elementwise.
    """
    return _call_p.bind(*args, fn=fn, result=result)


def read_slice(x: Array, corner: Sequence[Index], sizes: Sequence[int]) -> Array:
    """`lax.dynamic_slice` for use in a loop.

    If the corner has arrays, each of their items gives a slice, and their axes replace the first.
    """
    starts = [jnp.asarray(index, I32) for index in corner]
    if x.dtype in (BF16, *FLOAT8):
        # XLA would widen all of such an array before the loop. Tied to the index, it is read in
        # place.
        x, starts = lax.optimization_barrier((x, starts))
        return from_bits(read_slice(bits(x), starts, sizes), x.dtype)
    if not any(start.ndim for start in starts):
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    indices = materialize(jnp.stack(jnp.broadcast_arrays(*starts), -1))
    sliced_axes = tuple(indices.ndim - 1 + axis for axis in range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers(sliced_axes, (0,), tuple(range(x.ndim)))
    return lax.gather(x, indices, numbers, (1, *sizes[1:]), mode="promise_in_bounds")


def zeros_after(result: Spec, *places: tuple[Array, Sequence[Index]]) -> Array:
    """Zeros that are written only once some arrays can be read, each at its leading index.

    XLA would write plain zeros as the program starts, and copy them for each use on one thread.
    """
    numbers = []
    for x, index in places:
        corner = [*index, *[0] * (x.ndim - len(index))]
        numbers.append(read_slice(x, corner, [1] * x.ndim).astype(F32).reshape(()))
    anchor = functools.reduce(lax.add, numbers)
    never = lax.eq(anchor, anchor) & lax.ne(anchor, anchor)
    return lax.broadcast(never.astype(result.dtype), result.shape)


def look_up(table: Sequence[int], index: Index) -> Index:
    """`table[index]`. What is known while tracing stays a Python integer."""
    if isinstance(index, int):
        return table[index]
    return read_slice(jnp.asarray(table, I32), [index], [index.size]).reshape(index.shape)
