"""One program at two sizes, laid side by side, which shows what grows and how."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._axes import Action, Axes
from .._dispatch.dispatch import Decision
from .._dispatch.launch import Launch
from .._walk.divisions import integer_division
from .._walk.frames import Node
from .._walk.program import Program, Step, Value
from .._walk.signatures import axes_of

Shape = tuple[int, ...]


class Sizes(NamedTuple):
    """The two batch sizes, or lengths, at which a program was traced."""

    small: int
    large: int

    def at(self, size: int, small: int, large: int) -> int:
        """At `size`, a number that is `small` and `large` in the two traces, and linear."""
        return small + (large - small) * (size - self.small) // (self.large - self.small)

    def shape_at(self, size: int, small: Shape, large: Shape) -> Shape:
        if small == large:
            return small
        return tuple(self.at(size, *pair) for pair in zip(small, large))

    def share(self, small: int, large: int) -> int | None:
        """How much of a number each sample has, if it is that much times the size."""
        share = small // self.small
        return share if (share * self.small, share * self.large) == (small, large) else None


@dataclasses.dataclass(eq=False, slots=True)
class PairedValue:
    """One array in both traces.

    Attributes:
        growing: the axes whose sizes differ.
        constants: its two values, or nothing if those are not known.
        division: for the result of an integer `//` or `%`: "div" or "rem", and that whole call.
    """

    small: Shape
    large: Shape
    dtype: Any
    growing: tuple[int, ...]
    constants: tuple[Any, ...]
    maker: PairedStep | None = None
    division: tuple[str, PairedStep] | None = None

    def sizes(self, axis: int) -> tuple[int, int]:
        return self.small[axis], self.large[axis]


@dataclasses.dataclass(eq=False, slots=True)
class PairedStep:
    """`node` is from the small trace, and `twin` from the large one. So are the two `launches`."""

    node: Node
    twin: Node
    inputs: list[PairedValue]
    outputs: list[PairedValue]
    programs: list[PairedProgram]
    launches: tuple[Launch, Launch] | None = None
    rewrite: PairedProgram | None = None
    by_users_rule: bool = False
    _axes: Axes | None = None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def axes(self) -> Axes | None:
        """Along which axes it acts at either size; None if that is not known."""
        if self._axes is None and (axes := axes_of(self.node)):
            # A slice can be a whole axis at one size by chance.
            other = axes_of(self.twin) if self.grows else axes
            assert other is not None
            actions: dict[Any, Action] = {**axes.actions, **other.actions}
            self._axes = axes._replace(actions=actions)
        return self._axes

    @property
    def grows(self) -> bool:
        return any(value.growing for value in (*self.inputs, *self.outputs))

    def parameter(self, name: str) -> tuple[Any, Any]:
        return self.node.params[name], self.twin.params[name]


@dataclasses.dataclass(eq=False)
class PairedProgram:
    inputs: list[PairedValue]
    steps: list[PairedStep]
    outputs: list[PairedValue]

    def walk(self) -> Iterator[PairedStep]:
        for step in self.steps:
            yield step
            for program in step.programs:
                yield from program.walk()

    @functools.cached_property
    def has_claims(self) -> bool:
        """Whether there is a reduction in it to be judged."""
        return any(
            (step.launches and step.launches[0].claims)
            or (step.rewrite and step.rewrite.has_claims)
            for step in self.walk()
        )


class Mismatch(Exception):
    """The two traces are not the same program. `node` is where they part, if at a step."""

    def __init__(self, node: Node | None) -> None:
        self.node = node


class Pairing:
    """Pairs programs and, given the `decisions` on both, their launches and rewrites too."""

    def __init__(self, decisions: Mapping[Step, Decision] | None = None) -> None:
        self._decisions = decisions
        self._rewrites: dict[tuple[Program, Program], PairedProgram] = {}

    def pair(self, small: Program, large: Program) -> PairedProgram:
        values: dict[tuple[Value, Value], PairedValue] = {}

        def made(
            left: Sequence[Value], right: Sequence[Value], node: Node | None
        ) -> list[PairedValue]:
            if len(left) != len(right):
                raise Mismatch(node)
            for both in zip(left, right):
                values[both] = _paired_value(*both, node)
            return [values[both] for both in zip(left, right)]

        def used(
            left: Sequence[Value], right: Sequence[Value], node: Node | None
        ) -> list[PairedValue]:
            if len(left) != len(right):
                raise Mismatch(node)
            for a, b in zip(left, right):
                if (a, b) not in values:
                    if a.constant is None or b.constant is None:
                        raise Mismatch(node)
                    made([a], [b], node)
            return [values[both] for both in zip(left, right)]

        inputs = made(small.inputs, large.inputs, None)
        steps = []
        for a, b in itertools.zip_longest(small.steps, large.steps):
            node = (a or b).node
            if not (a and b) or a.node.name != b.node.name or len(a.programs) != len(b.programs):
                raise Mismatch(node)
            step = PairedStep(
                a.node,
                b.node,
                used(a.inputs, b.inputs, node),
                made(a.outputs, b.outputs, node),
                list(map(self.pair, a.programs, b.programs)),
            )
            for value, left, right in zip(step.outputs, a.outputs, b.outputs):
                value.maker = step
                for (call, operands), (twin, others) in zip(left.calls, right.calls):
                    if name := integer_division(call):
                        whole = PairedStep(call, twin, used(operands, others, node), [value], [])
                        value.division = name, whole
            if self._decisions is not None:
                self._add_decisions(step, self._decisions[a], self._decisions[b])
            steps.append(step)
        last = steps[-1].node if steps else None
        return PairedProgram(inputs, steps, used(small.outputs, large.outputs, last))

    def _add_decisions(self, step: PairedStep, small: Decision, large: Decision) -> None:
        if small.launch and large.launch:
            step.launches = small.launch, large.launch
        elif small.launch or large.launch or bool(small.rewrite) != bool(large.rewrite):
            raise Mismatch(step.node)
        if small.rewrite and large.rewrite:
            both = small.rewrite, large.rewrite
            if both not in self._rewrites:
                self._rewrites[both] = self._pair_rewrites(step, *both)
            step.rewrite = self._rewrites[both]
            step.by_users_rule = small.by_users_rule

    def _pair_rewrites(self, step: PairedStep, small: Program, large: Program) -> PairedProgram:
        try:
            return self.pair(small, large)
        except Mismatch:
            # A product is written out as a tree of multiplications, whose depth follows the size.
            if step.launches is None:
                raise Mismatch(step.node) from None
            return self.pair(small, small)


def _paired_value(small: Value, large: Value, node: Node | None) -> PairedValue:
    shapes = [tuple(getattr(value.aval, "shape", ())) for value in (small, large)]
    dtype, other_dtype = (getattr(value.aval, "dtype", None) for value in (small, large))
    if len(shapes[0]) != len(shapes[1]) or dtype != other_dtype:
        raise Mismatch(node)
    growing = tuple(axis for axis, (a, b) in enumerate(zip(*shapes)) if a != b)
    constants = () if small.constant is None else (small.constant, large.constant)
    return PairedValue(shapes[0], shapes[1], dtype, growing, constants)
