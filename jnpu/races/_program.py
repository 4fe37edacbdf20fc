"""A jaxpr as blocks of instructions over cells of memory, with their aliases and edges."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from .._errors import UnmodelledOpError
from .._walk.frames import CONTROL_FLOW, Frame, Node

Chain = tuple[str, ...]
"""How a result came to be read under another name, one phrase for each alias."""


@dataclasses.dataclass(eq=False)
class Cell:
    """Holds one value. A carry or a cond's result may instead point at an instruction's kept cell.

    Attributes:
        value: what it holds for good, if it is a constant.
        kept: whether its instruction writes the same buffer each time that it runs.
        targets: the kept cells that it may point at, each with the chain that leads there.
    """

    aval: Any
    value: Any = None
    kept: bool = False
    targets: dict[Cell, Chain] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Instruction:
    """An equation.

    Attributes:
        outputs: its results, of which a loop's carries come first.
        blocks: a cond's branches, a while's test and body, or a scan's body.
        private: a scan's current slices, and then its count of finished iterations.
        after: the instructions of its block that must finish before it starts.
    """

    node: Node
    inputs: list[Cell]
    outputs: list[Cell]
    blocks: list[Block] = dataclasses.field(default_factory=list)
    private: list[Cell] = dataclasses.field(default_factory=list)
    after: set[Instruction] = dataclasses.field(default_factory=set)

    @property
    def label(self) -> str:
        if self.node.callee:
            return self.node.params.get("name", self.node.name)
        return self.node.name

    @property
    def is_loop(self) -> bool:
        return bool(self.blocks) and self.node.name != "cond"

    @property
    def initial_carries(self) -> list[Cell]:
        if self.node.name == "while":
            _, _, carries = self.node.loop_inputs(self.inputs)
        else:
            _, carries, _ = self.node.loop_inputs(self.inputs)
        return carries

    @property
    def carries(self) -> list[Cell]:
        """The cells that hold a loop's carries, while it runs and afterwards."""
        return self.outputs[: len(self.initial_carries)]

    @property
    def sequences(self) -> list[Cell]:
        """The arrays that a scan slices."""
        _, _, sequences = self.node.loop_inputs(self.inputs)
        return sequences

    def inside(self) -> Iterator[Instruction]:
        """Itself, and every instruction nested in it."""
        yield self
        for block in self.blocks:
            for instruction in block.instructions:
                yield from instruction.inside()

    def reads(self) -> list[Cell]:
        """The cells whose values it reads itself. Yields and carries only pass pointers on."""
        if not self.blocks:
            return self.inputs
        if self.node.name == "cond":
            return self.inputs[:1]  # The number of the branch.
        if self.node.name == "while":
            test, _ = self.blocks
            return test.results
        (body,) = self.blocks
        rows_to_stack = body.results[len(self.carries) :]
        return self.sequences + rows_to_stack

    def waits_for(self) -> set[Instruction]:
        """Every instruction from which a path of edges leads to this one."""
        found = set(self.after)
        frontier = list(self.after)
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


class Hazard(NamedTuple):
    """`reader` may read, through `chain`, the buffer that `writer` writes."""

    reader: Instruction
    writer: Instruction
    chain: Chain


class _Alias(NamedTuple):
    source: Cell
    cell: Cell
    phrase: str


def hazards(reader: Instruction, writer: Instruction) -> Iterator[Hazard]:
    """Those between anything inside `reader` and anything inside `writer`."""
    equations = (inner for inner in writer.inside() if not inner.blocks)
    writer_of = {cell: equation for equation in equations for cell in equation.outputs}
    for inner in reader.inside():
        for cell in inner.reads():
            for target, chain in cell.targets.items():
                if target in writer_of:
                    yield Hazard(inner, writer_of[target], chain)


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def _place(node: Node) -> str:
    return f"the {node.name} at {node.source}"


