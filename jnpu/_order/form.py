"""What an `Order` means for a given number of terms, as a small nested form.

This is the only place that reads an order's cuts. Each executor runs a form or refuses it. Cuts,
rotations and lanes that change nothing are removed, so the audit can compare forms for equality.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from .._errors import UnmodelledOpError
from .order import Merge, Order, TreeKind, power_of_two_at_least, round_up


class Run(NamedTuple):
    """Consecutive terms that are not cut. The other fields are those of `Order`."""

    terms: int
    start: int
    step: int
    lanes: int
    tree: TreeKind


class Part(NamedTuple):
    """Consecutive slices that each have the same form."""

    form: "Form"
    repeats: int


class Cut(NamedTuple):
    """Two or more slices, whose partial sums are merged."""

    terms: int
    parts: tuple[Part, ...]
    merge: Merge

    def slices(self) -> Iterator["Form"]:
        for form, repeats in self.parts:
            yield from itertools.repeat(form, repeats)


Form: TypeAlias = Run | Cut


def _run(terms: int, like: Order | Run) -> Run:
    if terms <= 1 or (terms == 2 and like.step == 1):
        return Run(terms, 0, 1, 1, "chain")  # One addition commutes.
    widest = power_of_two_at_least(terms)
    lanes = min(like.lanes, widest)
    two_in_each_lane = like.step == 1 and lanes > 1 and terms <= 2 * lanes
    return Run(
        terms,
        start=like.start % round_up(terms, like.step),
        step=min(like.step, widest),
        lanes=lanes,
        tree="fold" if two_in_each_lane else like.tree,
    )


def _cut(parts: Iterable[Part], merge: Merge) -> Form:
    """Drops empty parts and joins equal neighbours. A lone slice is no cut."""
    present = [part for part in parts if part.repeats and part.form.terms]
    slices = sum(part.repeats for part in present)
    first = present[0].form
    if slices == 1:
        return first
    if slices == 2:
        merge = "chain"  # One addition commutes.
    neighbours = itertools.groupby(present, key=lambda part: part.form)
    joined = tuple(Part(form, sum(part.repeats for part in group)) for form, group in neighbours)
    return Cut(sum(form.terms * repeats for form, repeats in joined), joined, merge)


def _slice(order: Order, terms: int) -> Form:
    """One slice, in its pieces of `inner_span` terms."""
    piece = order.inner_span
    if piece is None or terms <= piece:
        return _run(terms, order)
    whole, rest = divmod(terms, piece)
    if order.join and rest:
        whole -= 1
        rest += piece
    return _cut([Part(_run(piece, order), whole), Part(_run(rest, order), 1)], "chain")


@functools.lru_cache(maxsize=8192)
def lower(order: Order, terms: int) -> Form:
    """The form of `order` over so many terms."""
    span = order.span
    if span is None or terms <= span:
        return _slice(order, terms)
    longer_span = span + (order.inner_span or 0)
    parts = []
    for length, most in ((longer_span, order.longer), (span, terms)):
        whole = min(most, terms // length)
        parts.append(Part(_slice(order, length), whole))
        terms -= whole * length
        if whole < most:
            break
    return _cut([*parts, Part(_slice(order, terms), 1)], order.merge)


def head(form: Form, terms: int) -> Form:
    """The form of the first `terms` terms, if all that follow them are zeros."""
    if terms >= form.terms:
        return form
    if isinstance(form, Run):
        # A run that begins among the zeros reaches the first term first.
        return _run(terms, form if form.start < terms else form._replace(start=0))
    parts = []
    for inner, repeats in form.parts:
        whole = min(repeats, terms // inner.terms)
        parts.append(Part(inner, whole))
        terms -= whole * inner.terms
        if whole < repeats:
            parts.append(Part(head(inner, terms), 1) if terms else Part(inner, 0))
            break
    return _cut(parts, form.merge)


def races(form: Form) -> bool:
    return isinstance(form, Cut) and form.merge == "arrival"


def slices_of(form: Form) -> list[Form]:
    """The slices of a cut, or a run as its own only slice."""
    return list(form.slices()) if isinstance(form, Cut) else [form]


def refusal(executor: str, form: Form) -> UnmodelledOpError:
    return UnmodelledOpError(f"jnpu's {executor} cannot add in the order {form}.")


def even_slices(executor: str, form: Form) -> Run:
    """The first slice, for an executor that takes only equal runs and a shorter last one."""
    *whole, last = slices_of(form)
    first = whole[0] if whole else last
    if not isinstance(first, Run) or first.start or any(other != first for other in whole):
        raise refusal(executor, form)
    if last.terms > first.terms or last != _run(last.terms, first):
        raise refusal(executor, form)
    return first
