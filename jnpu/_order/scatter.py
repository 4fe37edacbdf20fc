"""Applies updates to the rows of an array one at a time, each rounded to the array's dtype."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32, Spec, is_float
from .._numerics.elementwise import apply
from .._numerics.philox import arrival_order
from .._numerics.rounding import Mode, to_float32
from .execute import add, load_term
from .hints import as_one_kernel


def accumulate(
    x: Array, index: Array, updates: Array, key: Array | None, combine: str = "add"
) -> Array:
    """Combines `updates[..., m, D]` into rows `index[..., m]` of `x[..., n, D]`; floats come back as float32.

    Updates apply in index order, or in the arrival order that `key` draws. An index outside
    `0..n-1` is skipped. Leading axes broadcast, and those of `key` are the outermost.
    """
    (rows, width), count, dtype = x.shape[-2:], index.shape[-1], x.dtype
    sequence = lax.iota(I32, count) if key is None else arrival_order(key, count)
    sequence = sequence.reshape(
        sequence.shape[:-1] + (1,) * (index.ndim - sequence.ndim) + (count,)
    )
    batch = np.broadcast_shapes(
        x.shape[:-2], index.shape[:-1], updates.shape[:-2], sequence.shape[:-1]
    )
    floating = is_float(dtype)
    out = jnp.broadcast_to(to_float32(x) if floating else x, (*batch, rows, width))
    if out.size == 0 or count == 0:
        return out

    def combined(row: Array, update: Array) -> Array:
        if not floating:
            return row + update
        if combine == "mul":
            return to_float32(apply("mul", row, update, dtype=dtype, mode=Mode(flush=True)))
        return add(load_term(row), update, dtype)

    def first_items(own: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(lax.iota(I32, math.prod(own)).reshape(own) * count, batch).ravel()

    def at(table: Array, position: Array) -> Array:
        return lax.dynamic_index_in_dim(
            table, position, keepdims=False, allow_negative_indices=False
        )

    def apply_all(
        out: Array, sequence: Array, index: Array, updates: Array, *firsts: Array
    ) -> Array:
        def apply_launch(launch: Array, out: Array) -> Array:
            first_turn, first_index, first_update = (at(first, launch) for first in firsts)

            def apply_one(turn: Array, out: Array) -> Array:
                item = at(sequence, first_turn + turn)
                target = at(index, first_index + item)
                row = at(out, place := launch * rows + lax.max(target, np.int32(0)))
                row = lax.select(target >= 0, combined(row, at(updates, first_update + item)), row)
                return lax.dynamic_update_index_in_dim(
                    out, row, place, 0, allow_negative_indices=False
                )

            return lax.fori_loop(0, count, apply_one, out)

        return lax.fori_loop(0, math.prod(batch), apply_launch, out)

    firsts = [
        first_items(own) for own in (sequence.shape[:-1], index.shape[:-1], updates.shape[:-2])
    ]
    index = index.astype(np.int64)
    index = jnp.where((index >= 0) & (index < rows), index, -1).astype(I32)
    updates = (load_term(updates) if floating else updates).reshape(-1, width)
    flat = out.reshape(-1, width)
    flat = as_one_kernel(
        apply_all, Spec.of(flat), flat, sequence.ravel(), index.ravel(), updates, *firsts
    )
    return flat.reshape(out.shape)
