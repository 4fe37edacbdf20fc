"""Compares a token's order of additions between lengths, and with padding in front."""

from collections.abc import Iterator

from .._axes import Label
from .._order.form import Form, Run, lower
from .._order.tree import Tree, unfold
from .orders import Disagreement, Side, between_places, compare, first_samples
from .uses import Use


def _lagging(use: Use) -> list[list[Label]]:
    """Axes that can stay short while another grows, as a decoding step's one query does."""
    if len(use.growing) < 2:
        return []
    leading = use.summed or use.growing
    return [[label for label in use.growing if label != leader] for leader in leading]


def _disagreements(use: Use, sizes: range) -> Iterator[Disagreement | None]:
    lagging = _lagging(use)
    earlier: list[Side] = []
    for size in use.sizes_to_plan(sizes, lagging, sizes[0]):
        sides = first_samples(use, size)
        yield from (compare(use, *pair) for pair in zip(earlier, sides))
        yield from (between_places(use, side) for side in sides)
        for fixed in lagging:
            shorter = first_samples(use, size, use.specs(size, fixed, sizes[0]))
            yield from (compare(use, *pair) for pair in zip(shorter, sides))
        earlier = sides


def length(use: Use, sizes: range) -> Disagreement | None:
    """The first length at which a token is computed otherwise than in a shorter call."""
    return next(filter(None, _disagreements(use, sizes)), None)


def _ignores_leading_zeros(form: Form) -> bool:
    """A chain does, and so does a fold, whose pairs all move together. Steps and lanes do not."""
    return isinstance(form, Run) and (form.start, form.step, form.lanes) == (0, 1, 1)


def padding(use: Use, sizes: range) -> Disagreement | None:
    """The first length at which masked terms in front regroup the others."""
    if not use.summed:
        return None
    earlier: list[Side] = []
    for size in sizes:
        sides = first_samples(use, size)
        for plain, padded in zip(earlier, sides):
            live = plain.stage.terms
            zeros = padded.stage.terms - live
            forms = [lower(side.stage.order, side.stage.terms) for side in (plain, padded)]
            if not live or not zeros or (_same_run(*forms) and _ignores_leading_zeros(forms[1])):
                continue
            if Tree(live, unfold(forms[0])) != Tree(live, unfold(forms[1], zeros)):
                both = plain, padded._replace(padding=zeros)
                return Disagreement(both, (plain.stage.order, padded.stage.order))
        earlier = sides
    return None


def _same_run(shorter: Form, longer: Form) -> bool:
    return isinstance(shorter, Run) and shorter._replace(terms=longer.terms) == longer
