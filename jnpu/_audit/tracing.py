"""Traces a function at several batch sizes, or lengths, to learn what grows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._compat import without_dead_code
from .._dispatch.dispatch import Dispatched, dispatch, outline
from .._dispatch.settings import Settings
from .._errors import ArgumentError, LimitError
from .._walk.frames import Frame, Node
from .._walk.trace import Skeleton, aval_of, trace
from .divergence import compare_at
from .marks import Marks
from .paired import Mismatch, PairedProgram, Pairing, Sizes

# Unlikely to equal another axis, which can change what JAX traces.
_BASE_SIZES = (Sizes(5, 7), Sizes(11, 13))
# A small function is compared at more sizes than a large one: for about this many steps in all.
_STEPS_TO_COMPARE = 1500
_LARGEST_CONSTANT = 2**24


class Dimension(NamedTuple):
    """What grows: the batch, whose samples must stay apart, or the length."""

    noun: str
    symbol: str
    marked_by: str
    limited_by: str
    by_sample: bool


BATCH = Dimension("batch size", "b", "in_axes", "max_batch", by_sample=True)
LENGTH = Dimension("length", "n", "length_axes", "max_length", by_sample=False)


class Divergence(NamedTuple):
    """The function itself runs other ops at another size."""

    node: Node | None
    sizes: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Growth:
    """A function as its size changes.

    Attributes:
        program: its traces at the two `sizes`. None if those are not the same program.
        examined: the sizes that it can take.
        compared: those at which it was traced.
    """

    dimension: Dimension
    program: PairedProgram | None
    sizes: Sizes
    examined: range
    compared: tuple[int, ...]
    divergence: Divergence | None

    @property
    def note(self) -> str:
        noun = self.dimension.noun
        if self.program is None:
            return f"The function differs between two sizes, so no order was compared by {noun}."
        note = (
            f"Shapes come from two sizes. Python code that reads the {noun} was checked at "
            f"{', '.join(map(str, self.compared))} only."
        )
        start, step = self.examined.start, self.examined.step
        if (start, step) != (1, 1):
            note += f" It takes every {noun} from {start}, in steps of {step}."
        return note


def at_one_size(dispatched: Dispatched) -> Growth:
    """A program in which nothing grows, so that only its runs can be compared."""
    program = Pairing(dispatched.decisions).pair(dispatched.program, dispatched.program)
    return Growth(BATCH, program, Sizes(1, 2), range(1, 2), (), None)


def live(frame: Frame) -> Frame:
    """`frame` without the computations that reach none of its results."""
    return Frame(without_dead_code(frame.program))


class Tracer:
    """Traces one call, with its marked axes resized."""

    def __init__(
        self,
        call: Skeleton,
        arrays: Sequence[Any],
        example: Frame,
        marks: Marks,
        dimension: Dimension,
        settings: Settings,
    ) -> None:
        self.call = call
        self.arrays = arrays
        self.marks = marks
        self.dimension = dimension
        self.settings = settings
        given = sorted({array.shape[axis] for array, axes in zip(arrays, marks) for axis in axes})
        if len(given) > 1 and dimension.by_sample:
            raise ArgumentError(
                f"in_axes must mark batch axes of one size, but their sizes are {given}."
            )
        # A cache that is longer than the tokens stays that much longer.
        self.example_size = given[0]
        self._spare = given[-1] - given[0]
        self._frames: dict[int, Frame | Exception] = {self.example_size: example}

    def longest(self, size: int) -> int:
        """The longest of the marked axes at `size`."""
        return size + self._spare

    def _resized(self, array: Any, axes: tuple[int, ...], size: int) -> Any:
        aval = aval_of(array)
        growth = size - self.example_size
        shape = [n + growth if axis in axes else n for axis, n in enumerate(aval.shape)]
        return aval.update(shape=tuple(shape)) if axes else aval

    def _at(self, size: int) -> Frame | Exception:
        if size not in self._frames:
            try:
                resized = [self._resized(*each, size) for each in zip(self.arrays, self.marks)]
                self._frames[size] = live(trace(self.call, resized).frame)
            except Exception as error:  # The user's code can refuse a size in any way.
                self._frames[size] = error
        return self._frames[size]

    def _refusal(self, size: int, advice: str) -> ArgumentError:
        cause = self._at(size)
        assert isinstance(cause, Exception)
        error = ArgumentError(
            f"The function traces at {self.dimension.noun} {self.example_size} but not at {size}: "
            f"{cause}\n{advice}"
        )
        error.__cause__ = cause
        return error

    def _candidates(self) -> Iterator[tuple[int, Sequence[Sizes]]]:
        """A unit of which sizes may have to be multiples, and pairs of sizes to try with it."""
        example = max(self.example_size, 1)
        units = [unit for unit in range(1, example + 1) if example % unit == 0]
        yield 1, _BASE_SIZES
        yield 1, [Sizes(example + 1, example + 3)]
        for unit in units[1:]:
            yield unit, [Sizes(small * unit, large * unit) for small, large in _BASE_SIZES]
        if example > 2:
            yield 1, [Sizes(example - 1, example)]

    def _paired(self, sizes: Sizes) -> PairedProgram | None:
        frames = []
        for size in sizes:
            frame = self._at(size)
            if isinstance(frame, Exception):
                return None
            frames.append(frame)
        small, large = (dispatch(frame, self.settings) for frame in frames)
        return Pairing(small.decisions | large.decisions).pair(small.program, large.program)

    def growth(self, largest: int) -> Growth:
        for unit, pairs in self._candidates():
            divergence = None
            for sizes in pairs:
                try:
                    if program := self._paired(sizes):
                        return self._compared(program, sizes, unit, largest)
                except Mismatch as mismatch:
                    divergence = divergence or Divergence(mismatch.node, sizes)
            if divergence:
                sizes = Sizes(*divergence.sizes)
                return Growth(self.dimension, None, sizes, range(0), sizes, divergence)
        failed = next(size for size in _BASE_SIZES[0] if isinstance(self._at(size), Exception))
        advice = f"Check {self.dimension.marked_by}, or pass check=('run',) to audit the one size."
        raise self._refusal(failed, advice)

    def _compared(self, program: PairedProgram, sizes: Sizes, unit: int, largest: int) -> Growth:
        """Compares the traces at other sizes with the two that `program` holds."""
        top = _affordable(program, sizes, largest) // unit * unit
        while top > 8 * sizes.large and isinstance(self._at(top), LimitError):
            top = top // 8 // unit * unit
        if top and isinstance(self._at(top), Exception):
            limit = self.dimension.limited_by
            raise self._refusal(
                top, f"Pass the largest {self.dimension.noun} that it takes as {limit}."
            )
        steps = sum(1 for _ in program.walk())
        wanted = {
            1,
            unit,
            top,
            *self._frames,
            *_ladder(unit, top)[: _STEPS_TO_COMPARE // (steps + 1)],
        }
        frames = {size: self._at(size) for size in sorted(wanted) if 0 < size <= largest}
        traced = {size: frame for size, frame in frames.items() if isinstance(frame, Frame)}
        divergence = None
        for size, frame in traced.items():
            if size in sizes or divergence:
                continue
            other = outline(frame, self.settings)
            try:
                compare_at(
                    program, sizes, Pairing().pair(other, other), size, self.dimension.by_sample
                )
            except Mismatch as mismatch:
                divergence = Divergence(mismatch.node, (size, sizes.small))
        compared = tuple(sorted({*traced, *sizes}))
        step = math.gcd(*compared)
        examined = range(compared[0], max(largest, compared[0]) + 1, step)
        return Growth(self.dimension, program, sizes, examined, compared, divergence)


def _ladder(unit: int, top: int) -> list[int]:
    """2, and then one size in each doubling: 3, 6, 12, ..."""
    sizes = [2, *(3 << power for power in range(top.bit_length()))]
    return [size * unit for size in sizes if size * unit < top]


def _affordable(program: PairedProgram, sizes: Sizes, largest: int) -> int:
    """Tracing builds the function's NumPy constants, and a mask of every pair of tokens is huge."""
    growing = [
        value
        for step in program.walk()
        for value in step.inputs
        if value.constants and value.growing
    ]

    def fits(size: int) -> bool:
        shapes = (sizes.shape_at(size, value.small, value.large) for value in growing)
        return all(math.prod(shape) <= _LARGEST_CONSTANT for shape in shapes)

    while largest > sizes.large and not fits(largest):
        largest //= 2
    return largest
