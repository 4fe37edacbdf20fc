"""A traced function as one flat list of steps, with its calls written out in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _compat
from .frames import Frame, Node


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """One array of a program.

    Attributes:
        constant: the array itself, if it is a literal or a constant.
        calls: those that were written out and had it as their only result, with their operands.
    """

    aval: _compat.Aval
    constant: Any = None
    calls: tuple[tuple[Node, list[Value]], ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One primitive. Control flow and `shard_map` have `programs`, as their node has frames.

    Attributes:
        names: JAX's record of the scopes round it, from the start of its program.
    """

    node: Node
    inputs: list[Value]
    outputs: list[Value]
    programs: list[Program]
    names: Any


@dataclasses.dataclass(eq=False, slots=True)
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]

    def walk(self) -> Iterator[Step]:
        """Every step, each followed by those of the programs nested in it."""
        for step in self.steps:
            yield step
            for program in step.programs:
                yield from program.walk()


def flatten(
    frame: Frame, stays_whole: Callable[[Node], bool], consts: Sequence[Any] | None = None
) -> Program:
    """Enters every node but those that `stays_whole`. `consts` replace the frame's own."""
    steps: list[Step] = []

    def enter(
        frame: Frame, args: Sequence[Value], consts: Sequence[Any], outer: Any
    ) -> list[Value]:
        def visit(node: Node, inputs: list[Value]) -> list[Value]:
            names = _compat.name_stack(node.eqn, outer)
            nested = [] if stays_whole(node) else node.frames
            if nested and node.callee:
                results = enter(node.callee, node.callee_inputs(inputs), node.callee.consts, names)
                if len(results) == 1:
                    results[0].calls += ((node, inputs),)
                return results
            outputs = [Value(aval) for aval in node.outputs]
            programs = [flatten(inner, stays_whole) for inner in nested]
            steps.append(Step(node, inputs, outputs, programs, names))
            return outputs

        constants = [Value(var.aval, const) for var, const in zip(frame.jaxpr.constvars, consts)]
        return frame.propagate(args, visit, constants, lambda atom: Value(atom.aval, atom.val))

    inputs = [Value(var.aval) for var in frame.jaxpr.invars]
    outputs = enter(frame, inputs, frame.consts if consts is None else consts, None)
    return Program(inputs, steps, outputs)