class Program:
    """Cells are made per call path, because JAX shares one jaxpr between call sites.

    Attributes:
        blocks: every block, with `main` first.
    """

    def __init__(self, frame: Frame, reuse: str) -> None:
        self.reuse = reuse
        self.blocks: list[Block] = []
        self._aliases: list[_Alias] = []
        self.arguments = [Cell(var.aval) for var in frame.jaxpr.invars]
        self.main = self._block("the function", frame, self.arguments)
        self._follow_aliases()

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for block in self.blocks for instruction in block.instructions]

    def _follow_aliases(self) -> None:
        """Finds each cell's targets. Every pass follows one more alias, and no chain has more."""
        for _ in self._aliases:
            for source, cell, phrase in self._aliases:
                reached = {source: ()} if source.kept else source.targets
                for target, chain in reached.items():
                    cell.targets.setdefault(target, (*chain, phrase))

    def _block(self, title: str, frame: Frame, arguments: Sequence[Cell]) -> Block:
        block = Block(title)
        self.blocks.append(block)
        producers: dict[Cell, Instruction] = {}

        def inline(frame: Frame, arguments: Sequence[Cell]) -> list[Cell]:
            constants = zip(frame.jaxpr.constvars, frame.consts)
            cells = [Cell(var.aval, value) for var, value in constants]
            return frame.evaluate(arguments, visit, cells, lambda atom: Cell(atom.aval, atom.val))

        def visit(node: Node, inputs: list[Cell]) -> list[Cell]:
            # A call is one instruction, unless it holds control flow.
            if node.callee and any(inner.name in CONTROL_FLOW for inner in node.callee.walk()):
                return inline(node.callee, node.callee_inputs(inputs))
            if node.eqn.effects and not node.frames:
                return []  # Printing reads a value and changes none.
            if any(is_key(aval.dtype) for aval in node.outputs):
                raise UnmodelledOpError(
                    f"jnpu.races does not take PRNG keys ({node.name} at {node.source}). "
                    "Pass the draws in."
                )
            instruction = self._instruction(node, inputs)
            instruction.after = {producers[cell] for cell in inputs if cell in producers}
            block.instructions.append(instruction)
            producers.update(dict.fromkeys(instruction.outputs, instruction))
            return instruction.outputs

        block.results = inline(frame, arguments)
        return block

    def _instruction(self, node: Node, inputs: list[Cell]) -> Instruction:
        instruction = Instruction(node, inputs, [Cell(aval) for aval in node.outputs])
        if node.callee or node.name not in CONTROL_FLOW:
            for cell in instruction.outputs:
                cell.kept = self.reuse == "all"
        elif node.name == "cond":
            self._fill_cond(instruction)
        elif node.name == "while":
            self._fill_while(instruction)
        else:
            self._fill_scan(instruction)
        return instruction

    def _fill_cond(self, cond: Instruction) -> None:
        operands = cond.inputs[1:]
        cond.blocks = [
            self._block(f"branch {number} of {_place(cond.node)}", frame, operands)
            for number, frame in enumerate(cond.node.frames)
        ]
        for branch in cond.blocks:
            self._link(branch.results, cond.outputs, f"is yielded by {branch.title}")
            if self.reuse == "branch":
                equations = (inner for inner in branch.instructions if not inner.blocks)
                computed = {cell for equation in equations for cell in equation.outputs}
                for cell in computed.intersection(branch.results):
                    cell.kept = True

    def _fill_while(self, loop: Instruction) -> None:
        test_constants, body_constants, _ = loop.node.loop_inputs(loop.inputs)
        title = f"the test of {_place(loop.node)}"
        loop.blocks.append(self._block(title, loop.node.frames[0], test_constants + loop.carries))
        self._add_body(loop, body_constants + loop.carries)

    def _fill_scan(self, loop: Instruction) -> None:
        constants, carries, _ = loop.node.loop_inputs(loop.inputs)
        parameters = loop.node.frames[0].jaxpr.invars  # Constants, carries, slices.
        slices = [Cell(var.aval) for var in parameters[len(constants) + len(carries) :]]
        counter = Cell(jax.core.ShapedArray((), "int32"))
        loop.private = [*slices, counter]
        self._add_body(loop, constants + loop.carries + slices)

    def _add_body(self, loop: Instruction, arguments: Sequence[Cell]) -> None:
        place = _place(loop.node)
        body = self._block(f"the body of {place}", loop.node.frames[-1], arguments)
        loop.blocks.append(body)
        self._link(loop.initial_carries, loop.carries, f"enters {place}")
        self._link(body.results, loop.carries, f"is carried into the next iteration of {place}")

    def _link(self, sources: Sequence[Cell], cells: Sequence[Cell], phrase: str) -> None:
        self._aliases += [_Alias(source, cell, phrase) for source, cell in zip(sources, cells)]

    def unordered_pairs(self) -> Iterator[tuple[Instruction, Instruction]]:
        """Pairs of one block, in program order, that share a buffer but no path of edges."""
        for block in self.blocks:
            for early, late in itertools.combinations(block.instructions, 2):
                share_a_buffer = any(hazards(early, late)) or any(hazards(late, early))
                if share_a_buffer and early not in late.waits_for():
                    yield early, late

    def add_edges(self, mode: str) -> None:
        """Adds the edges that the executor `mode` has beyond those of the data flow."""
        edges = []
        if mode == "hazards":
            edges = list(self.unordered_pairs())
        elif mode in ("sequential", "trace"):
            for block in self.blocks:
                edges += itertools.pairwise(block.instructions)
        for early, late in edges:
            late.after.add(early)
