"""How the accumulators of a matmul's block lie in a CPU's memory."""

from typing import NamedTuple, Self

import numpy as np
from jax import Array, lax

from .axes import split_axis
from .cube_windows import Block, Reading, spread_terms
from .order import cdiv

STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""

FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""

# The rows of A whose window stays in cache while the strips go by.
_ROWS_IN_CACHE = 2048
# From this length, an odd axis divides evenly enough.
_LONG_AXIS = 16


def _is_uneven(length: int) -> bool:
    return length % 2 == 1 and length < _LONG_AXIS


class Layout(NamedTuple):
    """The accumulators of a block: its rows in `bands`, and its columns in `strips`.

    Attributes:
        order: the places of the bands, the matrices and the strips. Rows and columns follow.
    """

    bands: int
    matrices: int
    strips: int
    rows: int
    columns: int
    order: tuple[int, int, int]

    @classmethod
    def of(cls, block: Block, reading: Reading) -> Self:
        """Threads share out the first axis, so it should be long, or else even."""
        columns = min(STRIP, block.columns)
        strips = cdiv(block.columns, columns)
        fits = block.matrices * block.rows <= _ROWS_IN_CACHE
        strips_first = reading.threaded and _is_uneven(block.matrices) and fits
        first = strips if strips_first or block.matrices == 1 else block.matrices
        can_halve = reading.threaded and block.rows % 2 == 0 and block.rows > FEW_ROWS
        bands = 2 if can_halve and _is_uneven(first) else 1
        order = (0, 2, 1) if strips_first else (0, 1, 2)
        return cls(bands, block.matrices, strips, block.rows // bands, columns, order)

    @property
    def shape(self) -> tuple[int, ...]:
        outer = (self.bands, self.matrices, self.strips)
        return (*(outer[self.order.index(axis)] for axis in range(3)), self.rows, self.columns)

    @property
    def _axes(self) -> tuple[int, ...]:
        """Where the axes of `[matrices, bands, rows, strips, columns]` lie."""
        bands, matrices, strips = self.order
        return matrices, bands, 3, strips, 4

    def arranged(self, x: Array) -> Array:
        """`x[matrices, rows, columns]` in this layout."""
        cut = split_axis(split_axis(x, 2, self.columns), 1, self.rows)
        return cut.transpose(np.argsort(self._axes))

    def by_rows(self, x: Array) -> Array:
        """The inverse of `arranged`, with the padding of the last strip."""
        return x.transpose(self._axes).reshape(self.matrices, self.bands * self.rows, -1)

    def terms(self, of_a: Array, of_b: Array, number: Array | None) -> list[Array]:
        """The products of a window of A and one of B, or of their staged windows `number`."""
        matrices, bands, rows, strips, columns = self._axes
        of_a, of_b = split_axis(of_a, -2, self.rows), split_axis(of_b, -1, self.columns)
        lefts = spread_terms(of_a, number, self.shape, (matrices, bands, rows, None))
        rights = spread_terms(of_b, number, self.shape, (matrices, None, strips, columns))
        # A product of two float32 values is exact in float64, so fusing it changes nothing.
        return list(map(lax.mul, lefts, rights))
