"""Says why a function's result varies or is wrong."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._errors import whole_number
from .._source import Source
from ._program import Block, Cell, Hazard, Instruction, hazards
from ._run import MAX_STATES, Outcome, search, set_up

_PRINTED_OUTCOMES = 12

Pair = tuple[Instruction, Instruction]


class Conflict(NamedTuple):
    """One op reads, through `chain`, the buffer that another writes.

    Attributes:
        reader: the name of the op that reads.
        reader_source: its line of code.
        writer: the name of the op that writes.
        writer_source: its line of code.
        chain: how the writer's result reaches the reader, one phrase for each alias.

    Example:
        >>> import numpy as np
        >>> from jax import lax
        >>> from jnpu import races
        >>> def loop():
        ...     def step(carry, _):
        ...         i, total = carry
        ...         return (i + 1, total + 2 * i), None
        ...     return lax.scan(step, (np.int32(0), np.int32(0)), length=2)[0][1]
        >>> (conflict,) = races.explain(loop, reuse="all").missed
        >>> conflict.reader, conflict.writer
        ('mul', 'add')
    """

    reader: str
    reader_source: Source
    writer: str
    writer_source: Source
    chain: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"  {self.reader} at {self.reader_source} reads the buffer",
            f"  that {self.writer} at {self.writer_source} writes, because that result",
        ]
        lines += [f"    {phrase}" for phrase in self.chain]
        return "\n".join(lines)


class Graph(NamedTuple):
    """One block's instructions, the edges that the executor has, and those that it misses."""

    title: str
    labels: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    missed: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        width = max(map(len, self.labels), default=0)
        lines = [f"In {self.title}:"]
        for number, label in enumerate(self.labels):
            arrows = [f"--> {late}" for early, late in self.edges if early == number]
            arrows += [f"-?> {late} (missed)" for early, late in self.missed if early == number]
            line = f"  {number:2} {label:{width}}  {'  '.join(arrows)}"
            lines.append(line.rstrip())
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `jnpu.races.explain` found. `jnpu.plot.dependencies` draws its graphs.

    Attributes:
        verdict: "racy", "repeatable but wrong" or "clean", for the given arguments.
        truth: the outcome without any reuse of buffers.
        outcomes: those of all the schedules that ended.
        endless: whether some schedule did not end.
        missed: the conflicts that no path of edges orders.
        overwritten: if a result is wrong, the carried values that are overwritten before their
            last use. No edge cures those; only a copy or a fresh buffer does.
        graphs: the instructions and edges of each block.

    Example:
        >>> import numpy as np
        >>> from jnpu import races
        >>> races.explain(lambda x: x + x, np.int32(2))
        clean: the true result is (4,); schedules give (4,).
    """

    verdict: str
    truth: Outcome
    outcomes: set[Outcome]
    endless: bool
    missed: tuple[Conflict, ...]
    overwritten: tuple[Conflict, ...]
    graphs: tuple[Graph, ...]

    def __repr__(self) -> str:
        shown = [str(outcome) for outcome in sorted(self.outcomes)[:_PRINTED_OUTCOMES]]
        if len(self.outcomes) > _PRINTED_OUTCOMES:
            shown.append("...")
        given = ", ".join(shown) or "nothing"
        lines = [f"{self.verdict}: the true result is {self.truth}; schedules give {given}."]
        if self.endless:
            lines.append("Some schedule does not end.")
        lines += [f"Missed edge:\n{conflict}" for conflict in self.missed]
        lines += [f"Overwritten before its last use:\n{conflict}" for conflict in self.overwritten]
        lines += [str(graph) for graph in self.graphs if graph.missed]
        return "\n".join(lines)


def _conflict(hazard: Hazard) -> Conflict:
    reader, writer, chain = hazard
    return Conflict(reader.label, reader.node.source, writer.label, writer.node.source, chain)


def _missed(unordered: Sequence[Pair]) -> Iterator[Conflict]:
    for early, late in unordered:
        yield from map(_conflict, hazards(early, late))
        yield from map(_conflict, hazards(late, early))


def _late_uses(loop: Instruction, carry: Cell, target: Cell) -> Iterator[Conflict]:
    """The uses of `carry` after the body has written `target`, which it may point at, again."""
    body = loop.blocks[-1]
    chain = carry.targets[target]
    # `outer` is the instruction of the body itself that is, or holds, the writer.
    nested = ((outer, inner) for outer in body.instructions for inner in outer.inside())
    found = next(((outer, inner) for outer, inner in nested if target in inner.outputs), None)
    if found is None:
        return
    outer, writer = found

    for late in body.instructions:
        if outer in late.waits_for():
            for reader in late.inside():
                if carry in reader.reads():
                    yield _conflict(Hazard(reader, writer, chain))

    # A block yields only after all its instructions have run.
    for owner in (loop, *outer.inside()):
        for block in owner.blocks:
            follows_writer = block is body or writer in block.instructions
            if follows_writer and carry in block.results:
                conflict = _conflict(Hazard(owner, writer, chain))
                yield conflict._replace(reader=f"the yield of the {owner.label}")


def _overwritten(instructions: Sequence[Instruction]) -> Iterator[Conflict]:
    """Where a loop's carry is used after the instruction whose buffer it points at ran again."""
    loops = (instruction for instruction in instructions if instruction.is_loop)
    for loop in loops:
        for carry in loop.carries:
            for target in carry.targets:
                yield from _late_uses(loop, carry, target)


