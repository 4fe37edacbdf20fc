"""What the audit knows of each array: where its samples lie, and what its integers mean.

Along a length, read "token" for "sample".
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias


class Coupling(enum.Enum):
    """The ways in which the function itself can tie a result to the others, or to the size."""

    MIXES = enum.auto()
    UNMASKED = enum.auto()
    UNKNOWN = enum.auto()
    PLACE = enum.auto()
    ONE_KEY = enum.auto()
    SIZE = enum.auto()
    LAST_TOKEN = enum.auto()


class Masking(enum.IntEnum):
    """What has gone into an array: nothing of these, the tokens' positions, or a mask."""

    NONE = 0
    POSITIONS = 1
    MASKED = 2


class Coupled(Exception):
    """Raised by a rule for a step that does not keep the samples apart."""

    def __init__(self, how: Coupling = Coupling.MIXES) -> None:
        self.how = how


@dataclasses.dataclass(frozen=True)
class Shuffle:
    """The order that one stable sort gave to rows of all samples, as for a mixture of experts.

    Attributes:
        keys: stands for the values by which they were sorted.
        blame: the finding that applies if the rows never get back to their places.
    """

    sort: Hashable
    keys: Hashable
    blame: int


class Layout(NamedTuple):
    """An axis, as `[outer, samples, inner]` flattened.

    Attributes:
        inner: a fraction if several tokens share an item, as the chunks of a sequence do.
        shuffle: how its items have since been reordered.
        overhang: how many of its last items hold padding, where a longer call has more tokens.
    """

    outer: int
    inner: int | Fraction
    shuffle: Shuffle | None = None
    overhang: int = 0


Layouts: TypeAlias = Mapping[int, Layout]
"""By axis. A growing axis has none while the array is the same all along it, so that any fits."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """Every element is `value`."""

    value: object


@dataclasses.dataclass(frozen=True)
class Integers:
    """Data. Arrays of one `origin` hold the same elements, in some order.

    Attributes:
        natural: whether none is negative.
        bound: a number above all of them, if one is known and none is negative.
    """

    origin: Hashable
    natural: bool = False
    bound: int | None = None


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Each element is the place of one of its own sample's items, on an axis with this layout.

    Attributes:
        reach: it points at one of the first `reach` of the sample's `inner` items.
        every: whether it is `arange`: in unshuffled order, element `i` is `i`.
    """

    target: Layout
    reach: int
    every: bool = False


@dataclasses.dataclass(frozen=True)
class Positions:
    """An `arange` along a growing axis, before anything has said how the samples lie on it."""


@dataclasses.dataclass(frozen=True)
class Columns:
    """The coordinates of an index, side by side along its last axis."""

    tracks: tuple[Track, ...]


@dataclasses.dataclass(frozen=True)
class Counts:
    """How often each number occurs among the integers of this `origin`, over all samples.

    Attributes:
        running: whether these are running totals.
    """

    origin: Hashable
    running: bool = False


@dataclasses.dataclass(frozen=True)
class Flattened:
    """The samples cut across the axes. Flattened, the array would have this layout."""

    layout: Layout


Fact: TypeAlias = Constant | Integers | Pointer | Positions | Columns | Counts | Flattened


class Track(NamedTuple):
    """What is known of one array.

    Attributes:
        blame: a bit for each finding that can affect it.
        pending: bits that become blame unless a rule that understands its `fact` consumes it. A
            sample's number is harmless as long as it only picks that sample's own row.
    """

    layouts: Layouts = types.MappingProxyType({})
    blame: int = 0
    fact: Fact | None = None
    pending: int = 0
    masking: Masking = Masking.NONE

    def settled(self) -> Track:
        """For a use that understands no fact."""
        if self.fact is None and not self.pending:
            return self
        return Track(self.layouts, self.blame | self.pending, masking=self.masking)

    @property
    def final_blame(self) -> int:
        """If it is a result of the function."""
        shuffles = (layout.shuffle.blame for layout in self.layouts.values() if layout.shuffle)
        return union([self.blame, self.pending, *shuffles])


def union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def common(layouts: Iterable[Layout | None]) -> Layout | None:
    """The one layout of axes that line up."""
    given = [layout for layout in layouts if layout]
    if not given:
        return None
    if any(layout[:3] != given[0][:3] for layout in given):
        raise Coupled
    return max(given, key=lambda layout: layout.overhang)
