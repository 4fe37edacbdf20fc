"""Whether a mask can have hidden the later tokens in an array.

The audit has no values, so it cannot know that a mask is right. It only refuses a sum or a maximum
over all tokens that no mask has touched.
"""

from collections.abc import Sequence

from .._axes import Action, Axes
from .._dtypes import is_inexact
from .paired import PairedStep, PairedValue
from .tracks import Masking, Track


def of_input(value: PairedValue) -> Masking:
    """Masks are booleans or integers or, if they are added to scores, have the keys last."""
    if not value.growing:
        return Masking.NONE
    keys_last = value.growing[-1] == len(value.small) - 1
    return Masking.MASKED if keys_last or not is_inexact(value.dtype) else Masking.NONE


def at_step(axes: Axes, tracks: Sequence[Track]) -> Masking:
    """A step that acts by place, as causal attention does, has a mask of its own."""
    if Action.PLACE in axes.actions.values():
        return Masking.MASKED
    masking = max((track.masking for track in tracks), default=Masking.NONE)
    meets_data = any(track.layouts and track.masking is Masking.NONE for track in tracks)
    return Masking.NONE if masking is Masking.POSITIONS and meets_data else masking


def of_result(step: PairedStep, axes: Axes, result: PairedValue, masking: Masking) -> Masking:
    """Comparing positions makes a mask. A sum or a lookup in a table ends its effect."""
    if masking is Masking.POSITIONS and result.dtype == bool:
        return Masking.MASKED
    is_lookup = step.name == "gather" and not step.inputs[0].growing
    summed = [label for label, action in axes.actions.items() if action is Action.SUM]
    if is_lookup or any(label not in axes.outputs[0] for label in summed):
        return Masking.NONE
    return masking
