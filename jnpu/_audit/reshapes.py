"""Where the samples lie after a reshape: each keeps its stride in the flat array."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from .paired import PairedStep, PairedValue, Sizes
from .tracks import Constant, Coupled, Flattened, Layout, Layouts, Track


def _ratio(before: PairedValue, old: slice, after: PairedValue, new: slice) -> Fraction:
    """The product of some old axes over that of some new ones, which must not follow the size."""
    shapes = ((before.small, after.small), (before.large, after.large))
    small, large = (Fraction(math.prod(a[old]), math.prod(b[new]) or 1) for a, b in shapes)
    if small != large or not small:
        raise Coupled
    return small


def _moved(
    layout: Layout, before: PairedValue, old: int, after: PairedValue, new: int, whole: bool
) -> Layout:
    leading = _ratio(before, slice(old), after, slice(new))
    trailing = _ratio(before, slice(old + 1, None), after, slice(new + 1, None))
    if leading == trailing == 1:
        return layout
    outer = layout.outer * leading
    inner = layout.inner * trailing
    if layout.shuffle or outer.denominator != 1 or (whole and inner.denominator != 1):
        raise Coupled
    overhang = math.ceil(layout.overhang * trailing)
    return Layout(int(outer), int(inner) if inner.denominator == 1 else inner, overhang=overhang)


def _possible(value: PairedValue, axis: int, sizes: Sizes) -> Iterator[Layout]:
    """The layouts that an axis could have, the samples' items together first."""
    share = sizes.share(*value.sizes(axis)) or 1
    return (Layout(outer, share // outer) for outer in range(1, share + 1) if share % outer == 0)


def reshaped(
    layouts: Layouts, before: PairedValue, after: PairedValue, sizes: Sizes, whole: bool
) -> Layouts:
    """The layouts of `after`. With `whole`, an item of an axis may not hold several samples."""
    if len(before.growing) != len(after.growing):
        raise Coupled
    result = {}
    for old, new in zip(before.growing, after.growing):
        if old in layouts:
            result[new] = _moved(layouts[old], before, old, after, new, whole)
            continue
        # The array is the same all along the old axis. That stays so unless others are merged in.
        for layout in _possible(before, old, sizes):
            try:
                moved = _moved(layout, before, old, after, new, whole)
            except Coupled:
                continue
            if moved.outer > layout.outer or moved.inner > layout.inner:
                result[new] = moved
            break
        else:
            raise Coupled
    return result


def flat_value(value: PairedValue) -> PairedValue:
    return PairedValue((math.prod(value.small),), (math.prod(value.large),), value.dtype, (0,), ())


def transposed(value: PairedValue, order: Sequence[int]) -> PairedValue:
    small, large = (tuple(shape[axis] for axis in order) for shape in (value.small, value.large))
    growing = tuple(sorted(order.index(axis) for axis in value.growing))
    return PairedValue(small, large, value.dtype, growing, ())


def elementwise_on_flattened(step: PairedStep, tracks: Sequence[Track]) -> Track | None:
    """The result, if the samples cut across the axes of all operands in one way."""
    facts = {track.fact for track in tracks if isinstance(track.fact, Flattened)}
    if len(facts) != 1 or len(step.outputs) != 1:
        return None
    blame = 0
    pending = 0
    for track, value in zip(tracks, step.inputs):
        if track.fact in facts and value.small == step.outputs[0].small:
            pending |= track.pending
        elif isinstance(track.fact, Constant) or set(value.small) <= {1}:
            blame |= track.pending
        else:
            return None
        blame |= track.blame
    return Track({}, blame, facts.pop(), pending, max(track.masking for track in tracks))
