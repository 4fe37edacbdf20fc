"""Sklansky's parallel prefix sum."""

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.rounding import round_sum
from .execute import add, pad_axis, split_axis
from .hints import materialize
from .order import cdiv

_RADIX = 8


def _sklansky(x: Array) -> Array:
    """Scans the last axis: in blocks of 2, 4, 8, ..., each right half adds its left half's total."""
    count, done = x.shape[-1], 1
    while done < count:
        # Several doublings in one pass over memory. `totals` follows the last element of each block.
        radix = min(_RADIX, cdiv(count, done))
        blocks = split_axis(split_axis(x, -1, done), -2, radix)
        totals = list(lax.unstack(blocks[..., -1], blocks.ndim - 2))
        position = lax.broadcasted_iota(jnp.int32, blocks.shape, blocks.ndim - 2)
        half = 1
        while half < radix:
            left = [totals[i // half * half - 1] if i & half else None for i in range(radix)]
            addend = jnp.stack([jnp.zeros_like(totals[0]) if t is None else t for t in left], -1)
            blocks = lax.select(position & half != 0, add(blocks, addend[..., None]), blocks)
            totals = [own if t is None else add(own, t) for own, t in zip(totals, left)]
            half *= 2
        x, done = materialize(blocks).reshape(*x.shape[:-1], -1)[..., :count], done * radix
    return x


def prefix_sums(x: Array, span: int | None) -> Array:
    """Scans flushed float32 `x` along its last axis: inside each span, then across the spans' totals."""
    count = x.shape[-1]
    if span is None or span >= count:
        return round_sum(_sklansky(x))
    inside = _sklansky(split_axis(x, -1, span))
    before = jnp.roll(pad_axis(_sklansky(inside[..., :-1, -1]), -1, inside.shape[-2]), 1, -1)
    return add(inside, before[..., None]).reshape(*x.shape[:-1], -1)[..., :count]
