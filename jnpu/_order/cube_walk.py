"""A form as the loops over K that the cube runs."""

import itertools
from typing import NamedTuple, Self

from .form import Cut, Form, Run, refusal, slices_of
from .schedule import Schedule

WINDOW = 16
"""The terms that one pass of the innermost loop reads, unless a step has more."""


class Walk(NamedTuple):
    """A chain of slices, each a chain of pieces, each a chain of steps.

    Attributes:
        edges: piece `p` has the terms from `edges[p]` up to `edges[p + 1]`.
        first_pieces: slice `s` has the pieces from `first_pieces[s]` up to `first_pieces[s + 1]`.
        width: the terms that one pass reads.
    """

    step: int
    edges: tuple[int, ...]
    first_pieces: tuple[int, ...]
    width: int

    @property
    def ragged(self) -> bool:
        """Whether some piece ends inside a window."""
        return any(edge % self.width for edge in self.edges)

    @property
    def ragged_inside(self) -> bool:
        """Whether a piece other than the last does."""
        return any(edge % self.width for edge in self.edges[:-1])

    @classmethod
    def of(cls, form: Form) -> Self:
        """Refuses what one accumulator cannot do: lanes, folds, and a rotation within a cut."""
        slices = slices_of(form)
        pieces = [slices_of(each) for each in slices]
        runs = [piece for piece in itertools.chain(*pieces) if isinstance(piece, Run)]
        cuts = [each for each in (form, *slices) if isinstance(each, Cut)]
        if len(runs) < sum(map(len, pieces)) or any(cut.merge != "chain" for cut in cuts):
            raise refusal("cube", form)
        if any(run.lanes > 1 or run.tree != "chain" or (run.start and cuts) for run in runs):
            raise refusal("cube", form)

        edges = [0, *itertools.accumulate(run.terms for run in runs)]
        # A run has a smaller step only if it is too short to fill one.
        step = max(run.step for run in runs)
        edges[-1] = max(edges[-1], WINDOW, step)  # The operands are padded to one window.
        first_pieces = (0, *itertools.accumulate(map(len, pieces)))
        # More than four roundings in a row leave the CPU waiting on each.
        width = max(step, min(WINDOW, 4 * step))
        if width % step or runs[0].start % width:
            raise refusal("cube", form)
        return cls(step, tuple(edges), first_pieces, width)

    @classmethod
    def of_schedule(cls, schedule: Schedule) -> Self:
        """Its orders may differ only in where they start."""
        walk, *others = dict.fromkeys(map(cls.of, schedule.forms))
        if others:
            raise refusal("cube", schedule.forms[-1])
        return walk
