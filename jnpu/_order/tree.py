"""A summation tree written out in full: what `jnpu.reveal` finds, and what a form stands for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, Spec
from .._errors import ArgumentError
from .._numerics.rounding import round_sum
from .additions import by_pairs, wide_step
from .form import Cut, Form, lower, races
from .hints import as_one_kernel
from .order import Order, power_of_two_at_least

_PRINTED_CHARACTERS = 600

Steps = tuple[tuple[int, ...], ...]
Vertex = int | None
"""The number of a term or of a step. None stands for a zero, which is not added."""


class Difference(NamedTuple):
    """The smallest sum that one tree forms and the other does not."""

    ours: str
    theirs: str

    def __str__(self) -> str:
        return f"This tree forms {self.ours}, where the other forms {self.theirs}."


@dataclasses.dataclass(frozen=True, repr=False)
class Tree:
    """Which terms are added to which. Equal trees compare equal, however they were built.

    Args:
        terms: how many there are. They are numbered from 0.
        steps: what each step adds. Step `j` has the number `terms + j`. More than two are added at
            once, as one wide sum with one rounding.

    Example:
        >>> import jnpu
        >>> jnpu.Tree(4, ((0, 2), (1, 3), (4, 5))) == jnpu.Tree.of(jnpu.Order(tree="fold"), 4)
        True
    """

    terms: int
    steps: Steps

    def __post_init__(self) -> None:
        used = sorted(child for step in self.steps for child in step)
        looks_back = all(
            len(step) > 1 and max(step) < self.terms + j for j, step in enumerate(self.steps)
        )
        all_but_the_root = list(range(self.terms + len(self.steps) - 1))
        if self.terms < 1 or not looks_back or used != all_but_the_root:
            raise ArgumentError(
                "The steps must use every term and every earlier step exactly once."
            )
        object.__setattr__(self, "steps", _renumbered(self.terms, self.steps))

    @classmethod
    def of(cls, source: Any, terms: int | None = None) -> Self:
        """The tree of an order.

        Args:
            source: an `Order`, or a `jnpu.plan`, whose first output is taken.
            terms: how many an `Order` adds.

        Example:
            >>> import jnpu
            >>> jnpu.Tree.of(jnpu.Order(step=4), 6)
            Tree of 6 terms in 2 steps, up to 4 at once: [[0+1+2+3]+4+5]
        """
        if isinstance(source, cls):
            return source
        if getattr(source, "stages", None):
            terms = source.stages[0].terms
            source = source.order
        if not isinstance(source, Order) or terms is None:
            raise ArgumentError(
                "Expected a Tree, the plan of a float reduction, or an Order with its terms."
            )
        form = lower(source, terms)
        if races(form):
            raise ArgumentError("An order that merges by arrival has no one tree. Plan at level 1.")
        return cls(terms, unfold(form))

    def difference(self, other: Any) -> Difference | None:
        """Where this tree first parts from another; None if nowhere.

        Args:
            other: a `Tree`, an `Order` or a plan.

        Example:
            >>> import jnpu
            >>> print(jnpu.Tree.of(jnpu.Order(span=2), 4).difference(jnpu.Order()))
            This tree forms (2+3), where the other forms ((0+1)+2).
        """
        other = Tree.of(other, self.terms)
        if other.terms != self.terms:
            raise ArgumentError(f"The trees add {self.terms} and {other.terms} terms.")
        if self == other:
            return None
        # Both are numbered by size, so they agree on every step before the first that differs.
        ours = next(j for j, (a, b) in enumerate(zip(self.steps, other.steps)) if a != b)
        theirs = next(j for j, step in enumerate(other.steps) if self.steps[ours][0] in step)
        return Difference(self._text(self.terms + ours, 80), other._text(self.terms + theirs, 80))

    def _text(self, vertex: int, limit: int) -> str:
        """`(0+1)` is one addition, and `[0+1+2]` one wide step."""
        texts = [str(term) for term in range(self.terms)]
        for step in self.steps[: vertex - self.terms + 1]:
            inner = "+".join(texts[child] for child in step)
            if len(inner) > limit:
                inner = f"{inner[: limit // 2]} ... {inner[-limit // 2 :]}"
            texts.append(f"({inner})" if len(step) == 2 else f"[{inner}]")
        return texts[vertex]

    def __repr__(self) -> str:
        summary = f"Tree of {self.terms} terms in {len(self.steps)} steps"
        widest = max(map(len, self.steps), default=0)
        if widest > 2:
            summary += f", up to {widest} at once"
        root = self.terms + len(self.steps) - 1
        return f"{summary}: {self._text(root, _PRINTED_CHARACTERS)}"


def _renumbered(terms: int, steps: Steps) -> Steps:
    """Numbers the steps by how many terms they cover, and then by their first term."""
    first = list(range(terms))
    size = [1] * terms
    for step in steps:
        first.append(min(first[child] for child in step))
        size.append(sum(size[child] for child in step))
    ranked = sorted(range(len(size)), key=lambda vertex: (size[vertex], first[vertex]))
    number = {vertex: rank for rank, vertex in enumerate(ranked)}
    children = [sorted(steps[vertex - terms], key=first.__getitem__) for vertex in ranked[terms:]]
    return tuple(tuple(number[child] for child in step) for step in children)


def unfold(form: Form, leading_zeros: int = 0) -> Steps:
    """Follows `form` on the terms' numbers instead of their values, after `leading_zeros` zeros."""
    terms = form.terms - leading_zeros
    steps: list[tuple[int, ...]] = []

    def join(*vertices: Vertex) -> Vertex:
        present = tuple(vertex for vertex in vertices if vertex is not None)
        if len(present) < 2:
            return next(iter(present), None)
        steps.append(present)
        return terms + len(steps) - 1

    def combine(vertices: Sequence[Vertex], how: str, step: int = 1) -> Vertex:
        if how == "fold":
            while len(vertices) > 1:
                half = power_of_two_at_least(len(vertices)) // 2
                vertices = [join(*vertices[i::half]) for i in range(half)]
        total = None
        for i in range(0, len(vertices), step):
            total = join(total, *vertices[i : i + step])
        return total

    def follow(form: Form, vertices: list[Vertex]) -> Vertex:
        if isinstance(form, Cut):
            partials = []
            begin = 0
            for inner in form.slices():
                partials.append(follow(inner, vertices[begin : begin + inner.terms]))
                begin += inner.terms
            return combine(partials, form.merge)
        whole_steps = vertices + [None] * (-len(vertices) % form.step)
        rotated = whole_steps[form.start :] + whole_steps[: form.start]
        lanes = [rotated[lane :: form.lanes] for lane in range(form.lanes)]
        return by_pairs([combine(lane, form.tree, form.step) for lane in lanes], join)

    follow(form, [*[None] * leading_zeros, *range(terms)])
    return tuple(steps)