def _without_repeats(conflicts: Iterator[Conflict]) -> tuple[Conflict, ...]:
    return tuple(dict.fromkeys(conflicts))


def _graph(block: Block, unordered: Sequence[Pair]) -> Graph:
    number = {instruction: i for i, instruction in enumerate(block.instructions)}
    labels = [f"{each.label} (line {each.node.source.line})" for each in block.instructions]
    edges = [(number[early], number[late]) for late in block.instructions for early in late.after]
    missed = [(number[early], number[late]) for early, late in unordered if early in number]
    return Graph(block.title, tuple(labels), tuple(sorted(edges)), tuple(missed))


def _verdict(truth: Outcome, found: set[Outcome], endless: bool, misses_edges: bool) -> str:
    if endless:
        # If no schedule ends and no edge is missed, they all go wrong alike.
        return "racy" if found or misses_edges else "repeatable but wrong"
    if len(found) > 1:
        return "racy"
    return "clean" if found == {truth} else "repeatable but wrong"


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

    A schedule that does not end is reported, not raised.

    Args:
        fn: a JAX function that uses no PRNG keys.
        *args: its arguments, which may be any pytrees.
        reuse: which results keep their buffer: "branch", "all" or "none". See `jnpu.races`.
        mode: the executor: "parallel", "hazards", "sequential" or "trace".
        max_states: the most states that the search may visit.
        max_steps: the most steps in one schedule. By default, ten times the true run's, plus 100.

    Example:
        >>> import numpy as np
        >>> from jax import lax
        >>> from jnpu import races
        >>> def loop():
        ...     def step(carry, _):
        ...         i, total = carry
        ...         return (i + 1, total + 2 * i), None
        ...     return lax.scan(step, (np.int32(0), np.int32(0)), length=2)[0][1]
        >>> explanation = races.explain(loop, reuse="all")
        >>> explanation.verdict, explanation.truth, sorted(explanation.outcomes)
        ('racy', (2,), [(2,), (4,)])
    """
    max_states = whole_number("max_states", max_states, least=1, most=MAX_STATES)
    setup = set_up(fn, args, reuse, mode, max_steps)
    found, endless = search(setup, max_states)
    program = setup.compiled.program
    unordered = list(program.unordered_pairs())
    verdict = _verdict(setup.truth, found, endless, misses_edges=bool(unordered))
    overwritten = () if verdict == "clean" else _without_repeats(_overwritten(program.instructions))
    return Explanation(
        verdict=verdict,
        truth=setup.truth,
        outcomes=found,
        endless=endless,
        missed=_without_repeats(_missed(unordered)),
        overwritten=overwritten,
        graphs=tuple(_graph(block, unordered) for block in program.blocks),
    )
