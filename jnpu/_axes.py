"""Along which axes an operation acts: all that the analyses need to know of how it moves data."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

Label = Hashable
Labels = tuple[Label, ...]


class Action(enum.Enum):
    """How the elements along an axis meet or move."""

    SUM = "adds them, or weighs them by their sum"
    SELECT = "picks among them, as a maximum does"
    PREFIX = "gives each one a result from those up to it"
    PLACE = "gives each one a result that depends on its place, but not on the others"
    WINDOW = "slides a window over them"
    SLICE = "takes some of them, from a fixed place"
    JOIN = "puts several runs of them end to end, or takes those apart"
    PAD = "puts other values round them"
    INDEX = "addresses them by the values of another operand"
    SCATTER = "sends each one where the values of another operand say"
    GROUPS = "treats consecutive runs of them alike, whose lengths are another operand"
    OTHER = "anything else"


class Axes(NamedTuple):
    """A label for each axis of each operand and result, as in `einsum`.

    Axes with one label line up, and those of size 1 broadcast. Along a label that has no action,
    element `i` of a result depends only on element `i` of each operand.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    actions: Mapping[Label, Action]

    @classmethod
    def aligned(
        cls,
        ranks: Sequence[int],
        along: Sequence[int] = (),
        action: Action = Action.OTHER,
        results: int = 1,
    ) -> Self:
        """Axis `i` of every array has the label `i`. The operation acts `along` some of them."""
        rank = max(ranks)
        inputs = tuple(tuple(range(own)) for own in ranks)
        return cls(inputs, (tuple(range(rank)),) * results, {axis % rank: action for axis in along})

    @classmethod
    def trailing(cls, rank: int, inputs: Sequence[str], output: str, **actions: Action) -> Self:
        """Letters label the last axes of arrays of one rank, whose leading axes line up."""

        def labels(letters: str) -> Labels:
            return (*range(rank - len(letters)), *letters)

        return cls(tuple(map(labels, inputs)), (labels(output),), dict(actions.items()))
