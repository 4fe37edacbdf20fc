"""Gathers, scatters and sorts along the samples that still keep them apart.

A mixture of experts sorts the rows of all samples by expert, multiplies each run by its expert's
weights, and puts the rows back. No row's value depends on another sample's.
"""

import math
from collections.abc import Callable, Sequence

from .._axes import Action, Axes, Label
from .paired import PairedStep, PairedValue
from .tracks import (
    Columns,
    Constant,
    Counts,
    Coupled,
    Integers,
    Layout,
    Pointer,
    Positions,
    Shuffle,
    Track,
    common,
)


def _columns(indices: Track) -> list[Track]:
    return list(indices.fact.tracks) if isinstance(indices.fact, Columns) else [indices]


def own_rows(step: PairedStep, tracks: Sequence[Track]) -> tuple[int, Layout, Track] | None:
    """Whether a gather's or a scatter's indices keep each sample to its own rows of the operand.

    If so, gives that axis of the operand, its layout, and the indices without their pending blame.
    """
    assert step.axes is not None
    operand, indices = tracks[:2]
    _, dropped, addressed, _, _ = step.node.params["dimension_numbers"]
    columns = _columns(indices)
    if len(columns) != len(addressed):
        return None
    for number, (axis, column) in enumerate(zip(addressed, columns)):
        if axis not in step.inputs[0].growing or axis not in dropped:
            continue
        if not isinstance(column.fact, Pointer) or not column.layouts:
            continue
        target = column.fact.target
        if operand.layouts.get(axis, target) != target or not _spans(step, axis, column):
            continue
        blame = indices.blame
        for other in columns[:number] + columns[number + 1 :]:
            blame |= other.pending
        return axis, target, Track(indices.layouts, blame)
    return None


def _spans(step: PairedStep, axis: int, column: Track) -> bool:
    """Whether the operand has as many samples along `axis` as the pointer has."""
    assert isinstance(column.fact, Pointer)
    target = column.fact.target
    index_axis, own = next(iter(column.layouts.items()))
    sizes = zip(step.inputs[0].sizes(axis), step.inputs[1].sizes(index_axis))
    return all(
        rows * own.outer * own.inner == count * target.outer * target.inner for rows, count in sizes
    )


def without_actions(axes: Axes, axis: int) -> Axes:
    """The axes of a gather or a scatter that keeps to `own_rows`, where no samples meet."""
    harmless: list[Label] = [axis]
    harmless += [label for label, action in axes.actions.items() if action is Action.SCATTER]
    actions = {label: action for label, action in axes.actions.items() if label not in harmless}
    return axes._replace(actions=actions)


def counts(step: PairedStep, tracks: Sequence[Track]) -> Counts | None:
    """Recognises `bincount`: ones, added to zeros at the given numbers."""
    if step.name != "scatter-add" or len(step.outputs[0].small) != 1 or step.outputs[0].growing:
        return None
    zeros, numbers, ones = tracks
    if (zeros.fact, ones.fact) != (Constant(0), Constant(1)) or zeros.pending or ones.pending:
        return None
    if isinstance(numbers.fact, Integers) and numbers.fact.natural and not numbers.pending:
        return Counts(numbers.fact.origin)
    return None


def grouped_by_own_keys(step: PairedStep, rows: Track, sizes: Track) -> bool:
    """Whether the groups of a ragged product are the runs of equal keys that a sort left."""
    shuffle = rows.layouts[0].shuffle if 0 in rows.layouts else None
    takes_totals = step.name != "ragged_dot_general"
    return shuffle is not None and sizes.fact == Counts(shuffle.keys, takes_totals)


def is_arange(track: Track) -> bool:
    """Whether element `i` is `i`."""
    if isinstance(track.fact, Pointer) and track.fact.every:
        return not any(layout.shuffle for layout in track.layouts.values())
    return isinstance(track.fact, Positions)


def sorting_order(track: Track) -> Layout | None:
    """If `track` is the `argsort` that a shuffle came from, the shuffled layout."""
    if not isinstance(track.fact, Pointer) or not track.fact.every or track.fact.target.shuffle:
        return None
    return next((layout for layout in track.layouts.values() if layout.shuffle), None)


def undoing(shuffled: Layout) -> Pointer:
    """The inverse of an `argsort`: for each row, its place among the shuffled ones."""
    return Pointer(shuffled, int(shuffled.inner))


def sort(step: PairedStep, tracks: Sequence[Track], suspect: Callable[[], int]) -> list[Track]:
    """A stable sort along the samples. `suspect()` gives the blame for mixing them here."""
    params = step.node.params
    axis = params["dimension"]
    keys = tracks[0]
    value: PairedValue = step.inputs[0]
    is_vector = math.prod(value.small) == value.small[axis]
    if not is_vector or not params["is_stable"] or params["num_keys"] != 1 or not keys.layouts:
        raise Coupled
    layout = keys.layouts[axis]
    if sorting_order(keys):
        after = layout._replace(shuffle=None)
        blame = keys.blame
        place = undoing(layout)
    elif layout.shuffle is None and layout.inner == int(layout.inner):
        origin = keys.fact.origin if isinstance(keys.fact, Integers) else value
        after = layout._replace(shuffle=Shuffle(step, origin, suspect()))
        blame = keys.blame | keys.pending
        place = Pointer(layout, int(layout.inner), every=True)
    else:
        raise Coupled

    results = []
    for track in tracks:
        fact = track.fact if isinstance(track.fact, Integers | Pointer | Constant) else None
        if is_arange(track):
            fact = place
        else:
            common([layout, track.layouts.get(axis)])
        results.append(Track({axis: after}, blame | track.blame, fact, track.pending))
    return results
