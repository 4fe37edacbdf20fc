"""Sequences of several lengths, packed end to end or paged, as one padded batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from .._dtypes import I32, Spec
from .._errors import ArgumentError, whole_number
from .._order.order import cdiv

Lengths = tuple[int, ...]


def checked_lengths(name: str, lengths: Any) -> Lengths | None:
    """They decide the order of additions, so they cannot be traced."""
    if lengths is None:
        return None
    if not isinstance(lengths, Sequence | np.ndarray) or not len(lengths):
        raise ArgumentError(f"{name} must be a list of Python integers, one for each sequence.")
    return tuple(whole_number(name, length, least=0) for length in lengths)


def unpacked(name: str, x: Array, lengths: Lengths) -> Array:
    """`[heads, tokens, D]` as `[sequences, heads, longest, D]`. The padding is zeros."""
    if x.ndim != 3 or x.shape[1] != sum(lengths):
        raise ArgumentError(f"{name} must be [heads, {sum(lengths)}, size], not {Spec.of(x)}.")
    heads, _, size = x.shape
    longest = max(lengths)
    if min(lengths) == longest:
        return lax.reshape(x, (heads, len(lengths), longest, size)).swapaxes(0, 1)
    places = np.arange(longest)
    starts = np.array([0, *itertools.accumulate(lengths[:-1])])
    inside = places < np.array(lengths)[:, None]
    tokens = np.where(inside, starts[:, None] + places, sum(lengths)).astype(I32)
    return x.at[:, tokens].get(mode="fill", fill_value=0, unique_indices=True).swapaxes(0, 1)


def packed(x: Array, lengths: Lengths) -> Array:
    """The inverse of `unpacked`."""
    count, heads, longest, size = x.shape
    rows = lax.reshape(x.swapaxes(0, 1), (heads, count * longest, size))
    if min(lengths) == longest:
        return rows
    inside = np.flatnonzero(np.arange(longest) < np.array(lengths)[:, None]).astype(I32)
    return rows.at[:, inside].get(mode="promise_in_bounds", unique_indices=True)


def from_pages(cache: Array, table: Array, lengths: Lengths) -> Array:
    """`[blocks, heads, page, D]` as `[sequences, heads, keys, D]`, with at least `longest` keys."""
    if cache.ndim != 4 or table.ndim != 2 or table.dtype.kind not in "iu":
        raise ArgumentError(
            "A paged cache is [blocks, heads, block size, size], and block_table holds integers "
            f"[sequences, blocks], not {Spec.of(cache)} and {Spec.of(table)}."
        )
    _, heads, page, size = cache.shape
    needed = cdiv(max(lengths), page)
    if len(table) != len(lengths) or table.shape[1] < needed:
        raise ArgumentError(
            f"block_table must have {needed} blocks for each of {len(lengths)} sequences."
        )
    # A block that is not in the cache shows as NaN, unless it lies beyond its sequence.
    pages = cache.at[table[:, :needed]].get(mode="fill", wrap_negative_indices=False)
    return lax.reshape(pages.swapaxes(1, 2), (len(table), heads, needed * page, size))
