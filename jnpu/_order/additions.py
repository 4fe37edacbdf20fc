"""The single additions of which every order is made.

Each rounds to nearest even and flushes a subnormal result.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64
from .._numerics.rounding import narrow, round_sum, to_float32

Load = Callable[[Array], Array]
"""Turns stored values into the float32 terms of a sum. It maps 0 to 0."""

Item = TypeVar("Item")

# Where a step's chains begin, among each 16 of its terms.
_PERIOD = 16
_SHORT_STEP_STARTS = (0, 4, 8, 12)
# In a long step, more chains would run out of registers, and fewer would wait for each other.
_LONG_STEP_STARTS = (0, 6)


def load_term(x: Array) -> Array:
    """A stored float as a term of a sum: float32, and zero if it is subnormal."""
    return round_sum(to_float32(x))


def loaded(x: Array) -> Array:
    """The `Load` for terms that are float32 and flushed already."""
    return x


def add(a: Array, b: Array, dtype: np.dtype = F32) -> Array:
    """One addition in `dtype`, on values that are held as float32."""
    total = round_sum(lax.add(a, b))
    return total if dtype == F32 else load_term(narrow(total, dtype))


def by_pairs(items: Sequence[Item], combine: Callable[[Item, Item], Item]) -> Item:
    """Combines neighbours, and repeats until one item is left."""
    while len(items) > 1:
        items = [functools.reduce(combine, items[i : i + 2]) for i in range(0, len(items), 2)]
    return items[0]


def step_sum(terms: Sequence[Array], step: int | None = None) -> Array:
    """The fixed float64 order of a step: chains of consecutive terms, and those by pairs.

    With the size of the `step`, the `terms` may be a half or a quarter of it.
    """
    is_long = (step or len(terms)) > _PERIOD
    starts = _LONG_STEP_STARTS if is_long else _SHORT_STEP_STARTS
    firsts = [i for i in range(len(terms)) if i % _PERIOD in starts]
    chains = [terms[first:end] for first, end in itertools.pairwise([*firsts, len(terms)])]
    return by_pairs([functools.reduce(lax.add, chain) for chain in chains], lax.add)


def wide_step(accumulator: Array, terms: Sequence[Array], can_be_tiny: bool = True) -> Array:
    """Adds float64 terms to a float32 accumulator as one wide sum, rounded once.

    Sums of float16 or float8 products cannot be subnormal, and need no test for it.
    """
    total = lax.add(step_sum(terms), accumulator.astype(F64))
    return round_sum(total) if can_be_tiny else total.astype(F32)
