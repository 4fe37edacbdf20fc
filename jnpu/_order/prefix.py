"""The executor for prefix sums: Sklansky's parallel scan."""

import jax.numpy as jnp
from jax import Array, lax

from .._numerics.rounding import round_sum
from .additions import add
from .axes import pad_axis, split_axis
from .form import Form, even_slices, races, refusal
from .hints import materialize
from .order import cdiv

_RADIX = 8


def _join_blocks(blocks: Array) -> Array:
    """Given `[..., blocks, length]` that are each scanned, continues the scan across the blocks.

    In groups of 2, 4 and 8 blocks, each right half adds the total of its left half.
    """
    axis = blocks.ndim - 2
    count = blocks.shape[axis]
    totals = list(lax.unstack(blocks[..., -1], axis))  # The last element of each block.
    position = lax.broadcasted_iota(jnp.int32, blocks.shape, axis)
    half = 1
    while half < count:
        # Block `i` lies in a right half if that bit of `i` is set. The left half ends just before.
        addends = {i: totals[i // half * half - 1] for i in range(count) if i & half}
        zero = jnp.zeros_like(totals[0])
        addend = jnp.stack([addends.get(i, zero) for i in range(count)], -1)
        blocks = lax.select(position & half != 0, add(blocks, addend[..., None]), blocks)
        for i, left_total in addends.items():
            totals[i] = add(totals[i], left_total)
        half *= 2
    return blocks


def _sklansky(x: Array) -> Array:
    """Scans the last axis, with several doublings in each pass over memory."""
    count = x.shape[-1]
    scanned = 1
    while scanned < count:
        radix = min(_RADIX, cdiv(count, scanned))
        blocks = split_axis(split_axis(x, -1, scanned), -2, radix)  # [..., groups, radix, scanned]
        joined = materialize(_join_blocks(blocks))
        x = joined.reshape(*x.shape[:-1], -1)[..., :count]
        scanned *= radix
    return x


def prefix_sums(x: Array, form: Form) -> Array:
    """Scans flushed float32 `x` along its last axis: inside each slice, then across their totals.

    A slice must be added by pairs, which is how the scan reaches its last element.
    """
    run = even_slices("prefix sum", form)
    if races(form) or run.step > 1 or (run.lanes < run.terms and run.terms > 2):
        raise refusal("prefix sum", form)
    if run == form:
        return round_sum(_sklansky(x))
    inside = _sklansky(split_axis(x, -1, run.terms))  # [..., slices, terms]
    totals = _sklansky(inside[..., :-1, -1])
    before = jnp.roll(pad_axis(totals, -1, inside.shape[-2]), 1, -1)  # Zero for the first slice.
    return add(inside, before[..., None]).reshape(*x.shape[:-1], -1)[..., : form.terms]
