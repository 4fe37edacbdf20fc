"""The ways in which a step may act along the tokens, so that a longer call only extends its result.

Tokens may look back. Sums and maxima over all of them count as harmless if a mask can hide the
later ones; whether it does depends on its values, which the audit does not have.
"""

from collections.abc import Sequence

from .._axes import Action, Axes, Label
from .._dtypes import is_inexact
from .._order.order import cdiv
from .._order.windows import Window
from .._walk.signatures import windows_of
from .paired import PairedStep
from .tracks import Coupled, Coupling, Layout, Masking, Track, common

_TOKENS = Layout(1, 1)


def _window(step: PairedStep, label: Label, axis: int) -> Window:
    params = step.node.params
    if "window_dimensions" in params:
        return windows_of(params)[axis]
    assert isinstance(label, tuple)  # ("space", i)
    _, number = label
    if "op" in params:
        window: Window = params["op"].windows[number]
        return window
    return Window(1, params["window_strides"][number], params["padding"][number])


def _joined(step: PairedStep, axis: int, layout: Layout) -> list[Layout | None]:
    """Only one of the pieces may grow. What follows it moves as it grows."""
    pieces = step.inputs if step.name == "concatenate" else step.outputs
    growing = [i for i, piece in enumerate(pieces) if axis in piece.growing]
    if step.name == "tile" or len(growing) != 1:
        raise Coupled
    after = sum(piece.small[axis] for piece in pieces[growing[0] + 1 :])
    change = after if step.name == "concatenate" else -after
    return [layout._replace(overhang=max(0, layout.overhang + change))] * len(step.outputs)


def _sliced(step: PairedStep, axis: int, layout: Layout) -> Layout | None:
    if axis not in step.outputs[0].growing:
        return None  # The first tokens, or the last.
    small, large = step.parameter("start_indices")
    if small[axis] != large[axis]:
        raise Coupled
    dropped = step.inputs[0].small[axis] - step.node.params["limit_indices"][axis]
    return layout._replace(overhang=max(0, layout.overhang - dropped))


def takes_the_last(step: PairedStep) -> bool:
    """Whether a step cuts out a fixed number of tokens, at a place that need not be fixed."""
    if step.name not in ("slice", "dynamic_slice", "split", "gather"):
        return False
    (source, *_), result = step.inputs, step.outputs[-1]
    if len(result.growing) >= len(source.growing):
        return False
    if step.name == "slice":
        small, large = step.parameter("start_indices")
        return bool(small != large)
    return True


def may_look_ahead(step: PairedStep, axes: Axes, tracks: Sequence[Track]) -> bool:
    """Whether a gather takes other tokens' values, at places that it computes from positions."""
    source, indices = tracks[:2]
    if step.name != "gather" or not step.inputs[1].growing:
        return False
    along_tokens = any(axes.actions.get(axis) is Action.INDEX for axis in source.layouts)
    is_table = source.masking is Masking.POSITIONS or bool(step.inputs[0].constants)
    holds_tokens = is_inexact(step.inputs[0].dtype) and not is_table
    return along_tokens and holds_tokens and indices.masking is Masking.POSITIONS


def _padded(step: PairedStep, axis: int, layout: Layout) -> Layout:
    (before, after, _), (other_before, _, _) = (
        each[axis] for each in step.parameter("padding_config")
    )
    if before != other_before:
        raise Coupled
    return layout._replace(overhang=max(0, layout.overhang + after))


def act(
    step: PairedStep,
    action: Action,
    label: Label,
    axis: int,
    layouts: Sequence[Layout | None],
    masking: Masking,
) -> list[Layout | None]:
    """The layout of each result along `label`, given those of the operands that have it."""
    layout = common(layouts) or _TOKENS
    results = len(step.outputs)
    if layout.shuffle or layout.outer != 1:
        raise Coupled
    adds_up = action is Action.SCATTER and step.name != "scatter"
    if (action in (Action.SUM, Action.SELECT) or adds_up) and masking is not Masking.MASKED:
        raise Coupled(Coupling.UNMASKED)
    match action:
        case (
            Action.SUM
            | Action.SELECT
            | Action.PREFIX
            | Action.PLACE
            | Action.INDEX
            | Action.SCATTER
        ):
            return [layout] * results
        case Action.JOIN:
            return _joined(step, axis, layout)
        case Action.SLICE:
            return [_sliced(step, axis, layout)]
        case Action.PAD:
            return [_padded(step, axis, layout)]
        case Action.WINDOW:
            window = _window(step, label, axis)
            overhang = cdiv(max(0, layout.overhang + window.padding[1]), window.stride)
            return [layout._replace(overhang=overhang)] * results
    raise Coupled
