"""Compares a sample's order of additions between runs, places and batch sizes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._axes import Label
from .._dtypes import Spec
from .._order.form import Form, head, lower
from .._order.order import Order
from .._plan.plan import Stage
from .uses import Use

_LISTED_SWITCHES = 16


class Side(NamedTuple):
    """One sample in one call of an op.

    Attributes:
        specs: the operands, and then the output.
        sample: its number `along` one growing axis. Along any other, it is the first.
        padding: how many masked terms stand before its own.
    """

    size: int
    specs: Sequence[Spec]
    stage: Stage
    sample: int = 0
    along: Label = None
    padding: int = 0


class Disagreement(NamedTuple):
    """One output is added in two `orders`, or in the order of arrival, on the two `sides`."""

    sides: tuple[Side, Side]
    orders: tuple[Order, Order]
    switches: tuple[int, ...] = ()


def first_samples(use: Use, size: int, specs: Sequence[Spec] | None = None) -> list[Side]:
    """The first sample at one size, in each of the op's stages."""
    specs = use.specs(size) if specs is None else specs
    return [Side(size, specs, stage) for stage in use.stages(specs)]


@functools.lru_cache(maxsize=256)
def _edges(size: int, step: int, most: int) -> np.ndarray:
    """The first and last index of each tile along an axis.

    Orders repeat after one tile for each core, apart from the last tiles, so `most` are enough.
    """
    starts = np.arange(0, size, step)[:most]
    ends = np.minimum(starts + step, size) - 1
    return np.unique([*starts, *ends, size - 1])


def _choices(use: Use, side: Side) -> np.ndarray:
    """Which of the stage's orders the sample's outputs take, at the edges of the tiles."""
    if side.stage.uniform:
        return np.zeros(1, int)
    soc = use.device.soc
    shape = side.specs[-1].shape
    steps = [*[1] * len(shape), *soc.matmul.tile][-len(shape) :]
    flat = np.zeros(1, np.int64)
    for size, step, label in zip(shape, steps, use.axes.outputs[0]):
        if label in use.growing:
            # Item `i` of run `o` of sample `s` has the index `(o * samples + s) * inner + i`.
            outer, inner = map(int, use.layout(label)[:2])
            sample = side.sample if label == side.along else 0
            runs = _edges(outer, 1, soc.cube_cores) * (size // outer) + sample * inner
            indices = np.add.outer(runs, _edges(inner, step, soc.cube_cores)).ravel()
        else:
            indices = _edges(size, step, soc.cube_cores)
        flat = np.add.outer(flat * size, np.minimum(indices, size - 1)).ravel()
    return side.stage.choice(*np.unravel_index(flat, side.stage.grid))


def compare(use: Use, left: Side, right: Side) -> Disagreement | None:
    """`right` may have more terms than `left`, which then count as zeros."""
    if 0 in left.specs[-1].shape or not left.stage.terms:
        return None
    if left.stage.variant != right.stage.variant:
        return Disagreement((left, right), (left.stage.order, right.stage.order))
    if left.stage.uniform and right.stage.uniform:
        pairs = [(left.stage.order, right.stage.order)]
    else:
        # One number for each pair of choices, so that each distinct pair is lowered only once.
        count = len(right.stage.orders)
        codes = np.unique(_choices(use, left) * count + _choices(use, right))
        pairs = [
            (left.stage.orders[code // count], right.stage.orders[code % count]) for code in codes
        ]
    for orders in pairs:
        if not _same(orders, left.stage.terms, right.stage.terms):
            return Disagreement((left, right), orders)
    return None


def _same(orders: tuple[Order, Order], live: int, terms: int) -> bool:
    left, right = orders
    if left == right and (live == terms or left.ignores_trailing_zeros):
        return True
    longer: Form = lower(right, terms)
    return lower(left, min(live, terms)) == head(longer, live)


def _may_race(use: Use, sizes: range) -> bool:
    """More terms only add to a race, unless the op says otherwise."""
    assert use.op is not None
    largest = use.specs(sizes[-1])
    if any(stage.races for stage in use.stages(largest)):
        return True
    return use.op.races_at_some_sizes(use.device, largest[:-1])


def race(use: Use, sizes: range) -> Disagreement | None:
    if use.op is None or not _may_race(use, sizes):
        return None
    # A race among few terms may not show, so the sizes of the traces come first.
    traced = [size for size in use.sizes if size <= sizes[-1]]
    for size in itertools.chain(traced, use.sizes_to_plan(sizes)):
        for side in first_samples(use, size):
            if side.stage.races:
                return Disagreement((side, side), (side.stage.order, side.stage.order))
    return None


def between_places(use: Use, first: Side) -> Disagreement | None:
    """Compares the first sample with the last, along each growing axis that is kept."""
    if first.stage.uniform:
        return None
    for size, label in zip(first.specs[-1].shape, use.axes.outputs[0]):
        if label in use.growing:
            layout = use.layout(label)
            last = size // int(layout.outer * layout.inner) - 1
            if last > 0 and (
                found := compare(use, first, first._replace(sample=last, along=label))
            ):
                return found
    return None


def position(use: Use, sizes: range) -> Disagreement | None:
    """The smallest batch whose last sample is computed otherwise than its first.

    Every place is the last at some size, so none is left out.
    """
    sides = (side for size in use.sizes_to_plan(sizes) for side in first_samples(use, size))
    return next(filter(None, (between_places(use, side) for side in sides)), None)


def _keeps_its_tiles(use: Use, before: Stage, after: Stage) -> bool:
    """Whether the first sample plainly takes the same orders, which saves looking at each tile."""
    if before.tail or after.tail or before.variant != after.variant:
        return False
    if (before.orders, before.tile) != (after.orders, after.tile):
        return False
    (axis,) = use.output.axes
    label = use.axes.outputs[0][axis]
    comes_first = use.layout(label).outer == 1 and set(use.output.small[:axis]) <= {1}
    return after.uniform or (comes_first and axis < len(use.output.small) - 1)


def _switches(use: Use, sizes: range) -> Iterator[Disagreement]:
    calls = (first_samples(use, size) for size in use.sizes_to_plan(sizes))
    for earlier, later in itertools.pairwise(calls):
        for before, after in zip(earlier, later):
            if _keeps_its_tiles(use, before.stage, after.stage):
                continue
            if found := compare(use, before, after):
                yield found
                break


def batch(use: Use, sizes: range) -> Disagreement | None:
    """The first batch size at which the first sample's order changes, with the later ones listed.

    Any other sample changes only if this one does, or if `position` finds something.
    """
    found = list(itertools.islice(_switches(use, sizes), _LISTED_SWITCHES))
    if not found:
        return None
    return found[0]._replace(switches=tuple(switch.sides[1].size for switch in found))
