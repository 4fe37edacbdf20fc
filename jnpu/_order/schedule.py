"""Which `Order` each output of a reduction takes."""

import dataclasses
from typing import Any

import numpy as np

from .form import Form, lower, races
from .order import Order, cdiv

Grid = tuple[int, int, int]
"""Matrices, rows and columns."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The `Order` of every output of one reduction.

    Outputs form a `grid`, cut into tiles that are numbered row-major. Tile `t` takes
    `orders[t % len(orders)]`; but if `tail` is set, that many last tiles take `orders[1]` and all
    others `orders[0]`.
    """

    terms: int
    orders: tuple[Order, ...]
    grid: Grid = (1, 1, 1)
    tile: tuple[int, int] = (1, 1)
    tail: int = 0

    @property
    def order(self) -> Order:
        """The order of the first output."""
        return self.orders[0]

    @property
    def form(self) -> Form:
        """The form of the first output."""
        return lower(self.order, self.terms)

    @property
    def forms(self) -> list[Form]:
        return [lower(order, self.terms) for order in self.orders]

    @property
    def uniform(self) -> bool:
        return len(self.orders) == 1

    @property
    def rows_are_alike(self) -> bool:
        """Whether an output's order follows its column at most."""
        return self.uniform or self.tile_counts[:2] == (1, 1)

    @property
    def races(self) -> bool:
        return self.order.merge == "arrival" and races(self.form)

    @property
    def tile_counts(self) -> Grid:
        matrices, rows, columns = self.grid
        return matrices, cdiv(rows, self.tile[0]), cdiv(columns, self.tile[1])

    def choice(self, matrix: Any, row: Any, column: Any) -> Any:
        """Which of `orders` the outputs at these grid coordinates (numbers or arrays) take."""
        matrices, down, across = self.tile_counts
        number = (matrix * down + row // self.tile[0]) * across + column // self.tile[1]
        if self.tail:
            return np.where(number < matrices * down * across - self.tail, 0, 1)
        return number % len(self.orders)
