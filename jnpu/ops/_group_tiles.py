"""Cuts groups of rows into tiles, so that the cost follows the rows alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import I32
from .._order.order import cdiv, round_up
from .._order.platform import on_cpu

_TALLEST_TILE = 512
# A group's last tile is the lowest that holds its rows. These are shares of the mean load.
_HEIGHTS = (0.3, 0.5, 0.7, 0.9, 1.1, 1.35, 1.6, 2.0)
_WORTH_SEVERAL_HEIGHTS = 2**30  # Products. Each height is compiled by itself.
# Tiles are multiplied together until they have this many outputs, or weights.
_CPU_OUTPUTS, _CPU_WEIGHTS = 2**16, 2**22
_GPU_OUTPUTS, _GPU_WEIGHTS = 2**23, 2**27


def tile_height(rows: int, groups: int, share: float, multiple: int) -> int:
    return round_up(math.ceil(min(max(rows, 1) / groups, _TALLEST_TILE) * share), multiple)


def in_order(ends: Array, rows: int) -> Array:
    """The groups' running totals, kept rising and within the rows."""
    return lax.cummax(jnp.clip(ends, 0, rows).astype(I32))


class Tiles(NamedTuple):
    """Each tile's group, first row and number of rows. Spare tiles come last, and have no rows."""

    group: Array
    first: Array
    rows: Array

    @classmethod
    def of(cls, ends: Array, rows: int, height: int) -> "Tiles":
        ends = in_order(ends, rows)
        starts = jnp.concatenate([jnp.zeros(1, I32), ends[:-1]])
        counts = cdiv(ends - starts, height)
        tile_ends = jnp.cumsum(counts, dtype=I32)
        # Every tile has a row, and only the last of each group can be short.
        most_tiles = min(rows, len(ends) + rows // height)
        numbers = lax.iota(I32, max(1, most_tiles))
        group = jnp.sum(tile_ends[:-1] <= numbers[:, None], 1, I32)
        place_in_group = numbers - (tile_ends - counts)[group]
        first = starts[group] + place_in_group * height
        return cls(group, first, jnp.clip(ends[group] - first, 0, height))

    def take(self, numbers: Array) -> "Tiles":
        return Tiles(*(each.at[numbers].get(mode="fill", fill_value=0) for each in self))

    def row_numbers(self, height: int) -> Array:
        """As `[..., height]`. Those beyond a tile's rows lie outside any array."""
        places = lax.iota(I32, height)
        return jnp.where(
            places < self.rows[..., None], self.first[..., None] + places, np.iinfo(I32).max
        )


def fill_by_tiles(
    product: Callable[[Array, Array], Array], ends: Array, depth: int, out: Array
) -> Array:
    """Stores `product(groups[tiles], rows[tiles, height])` in those rows of `out[M, N]`."""
    rows, columns = out.shape
    is_large = rows * depth * columns >= _WORTH_SEVERAL_HEIGHTS and on_cpu()
    heights = sorted(
        {tile_height(rows, len(ends), share, 2) for share in (_HEIGHTS if is_large else [1])}
    )
    tiles = Tiles.of(ends, rows, heights[-1])
    outputs, weights = (_CPU_OUTPUTS, _CPU_WEIGHTS) if on_cpu() else (_GPU_OUTPUTS, _GPU_WEIGHTS)

    def of_one_height(lower: int, height: int, out: Array) -> Array:
        together = min(
            cdiv(outputs, height * columns), cdiv(weights, depth * columns), len(tiles.rows)
        )
        fits = (lower < tiles.rows) & (tiles.rows <= height)
        numbers = jnp.nonzero(fits, size=len(fits) + together, fill_value=len(fits))[0].astype(I32)

        def fill_some(turn: Array, out: Array) -> Array:
            some = tiles.take(lax.dynamic_slice_in_dim(numbers, turn * together, together))
            places = some.row_numbers(height)
            return out.at[places].set(product(some.group, places), mode="drop")

        return lax.fori_loop(np.int32(0), cdiv(jnp.sum(fits, dtype=I32), together), fill_some, out)

    for lower, height in zip([0, *heights], heights):
        out = of_one_height(lower, height, out)
    return out
