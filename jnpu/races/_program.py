"""A jaxpr as blocks of instructions over cells of memory, with the aliases and edges between them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from .._errors import UnmodelledOpError
from .._walk.frames import CONTROL_FLOW, Frame, Node


@dataclasses.dataclass(eq=False)
class Cell:
    """Holds one value. A carry or a cond's result may instead point at the kept cell of an instruction.

    Attributes:
        targets: the kept cells that it may point at, each with the chain of aliases that leads there.
        value: what it holds for good, if it is a constant.
    """

    aval: Any
    value: Any = None
    kept: bool = False
    targets: dict[Cell, tuple[str, ...]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Instruction:
    """An equation. A loop's carries are its first `outputs`; a scan's slices and index are `private`."""

    node: Node
    inputs: list[Cell]
    outputs: list[Cell]
    blocks: list[Block] = dataclasses.field(default_factory=list)
    private: list[Cell] = dataclasses.field(default_factory=list)
    after: set[Instruction] = dataclasses.field(default_factory=set)

    @property
    def label(self) -> str:
        return self.node.params.get("name", self.node.name) if self.node.callee else self.node.name

    @property
    def carries(self) -> list[Cell]:
        """The initial values of a loop's carries."""
        return self.node.loop_inputs(self.inputs)[2 if self.node.name == "while" else 1]

    def inside(self) -> Iterator[Instruction]:
        yield self
        for block in self.blocks:
            for instruction in block.instructions:
                yield from instruction.inside()

    def reads(self) -> list[Cell]:
        """The cells whose values it reads itself. Yields and carries pass pointers on and read nothing."""
        if not self.blocks:
            return self.inputs
        if self.node.name == "scan":
            return (
                self.node.loop_inputs(self.inputs)[2] + self.blocks[0].results[len(self.carries) :]
            )
        return self.inputs[:1] if self.node.name == "cond" else self.blocks[0].results

    def waits_for(self) -> set[Instruction]:
        found, frontier = set(self.after), list(self.after)
        while frontier:
            fresh = frontier.pop().after - found
            found |= fresh
            frontier += fresh
        return found


@dataclasses.dataclass(eq=False)
class Block:
    title: str
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    results: list[Cell] = dataclasses.field(default_factory=list)


def conflicts(
    reader: Instruction, writer: Instruction
) -> Iterator[tuple[Instruction, Instruction, tuple[str, ...]]]:
    """Where something in `reader` may read, through an alias, a buffer that something in `writer` writes."""
    written = {
        cell: inner for inner in writer.inside() if not inner.blocks for cell in inner.outputs
    }
    for inner in reader.inside():
        for cell in inner.reads():
            yield from (
                (inner, written[target], chain)
                for target, chain in cell.targets.items()
                if target in written
            )


class Program:
    """Cells are made per call path, because JAX shares one jaxpr between call sites."""

    def __init__(self, frame: Frame, reuse: str) -> None:
        self.reuse = reuse
        self.blocks: list[Block] = []
        self._aliases: list[tuple[Cell, Cell, str]] = []
        self.arguments = [Cell(var.aval) for var in frame.jaxpr.invars]
        self.main = self._block("the function", frame, self.arguments)
        for _ in self._aliases:  # No chain is longer than the list.
            for source, alias, step in self._aliases:
                for target, chain in ({source: ()} if source.kept else source.targets).items():
                    alias.targets.setdefault(target, (*chain, step))

    def _block(self, title: str, frame: Frame, arguments: Sequence[Cell]) -> Block:
        self.blocks.append(block := Block(title))
        producers: dict[Cell, Instruction] = {}

        def inline(frame: Frame, arguments: Sequence[Cell]) -> list[Cell]:
            consts = [
                Cell(var.aval, value) for var, value in zip(frame.jaxpr.constvars, frame.consts)
            ]
            return frame.evaluate(arguments, visit, consts, lambda atom: Cell(atom.aval, atom.val))

        def visit(node: Node, inputs: list[Cell]) -> list[Cell]:
            if node.callee and any(inner.name in CONTROL_FLOW for inner in node.callee.walk()):
                return inline(node.callee, node.callee_inputs(inputs))
            if node.eqn.effects and not node.frames:
                return []  # Printing reads a value and changes none.
            if any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in node.outputs):
                raise UnmodelledOpError(
                    f"jnpu.races does not take PRNG keys ({node.name} at {node.source}). Pass the draws in."
                )
            instruction = self._instruction(node, inputs)
            instruction.after = {producers[cell] for cell in inputs if cell in producers}
            block.instructions.append(instruction)
            producers.update(dict.fromkeys(instruction.outputs, instruction))
            return instruction.outputs

        block.results = inline(frame, arguments)
        return block

    def _instruction(self, node: Node, inputs: list[Cell]) -> Instruction:
        made = Instruction(node, inputs, [Cell(aval) for aval in node.outputs])
        where = f"the {node.name} at {node.source}"
        if node.callee or node.name not in CONTROL_FLOW:
            for cell in made.outputs:
                cell.kept = self.reuse == "all"
        elif node.name == "cond":
            made.blocks = [
                self._block(f"branch {i} of {where}", frame, inputs[1:])
                for i, frame in enumerate(node.frames)
            ]
            for block in made.blocks:
                self._link(block.results, made.outputs, f"is yielded by {block.title}")
                for cell in (
                    cell
                    for inner in block.instructions
                    if not inner.blocks
                    for cell in inner.outputs
                ):
                    cell.kept |= self.reuse == "branch" and cell in block.results
        else:
            first, second, _ = node.loop_inputs(inputs)
            carries = made.outputs[: len(made.carries)]
            if node.name == "while":
                made.blocks = [self._block(f"the test of {where}", node.frames[0], first + carries)]
                arguments = second + carries
            else:
                slices = [
                    Cell(var.aval)
                    for var in node.frames[0].jaxpr.invars[len(first) + len(second) :]
                ]
                made.private, arguments = (
                    [*slices, Cell(jax.core.ShapedArray((), "int32"))],
                    first + carries + slices,
                )
            made.blocks.append(self._block(f"the body of {where}", node.frames[-1], arguments))
            self._link(made.carries, carries, f"enters {where}")
            self._link(
                made.blocks[-1].results, carries, f"is carried into the next iteration of {where}"
            )
        return made

    def _link(self, sources: Sequence[Cell], aliases: Sequence[Cell], step: str) -> None:
        self._aliases += [(source, alias, step) for source, alias in zip(sources, aliases)]

    def unordered_pairs(self) -> Iterator[tuple[Instruction, Instruction]]:
        """Pairs of one block, in program order, that share a buffer although no path of edges joins them."""
        for block in self.blocks:
            for early, late in itertools.combinations(block.instructions, 2):
                shares = any(conflicts(early, late)) or any(conflicts(late, early))
                if shares and early not in late.waits_for():
                    yield early, late

    def add_edges(self, mode: str) -> None:
        pairs = [pair for block in self.blocks for pair in itertools.pairwise(block.instructions)]
        for early, late in {
            "hazards": list(self.unordered_pairs()),
            "sequential": pairs,
            "trace": pairs,
        }.get(mode, ()):
            late.after.add(early)
