"""The record that says in which order terms are added."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal

from .._errors import ArgumentError, whole_number


def cdiv(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def power_of_two_at_least(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@dataclasses.dataclass(frozen=True, repr=False)
class Order:
    """How the terms of one output are added. The fields apply from top to bottom.

    A *chain* adds left to right. *Pairs* adds neighbours and repeats. A *fold* adds item `i + P`
    onto item `i`, where `P` is the largest power of two below the count, and repeats.

    Attributes:
        span: cut the axis into slices this long; each gives one partial sum.
        inner_span: cut each slice again; those partial sums form a chain.
        start: begin each slice at this term and wrap round. Whole steps move.
        step: this many consecutive terms enter a chain as one wide sum, with one rounding.
        lanes: term `i` goes to lane `i % lanes`; the lanes are finally combined by pairs.
        tree: how a lane adds its terms.
        merge: how partial sums combine. "arrival" is a chain in an order drawn from the run's key.
    """

    span: int | None = None
    inner_span: int | None = None
    start: int = 0
    step: int = 1
    lanes: int = 1
    tree: Literal["chain", "fold"] = "chain"
    merge: Literal["chain", "fold", "arrival"] = "chain"

    def __post_init__(self) -> None:
        for name in ("span", "inner_span", "step", "lanes"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=1)
        if self.tree not in ("chain", "fold") or self.merge not in ("chain", "fold", "arrival"):
            raise ArgumentError(
                f"{self}: tree is 'chain' or 'fold'; merge is 'chain', 'fold' or 'arrival'."
            )
        if self.lanes != power_of_two_at_least(self.lanes):
            raise ArgumentError(f"{self}: lanes must be a power of two.")
        if whole_number("start", self.start, least=0) % self.step or (
            self.step > 1 and self.tree == "fold"
        ):
            raise ArgumentError(
                f"{self}: steps belong to a chain, and start is a whole number of steps."
            )

    def canonical(self, terms: int) -> Order:
        """This order without the cuts, rotations and lanes that change nothing for so many terms."""
        return _canonical(self, terms)

    def __repr__(self) -> str:
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Order({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"


@functools.lru_cache(maxsize=8192)
def _canonical(order: Order, terms: int) -> Order:
    if terms <= 1 or (terms == 2 and order.step == 1):
        return Order()  # One addition commutes.
    span, inner_span, merge = order.span, order.inner_span, order.merge
    if span is None or span >= terms:
        span, inner_span, merge = inner_span, None, "chain"
    if span is None or span >= terms:
        span = None
    if span == 1 and merge != "arrival":
        return Order(tree=merge)
    if span is None or cdiv(terms, span) == 2:
        merge = "chain"
    if inner_span is not None and inner_span >= (span or terms):
        inner_span = None
    length = inner_span or span or terms
    # Slices of unequal length wrap at different terms, so only an uncut start can be reduced.
    start = order.start if span else order.start % round_up(length, order.step)
    lanes = min(order.lanes, power_of_two_at_least(length))
    tree = "fold" if order.step == 1 and 1 < lanes >= length / 2 else order.tree
    return Order(span, inner_span, start, order.step, lanes, tree, merge)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The `Order` of every output of one reduction.

    Outputs form a `grid` of (batch, rows, columns), cut into tiles that are numbered row-major.
    Tile `t` takes `orders[t % len(orders)]`; but if `tail` is set, that many last tiles take
    `orders[1]` and all others `orders[0]`.
    """

    terms: int
    orders: tuple[Order, ...]
    grid: tuple[int, int, int] = (1, 1, 1)
    tile: tuple[int, int] = (1, 1)
    tail: int = 0

    @property
    def order(self) -> Order:
        """The order of the first output."""
        return self.orders[0]

    @property
    def uniform(self) -> bool:
        return len(self.orders) == 1

    @property
    def races(self) -> bool:
        return self.order.canonical(self.terms).merge == "arrival"

    @property
    def tile_counts(self) -> tuple[int, int, int]:
        return self.grid[0], cdiv(self.grid[1], self.tile[0]), cdiv(self.grid[2], self.tile[1])

    def choice(self, batch: Any, row: Any, column: Any) -> Any:
        """Which of `orders` the outputs at these grid coordinates (numbers or arrays) take."""
        batches, down, across = self.tile_counts
        number = (batch * down + row // self.tile[0]) * across + column // self.tile[1]
        return (
            (number >= batches * down * across - self.tail) * 1
            if self.tail
            else number % len(self.orders)
        )
