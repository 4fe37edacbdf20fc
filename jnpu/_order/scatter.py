"""The executor for scatters: applies updates to rows one at a time, each rounded to their dtype."""

import functools
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32, Spec, is_float
from .._numerics.elementwise import apply
from .._numerics.philox import arrival_order
from .._numerics.rounding import Mode, to_float32
from .additions import add, load_term
from .hints import as_one_kernel
from .platform import on_cpu
from .scatter_rounds import in_rounds

Combine = Literal["add", "mul"]


def _at(table: Array, position: Array) -> Array:
    return lax.dynamic_index_in_dim(table, position, keepdims=False, allow_negative_indices=False)


def _combined(row: Array, update: Array, combine: Combine, dtype: np.dtype) -> Array:
    if not is_float(dtype):
        return row + update
    if combine == "mul":
        return to_float32(apply("mul", row, update, dtype=dtype, mode=Mode(flush=True)))
    return add(load_term(row), update, dtype)


def _offsets(own: tuple[int, ...], batch: tuple[int, ...], count: int) -> Array:
    """For each launch of `batch`, where its `count` items begin in a flattened operand.

    `own` are that operand's leading axes, which broadcast to `batch`.
    """
    numbers = lax.iota(I32, math.prod(own)).reshape(own)
    return jnp.broadcast_to(numbers * count, batch).ravel()


def accumulate(
    x: Array, index: Array, updates: Array, key: Array | None, combine: Combine = "add"
) -> Array:
    """Combines `updates[..., m, D]` into the rows `index[..., m]` of `x[..., n, D]`.

    Updates apply in index order, or in the arrival order that `key` draws. An index outside
    `0..n-1` is skipped. Leading axes broadcast, and those of `key` are the outermost. Floats come
    back as float32.
    """
    rows, width = x.shape[-2:]
    count = index.shape[-1]
    sequence = lax.iota(I32, count) if key is None else arrival_order(key, count)
    sequence = jnp.expand_dims(sequence, range(sequence.ndim - 1, index.ndim - 1))
    leading = (sequence.shape[:-1], index.shape[:-1], updates.shape[:-2])
    batch = np.broadcast_shapes(x.shape[:-2], *leading)
    out = jnp.broadcast_to(to_float32(x) if is_float(x.dtype) else x, (*batch, rows, width))
    if out.size == 0 or count == 0:
        return out
    index = index.astype(np.int64)
    index = jnp.where((index >= 0) & (index < rows), index, -1).astype(I32)
    if is_float(x.dtype):
        updates = load_term(updates)
    update = functools.partial(_combined, combine=combine, dtype=x.dtype)
    if not on_cpu():
        each_launch = jnp.vectorize(
            functools.partial(in_rounds, update), signature="(n,d),(m),(m,d),(m)->(n,d)"
        )
        return each_launch(out, index, updates, sequence)

    def apply_all(
        out: Array, sequence: Array, index: Array, updates: Array, *offsets: Array
    ) -> Array:
        def apply_launch(launch: Array, out: Array) -> Array:
            first_turn, first_index, first_update = (_at(table, launch) for table in offsets)

            def apply_one(turn: Array, out: Array) -> Array:
                item = _at(sequence, first_turn + turn)
                target = _at(index, first_index + item)
                place = launch * rows + lax.max(target, np.int32(0))
                row = _at(out, place)
                updated = update(row, _at(updates, first_update + item))
                row = lax.select(target >= 0, updated, row)
                return lax.dynamic_update_index_in_dim(
                    out, row, place, 0, allow_negative_indices=False
                )

            return lax.fori_loop(0, count, apply_one, out)

        return lax.fori_loop(0, math.prod(batch), apply_launch, out)

    offsets = [_offsets(own, batch, count) for own in leading]
    flat = out.reshape(-1, width)
    operands = (flat, sequence.ravel(), index.ravel(), updates.reshape(-1, width), *offsets)
    return as_one_kernel(apply_all, Spec.of(flat), *operands).reshape(out.shape)
