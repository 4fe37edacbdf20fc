"""The few ways in which a step may act along the batch axis and still keep the samples apart.

They all move whole runs of the batch, as in `concatenate([x, y])` and the `split` that undoes it.
"""

from collections.abc import Sequence

from .._axes import Action
from .paired import PairedStep, Sizes
from .tracks import Coupled, Coupling, Layout, common

_PLACED = (Action.PLACE, Action.SLICE, Action.PAD, Action.INDEX)


def _runs(numbers: tuple[int, int], inner: int, sizes: Sizes) -> int:
    """How many runs of the whole batch so many items are."""
    share = sizes.share(*numbers)
    if share is None or share % inner:
        raise Coupled
    return share // inner


def act(
    step: PairedStep, action: Action, axis: int, layouts: Sequence[Layout | None], sizes: Sizes
) -> list[Layout | None]:
    """The layout of each result along `axis`, given those of the operands that have that axis."""
    if action in _PLACED and not any(value.growing for value in step.inputs):
        raise Coupled(Coupling.PLACE)
    if step.name not in ("concatenate", "split", "tile", "slice"):
        raise Coupled
    source = step.inputs[0]
    if step.name == "tile" and axis not in source.growing:
        return [Layout(1, source.small[axis])]
    known = common(layout and layout._replace(outer=1) for layout in layouts)
    if known and known.shuffle:
        raise Coupled
    inner = int(known.inner) if known else 1
    if step.name == "slice":
        small, large = step.parameter("start_indices")
        _runs((small[axis], large[axis]), inner, sizes)
        if step.node.params["strides"] and step.node.params["strides"][axis] != 1:
            raise Coupled
    runs = [_runs(value.sizes(axis), inner, sizes) for value in (*step.inputs, *step.outputs)]
    if known is None and step.name != "concatenate":
        return [None] * len(step.outputs)
    return [Layout(outer, inner) for outer in runs[len(step.inputs) :]]