def replay(tree: Tree, x: Array) -> Array:
    """Adds flushed float32 `x` along axis 0 as `tree` says."""
    if not tree.steps:
        return round_sum(x[0])
    # `values` holds the terms, then the result of each step, and last a zero that pads short steps.
    values = jnp.concatenate([x, jnp.zeros((len(tree.steps) + 1, *x.shape[1:]), F32)])
    zero = len(values) - 1
    table = np.full((len(tree.steps), 1 + max(map(len, tree.steps))), zero, np.int32)
    for row, step in zip(table, tree.steps):
        # As on the cube: first the accumulator, if there is one, and then the step's terms.
        *rest, latest = sorted(step)
        children = [latest, *rest] if latest >= tree.terms else [zero, *rest, latest]
        row[: len(children)] = children

    def take_steps(values: Array, table: Array) -> Array:
        def take_step(j: Array, values: Array) -> Array:
            accumulator, *terms = (values[child] for child in lax.unstack(table[j]))
            total = wide_step(accumulator, [term.astype(F64) for term in terms])
            return lax.dynamic_update_index_in_dim(values, total, tree.terms + j, 0)

        return lax.fori_loop(0, len(tree.steps), take_step, values)[zero - 1]

    return as_one_kernel(take_steps, Spec(x.shape[1:], F32), values, table)
