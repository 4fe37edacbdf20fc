"""Cuts a program into pieces, and compiles each distinct piece once.

XLA compiles every copy of a kernel anew, so unrolled layers are run one piece at a time instead.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .. import _compat
from .._dispatch.dispatch import Dispatched
from .._dtypes import as_operand
from .._walk.program import Program, Step, Value
from .._walk.trace import identity
from .interpreter import Count, Interpreter

# With fewer repeated kernels, compiling them all costs less than dispatching pieces would.
_WORTH_CUTTING = 8


def _is_embedded(value: Value) -> bool:
    """A scalar constant is part of its piece's code. Any other value is an argument."""
    return (
        value.constant is not None
        and np.ndim(value.constant) == 0
        and not isinstance(value.constant, Array)
    )


def _needed_steps(program: Program, is_wanted: Callable[[Step], bool]) -> list[Step]:
    needed = set(program.outputs)
    steps = []
    for step in reversed(program.steps):
        if is_wanted(step) or step.node.eqn.effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            steps.append(step)
    return steps[::-1]


class Piece(NamedTuple):
    """Consecutive steps.

    Attributes:
        run: `run(key, races_run, *inputs)` gives the new count and the outputs. None for a loop or
            a branch that the caller is to enter.
        last_read: the values that no later piece needs.
    """

    program: Program
    run: Callable[..., tuple[Count, list[Any]]] | None
    last_read: list[Value]


class Cutter:
    """Makes the pieces of one dispatched function, and of the programs nested in it.

    Args:
        shows: the steps whose operands and results must all leave their piece.
        enters: those that the caller runs itself.
    """

    def __init__(
        self,
        dispatched: Dispatched,
        shows: Callable[[Step], bool] = lambda step: False,
        enters: Callable[[Step], bool] = lambda step: False,
    ) -> None:
        self._dispatched = dispatched
        self._shows = shows
        self._enters = enters
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def _is_heavy(self, step: Step) -> bool:
        launch, rewrite, _ = self._dispatched.decisions[step]
        if step.programs:
            return True
        if rewrite:
            return any(each.claims for each in self._dispatched.launches(rewrite))
        return bool(launch and launch.claims)

    def _form(self, step: Step) -> Hashable:
        """Equal for steps that compute the same from their operands."""
        launch, rewrite, _ = self._dispatched.decisions[step]
        node = step.node
        scalars = tuple(
            np.asarray(x.constant).tobytes() if _is_embedded(x) else None for x in step.inputs
        )
        # Equal loops can differ in the levels of the scopes inside them.
        inside = tuple(self._form(inner) for program in step.programs for inner in program.steps)
        params = tuple((name, identity(value)) for name, value in node.params.items())
        how = rewrite or (params, launch and launch.device)
        return node.eqn.primitive, how, tuple(node.inputs), scalars, inside

    def is_repetitive(self, program: Program) -> bool:
        """Whether pieces pay. A mutable reference cannot pass from one to the next."""
        if any(
            _compat.is_reference(value.aval) for step in program.steps for value in step.outputs
        ):
            return False
        forms = [self._form(step) for step in program.steps if self._is_heavy(step)]
        distinct = len(set(forms))
        return len(forms) - distinct >= max(_WORTH_CUTTING, distinct)

    def _runs(self, program: Program) -> Iterator[list[Step]]:
        """Heavy steps stand alone. What differs in each layer is kept apart from the rest."""
        steps = _needed_steps(program, lambda step: self._shows(step) or self._enters(step))
        forms = {step: self._form(step) for step in steps}
        counts = collections.Counter(forms.values())
        has_layers = self.is_repetitive(program)

        def kind(step: Step) -> object:
            return step if self._is_heavy(step) else has_layers and counts[forms[step]] > 1

        return (list(run) for _, run in itertools.groupby(steps, kind))

    def _compile(self, piece: Program) -> Callable[..., Any]:
        made = (value for step in piece.steps for value in step.outputs)
        numbers = {value: number for number, value in enumerate((*piece.inputs, *made))}
        wiring = tuple(
            (self._form(step), tuple(map(numbers.get, step.inputs))) for step in piece.steps
        )
        form = wiring, tuple(numbers[value] for value in piece.outputs)
        dispatched = self._dispatched

        def run(key: Array | None, races_run: Count, *inputs: Any) -> tuple[Count, list[Any]]:
            return Interpreter(dispatched, key).counted(piece, races_run, *inputs)

        if form not in self._compiled:
            self._compiled[form] = jax.jit(run)
        return self._compiled[form]

    def cut(self, program: Program) -> list[Piece]:
        needed_later = set(program.outputs)
        pieces = []
        for steps in reversed(list(self._runs(program))):
            made = dict.fromkeys(value for step in steps for value in step.outputs)
            read = dict.fromkeys(value for step in steps for value in step.inputs)
            inputs = [value for value in read if value not in made and not _is_embedded(value)]
            shown = {
                value
                for step in filter(self._shows, steps)
                for value in (*step.inputs, *step.outputs)
            }
            outputs = [value for value in made if value in needed_later or value in shown]
            last_read = [value for value in (*inputs, *outputs) if value not in needed_later]
            needed_later.update(inputs)
            piece = Program(inputs, steps, outputs)
            pieces.append(
                Piece(piece, None if self._enters(steps[0]) else self._compile(piece), last_read)
            )
        return pieces[::-1]


class Values(dict[Value, Any]):
    """The arrays of one pass over a program."""

    def __missing__(self, value: Value) -> Any:
        return value.constant

    def read(self, wanted: Iterable[Value]) -> list[Any]:
        return [self[value] for value in wanted]

    def drop(self, unneeded: Iterable[Value]) -> None:
        for value in unneeded:
            self.pop(value, None)


@jax.tree_util.register_static
class Piecewise:
    """A program that is run piece by piece. It can leave a `jit`, in place of its results."""

    def __init__(self, program: Program, cutter: Cutter) -> None:
        self._program = program
        self._pieces = cutter.cut(program)

    def __call__(self, key: Array | None, args: Sequence[Any]) -> list[Array]:
        values = Values(zip(self._program.inputs, args, strict=True))
        races_run: Count = np.uint32(0)
        for piece, run, last_read in self._pieces:
            assert run is not None
            races_run, outputs = run(key, races_run, *values.read(piece.inputs))
            values.update(zip(piece.outputs, outputs))
            values.drop(last_read)
        return list(map(as_operand, values.read(self._program.outputs)))
