"""Says why a function's result varies or is wrong."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._errors import whole_number
from .._source import Source
from ._program import Instruction, Program, conflicts
from ._run import MAX_STATES, Outcome, search, set_up


class Conflict(NamedTuple):
    """One op reads, through `chain`, the buffer that another writes."""

    reader: str
    reader_source: Source
    writer: str
    writer_source: Source
    chain: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            [
                f"  {self.reader} at {self.reader_source} reads the buffer",
                f"  that {self.writer} at {self.writer_source} writes, because that result",
                *(f"    {step}" for step in self.chain),
            ]
        )


class Graph(NamedTuple):
    """One block's instructions, the edges that the executor has, and those that it misses."""

    title: str
    labels: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    missed: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        lines = [f"In {self.title}:"]
        for number, label in enumerate(self.labels):
            arrows = [f"--> {b}" for a, b in self.edges if a == number] + [
                f"-?> {b} (missed)" for a, b in self.missed if a == number
            ]
            lines.append(
                f"  {number:2} {label:{max(map(len, self.labels))}}  {'  '.join(arrows)}".rstrip()
            )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`jnpu.plot.dependencies` draws its graphs.

    Attributes:
        verdict: "racy", "repeatable but wrong" or "clean", for the given arguments.
        endless: whether some schedule did not end.
        missed: the conflicts that no path of edges orders.
        overwritten: if a result is wrong, the carried values that are overwritten before their last use.
            No edge cures those; only a copy or a fresh buffer does.
    """

    verdict: str
    truth: Outcome
    outcomes: set[Outcome]
    endless: bool
    missed: tuple[Conflict, ...]
    overwritten: tuple[Conflict, ...]
    graphs: tuple[Graph, ...]

    def __repr__(self) -> str:
        shown = ", ".join(map(str, sorted(self.outcomes)[:12])) + ", ..." * (
            len(self.outcomes) > 12
        )
        lines = [
            f"{self.verdict}: the true result is {self.truth}; schedules give {shown or 'nothing'}."
        ]
        lines += ["Some schedule does not end."] * self.endless
        for title, found in (
            ("Missed edge:", self.missed),
            ("Overwritten before its last use:", self.overwritten),
        ):
            lines += [f"{title}\n{conflict}" for conflict in found]
        return "\n".join([*lines, *(str(graph) for graph in self.graphs if graph.missed)])


def _conflict(
    reader: Instruction, writer: Instruction, chain: tuple[str, ...], label: str | None = None
) -> Conflict:
    return Conflict(
        label or reader.label, reader.node.source, writer.label, writer.node.source, chain
    )


def _overwritten(program: Program) -> Iterator[Conflict]:
    """A loop's carry is used after the instruction whose buffer it points at has run again."""
    for loop in (
        i
        for block in program.blocks
        for i in block.instructions
        if i.blocks and i.node.name != "cond"
    ):
        body, carries = loop.blocks[-1], loop.outputs[: len(loop.carries)]
        writers = {
            cell: (top, inner)
            for top in body.instructions
            for inner in top.inside()
            for cell in inner.outputs
        }
        for carry in carries:
            for (top, writer), chain in (
                (writers[t], chain) for t, chain in carry.targets.items() if t in writers
            ):
                readers = (
                    inner
                    for late in body.instructions
                    if top in late.waits_for()
                    for inner in late.inside()
                )
                yield from (
                    _conflict(reader, writer, chain)
                    for reader in readers
                    if carry in reader.reads()
                )
                yields = (
                    inner
                    for inner in (loop, *top.inside())
                    for block in inner.blocks
                    if carry in block.results and (block is body or writer in block.instructions)
                )
                yield from (
                    _conflict(inner, writer, chain, f"the yield of the {inner.label}")
                    for inner in yields
                )


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    reuse: str = "branch",
    mode: str = "parallel",
    max_states: int = 1_000_000,
    max_steps: int | None = None,
) -> Explanation:
    """Tells "racy" from "repeatable but wrong" and from "clean", and names each missed edge.

    The arguments are those of `outcomes`. A schedule that does not end is reported, not raised.
    """
    max_states = whole_number("max_states", max_states, least=1, most=MAX_STATES)
    setup = set_up(fn, args, reuse, mode, max_steps)
    program, (found, endless) = setup.compiled.program, search(setup, max_states)
    pairs = list(program.unordered_pairs())
    missed = (
        _conflict(*each)
        for pair in pairs
        for a, b in itertools.permutations(pair)
        for each in conflicts(a, b)
    )
    clean = found == {setup.truth} and not endless
    varies = len(found) + endless > 1 or (endless and bool(pairs))
    graphs = []
    for block in program.blocks:
        number = {instruction: i for i, instruction in enumerate(block.instructions)}
        labels = tuple(f"{i.label} (line {i.node.source.line})" for i in block.instructions)
        edges = sorted(
            (number[early], number[late]) for late in block.instructions for early in late.after
        )
        graphs.append(
            Graph(
                block.title,
                labels,
                tuple(edges),
                tuple((number[a], number[b]) for a, b in pairs if a in number),
            )
        )
    verdict = "clean" if clean else "racy" if varies else "repeatable but wrong"
    overwritten = () if clean else tuple(dict.fromkeys(_overwritten(program)))
    return Explanation(
        verdict,
        setup.truth,
        found,
        endless,
        tuple(dict.fromkeys(missed)),
        overwritten,
        tuple(graphs),
    )
