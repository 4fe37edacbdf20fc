"""A summation tree written out in full: what `jnpu.reveal` finds, and what an `Order` stands for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, Spec
from .._errors import ArgumentError
from .._numerics.rounding import round_sum
from .execute import by_pairs, wide_step
from .hints import as_one_kernel
from .order import Order, power_of_two_at_least

_PRINTED_CHARACTERS = 600


class Difference(NamedTuple):
    """The smallest sum that one tree forms and the other does not."""

    ours: str
    theirs: str

    def __str__(self) -> str:
        return f"This tree forms {self.ours}, where the other forms {self.theirs}."


@dataclasses.dataclass(frozen=True, repr=False)
class Tree:
    """Which terms are added to which. Equal trees compare equal, however they were built.

    Terms are numbered from 0, and step `j` has the number `terms + j`. Each step lists what it adds;
    more than two are added at once, as one wide sum with one rounding.
    """

    terms: int
    steps: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        used = sorted(child for step in self.steps for child in step)
        ordered = all(
            len(step) > 1 and max(step) < self.terms + j for j, step in enumerate(self.steps)
        )
        if self.terms < 1 or not ordered or used != list(range(self.terms + len(self.steps) - 1)):
            raise ArgumentError(
                "The steps must use every term and every earlier step exactly once."
            )
        first, size = list(range(self.terms)), [1] * self.terms
        for step in self.steps:
            first.append(min(first[child] for child in step))
            size.append(sum(size[child] for child in step))
        by_rank = sorted(range(len(size)), key=lambda node: (size[node], first[node]))
        number = {node: rank for rank, node in enumerate(by_rank)}
        steps = (
            sorted(self.steps[node - self.terms], key=first.__getitem__)
            for node in by_rank[self.terms :]
        )
        object.__setattr__(
            self, "steps", tuple(tuple(number[child] for child in step) for step in steps)
        )

    @classmethod
    def of(cls, source: Any, terms: int | None = None) -> Tree:
        """The tree of an `Order` over `terms` terms, or of the first output of a `jnpu.plan`."""
        if isinstance(source, Tree):
            return source
        if getattr(source, "stages", None):
            source, terms = source.order, source.stages[0].terms
        if not isinstance(source, Order) or terms is None:
            raise ArgumentError(
                "Expected a Tree, the plan of a float reduction, or an Order with its terms."
            )
        if source.canonical(terms).merge == "arrival":
            raise ArgumentError("An order that merges by arrival has no one tree. Plan at level 1.")
        return cls(terms, _unfold(source, terms))

    def difference(self, other: Any) -> Difference | None:
        """Where this tree first parts from another `Tree`, an `Order` or a plan; None if nowhere."""
        other = Tree.of(other, self.terms)
        if other.terms != self.terms:
            raise ArgumentError(f"The trees add {self.terms} and {other.terms} terms.")
        if self == other:
            return None
        # Both are numbered by size, so they agree on every step before the first that differs.
        ours = next(j for j, (a, b) in enumerate(zip(self.steps, other.steps)) if a != b)
        theirs = next(j for j, step in enumerate(other.steps) if self.steps[ours][0] in step)
        return Difference(self._text(self.terms + ours, 80), other._text(self.terms + theirs, 80))

    def _text(self, node: int, limit: int) -> str:
        """`(0+1)` is one addition, and `[0+1+2]` one wide step."""
        texts = [str(term) for term in range(self.terms)]
        for step in self.steps[: node - self.terms + 1]:
            inner = "+".join(texts[child] for child in step)
            inner = (
                inner
                if len(inner) <= limit
                else f"{inner[: limit // 2]} ... {inner[-limit // 2 :]}"
            )
            texts.append(f"({inner})" if len(step) == 2 else f"[{inner}]")
        return texts[node]

    def __repr__(self) -> str:
        widest = max(map(len, self.steps), default=0)
        summary = (
            f"Tree of {self.terms} terms in {len(self.steps)} steps"
            + f", up to {widest} at once" * (widest > 2)
        )
        return f"{summary}: {self._text(self.terms + len(self.steps) - 1, _PRINTED_CHARACTERS)}"


def _unfold(order: Order, terms: int) -> tuple[tuple[int, ...], ...]:
    """Follows `order` on the terms' numbers instead of their values."""
    steps: list[tuple[int, ...]] = []

    def join(*nodes: Any) -> Any:
        present = tuple(node for node in nodes if node is not None)
        if len(present) < 2:
            return present[0] if present else None
        steps.append(present)
        return terms + len(steps) - 1

    def combine(nodes: Sequence[Any], how: str, step: int = 1) -> Any:
        if how != "fold":
            return functools.reduce(
                lambda total, i: join(total, *nodes[i : i + step]), range(0, len(nodes), step), None
            )
        while len(nodes) > 1:
            half = power_of_two_at_least(len(nodes)) // 2
            nodes = [join(*nodes[i::half]) for i in range(half)]
        return join(*nodes)

    def cut(nodes: list[Any], spans: Sequence[int | None], merge: str) -> Any:
        if spans:
            span = spans[0] or len(nodes)
            return combine(
                [cut(nodes[i : i + span], spans[1:], "chain") for i in range(0, len(nodes), span)],
                merge,
            )
        nodes = nodes + [None] * (-len(nodes) % order.step)
        nodes = nodes[order.start % len(nodes) :] + nodes[: order.start % len(nodes)]
        return by_pairs(
            [
                combine(nodes[lane :: order.lanes], order.tree, order.step)
                for lane in range(order.lanes)
            ],
            join,
        )

    cut(list(range(terms)), (order.span, order.inner_span), order.merge)
    return tuple(steps)


def replay(tree: Tree, x: Array) -> Array:
    """Adds flushed float32 `x` along axis 0 as `tree` says."""
    if not tree.steps:
        return round_sum(x[0])
    zero = tree.terms + len(tree.steps)
    width = max(map(len, tree.steps))
    table = np.full((len(tree.steps), width + 1), zero, np.int32)
    for row, step in zip(table, tree.steps):
        # As on the cube: first the accumulator, if there is one, and then the step's terms.
        *rest, latest = sorted(step)
        children = [latest, *rest] if latest >= tree.terms else [zero, *rest, latest]
        row[: len(children)] = children

    def run(values: Array, table: Array) -> Array:
        def take_step(j: Array, values: Array) -> Array:
            accumulator, *terms = (values[child] for child in lax.unstack(table[j]))
            return lax.dynamic_update_index_in_dim(
                values, wide_step(accumulator, [t.astype(F64) for t in terms]), tree.terms + j, 0
            )

        return lax.fori_loop(0, len(tree.steps), take_step, values)[zero - 1]

    values = jnp.concatenate([x, jnp.zeros((len(tree.steps) + 1, *x.shape[1:]), F32)])
    return as_one_kernel(run, Spec(x.shape[1:], F32), values, table)
