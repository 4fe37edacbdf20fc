"""The executor as a pure function from a state and a chosen step to the next state.

Sampling and enumeration both drive this one machine. A step is running an equation, entering a
loop or a cond, or leaving a block. Every step is computed and the chosen one is selected, which is
what a `switch` would come to under `vmap`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._errors import LimitError
from ._program import Block, Cell, Instruction, Program

MAX_INSTRUCTIONS = 256
_OWN_VALUE = np.int16(-1)  # The pointer of a cell that points at no other.


class _End(NamedTuple):
    """The moment when a loop or a cond has finished."""

    instruction: Instruction


Step = Instruction | Block
"""Starting an instruction, or leaving a block."""

Flag = Step | _End


class State(NamedTuple):
    """Where one schedule stands.

    Attributes:
        pending: uint32 words with a bit for each flag, set while that is yet to happen.
        aliasing: whether cells point at kept buffers. Without that, the result is the true one.
        values: the value of each cell that is no constant.
        pointers: for each cell that has targets, the number of the cell that it points at.
    """

    pending: Array
    aliasing: Array
    values: list[Array]
    pointers: list[Array]


def _completions(instructions: Iterable[Instruction]) -> list[Flag]:
    """For each instruction, the flag that is cleared when it has finished."""
    return [_End(each) if each.blocks else each for each in instructions]


class Machine:
    """Numbers the steps and cells of a program, and moves a `State` through them."""

    def __init__(self, program: Program) -> None:
        instructions = program.instructions
        if len(instructions) > MAX_INSTRUCTIONS:
            raise LimitError(
                f"The function has {len(instructions)} instructions, "
                f"past the limit of {MAX_INSTRUCTIONS}."
            )
        self.program = program
        self.owner = {block: each for each in instructions for block in each.blocks}
        self.steps: list[Step] = [*instructions, *program.blocks[1:]]  # Main is never left.

        flags: list[Flag] = [*self.steps, *(_End(each) for each in instructions if each.blocks)]
        self._bit = {flag: number for number, flag in enumerate(flags)}
        self._words = len(flags) // 32 + 1

        self._cells = list(program.arguments)
        for instruction in instructions:
            self._cells += instruction.outputs + instruction.private
        aliases = [cell for cell in self._cells if cell.targets]
        self.cell_number = {cell: number for number, cell in enumerate(self._cells)}
        self.pointer_number = {cell: number for number, cell in enumerate(aliases)}

    def mask(self, *flags: Flag) -> np.ndarray:
        """Words like `State.pending`, with the bits of these flags set."""
        total = sum(1 << self._bit[flag] for flag in set(flags))
        words = [(total >> (32 * word)) & 0xFFFF_FFFF for word in range(self._words)]
        return np.array(words, np.uint32)

    def opening(self, block: Block) -> np.ndarray:
        """The bits that entering `block` sets."""
        flags: list[Flag] = [*block.instructions, *_completions(block.instructions)]
        if block is not self.program.main:
            flags.append(block)
        return self.mask(*flags)

    def start(self, arguments: Sequence[Array], aliasing: ArrayLike) -> State:
        unwritten = self._cells[len(arguments) :]
        zeros = [jnp.zeros(cell.aval.shape, cell.aval.dtype) for cell in unwritten]
        # The conversion drops weak types, which a loop over states would refuse to change.
        values = [
            lax.convert_element_type(value, cell.aval.dtype)
            for value, cell in zip([*arguments, *zeros], self._cells)
        ]
        pointers = [jnp.asarray(_OWN_VALUE) for _ in self.pointer_number]
        pending = jnp.asarray(self.opening(self.program.main))
        return State(pending, jnp.asarray(aliasing), values, pointers)

    def ready(self, state: State) -> list[Array]:
        """For each step, whether it is pending while nothing that it waits for is."""
        ready = []
        for step in self.steps:
            awaited = step.instructions if isinstance(step, Block) else step.after
            own = self.mask(step)
            watched = self.mask(step, *_completions(awaited))
            ready.append(jnp.all((state.pending & watched) == own))
        return ready

    def read(self, state: State, cell: Cell) -> Array:
        if cell not in self.cell_number:
            return jnp.asarray(cell.value, cell.aval.dtype)
        value = state.values[self.cell_number[cell]]
        for target in cell.targets:
            number = self.cell_number[target]
            points_there = state.pointers[self.pointer_number[cell]] == number
            value = lax.select(points_there, state.values[number], value)
        return value

    def results(self, state: State) -> list[Array]:
        return [self.read(state, cell) for cell in self.program.main.results]

    def advance(self, state: State, chosen: Array) -> State:
        """Takes step number `chosen`. Any other number leaves the state as it is."""
        values = list(state.values)
        pointers = list(state.pointers)
        pending = state.pending
        for number, step in enumerate(self.steps):
            taken = chosen == number
            toggled = _Attempt(self, state, taken, values, pointers).take(step)
            pending = pending ^ jnp.where(taken, toggled, np.uint32(0))
        return State(pending, state.aliasing, values, pointers)


class _Attempt(NamedTuple):
    """One step, which reads `state` and, if it is `taken`, changes `values` and `pointers`.

    The methods that take a step return the bits of `pending` that it sets or clears.
    """

    machine: Machine
    state: State
    taken: Array
    values: list[Array]
    pointers: list[Array]

    def take(self, step: Step) -> ArrayLike:
        own = self.machine.mask(step)
        if isinstance(step, Block):
            return own ^ self._leave(step)
        if step.blocks:
            return own ^ self._enter(step)
        operands = [self._read(cell) for cell in step.inputs]
        self._write(step.outputs, step.node.bind(operands))
        return own

    def _enter(self, owner: Instruction) -> Array | np.ndarray:
        if owner.node.name == "cond":
            openings = map(self.machine.opening, owner.blocks)
            return lax.select_n(self._read(owner.inputs[0]), *openings)
        self._rebind(owner.carries, owner.initial_carries)
        if owner.node.name == "while":
            test, _ = owner.blocks
            return self.machine.opening(test)
        return self._continue_scan(owner, entering=True)

    def _leave(self, block: Block) -> Array | np.ndarray:
        owner = self.machine.owner[block]
        finish = self.machine.mask(_End(owner))
        if owner.node.name == "cond":
            self._rebind(owner.outputs, block.results)
            return finish
        if owner.node.name == "scan":
            self._rebind(owner.carries, block.results)
            return self._continue_scan(owner, entering=False)
        test, body = owner.blocks
        if block is test:
            goes_on = self._read(test.results[0]).any()
            return jnp.where(goes_on, self.machine.opening(body), finish)
        self._rebind(owner.carries, body.results)
        return self.machine.opening(test)

    def _continue_scan(self, scan: Instruction, entering: bool) -> Array | np.ndarray:
        """Stacks the rows of the iteration that ended, if any, and slices those of the next."""
        (body,) = scan.blocks
        finish = self.machine.mask(_End(scan))
        length = scan.node.params["length"]
        if length == 0:
            return finish

        def row_of(iteration: Array) -> Array:
            return length - 1 - iteration if scan.node.params["reverse"] else iteration

        iteration = self._read(scan.private[-1])
        if entering:
            following = jnp.zeros_like(iteration)
        else:
            stacks = scan.outputs[len(scan.carries) :]
            rows = body.results[len(scan.carries) :]
            updated = [
                lax.dynamic_update_index_in_dim(
                    self._read(stack), self._read(row), row_of(iteration), 0
                )
                for stack, row in zip(stacks, rows)
            ]
            self._write(stacks, updated)
            following = iteration + 1
        slices = [
            lax.dynamic_index_in_dim(self._read(sequence), row_of(following), keepdims=False)
            for sequence in scan.sequences
        ]
        self._write(scan.private, [*slices, following])
        return jnp.where(following < length, self.machine.opening(body), finish)

    def _read(self, cell: Cell) -> Array:
        return self.machine.read(self.state, cell)

    def _write(self, cells: Sequence[Cell], values: Sequence[ArrayLike]) -> None:
        for cell, value in zip(cells, values):
            number = self.machine.cell_number[cell]
            new = jnp.asarray(value, cell.aval.dtype)
            self.values[number] = lax.select(self.taken, new, self.values[number])

    def _rebind(self, aliases: Sequence[Cell], sources: Sequence[Cell]) -> None:
        """Copies the first `sources` into `aliases`, and points those at the kept buffers."""
        sources = sources[: len(aliases)]
        self._write(aliases, [self._read(source) for source in sources])
        for alias, source in zip(aliases, sources):
            if alias.targets:
                number = self.machine.pointer_number[alias]
                pointer = self._pointer_to(source)
                self.pointers[number] = jnp.where(self.taken, pointer, self.pointers[number])

    def _pointer_to(self, source: Cell) -> ArrayLike:
        if source.kept:
            number = np.int16(self.machine.cell_number[source])
            return jnp.where(self.state.aliasing, number, _OWN_VALUE)
        if source.targets:
            return self.state.pointers[self.machine.pointer_number[source]]
        return _OWN_VALUE
