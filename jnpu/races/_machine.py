"""The executor as a pure function from a state and a chosen step to the next state.

Sampling and enumeration both drive this one machine. A step is running an equation, entering a
loop or a cond, or leaving a block. Every step is computed and the chosen one is selected, which is
what a `switch` would come to under `vmap`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._errors import LimitError
from ._program import Block, Cell, Instruction, Program

MAX_INSTRUCTIONS = 256
_OWN_VALUE = np.int16(-1)


class State(NamedTuple):
    """`pending` has a bit for each step that is yet to run; `aliasing` off gives the true result."""

    pending: Array
    aliasing: Array
    values: list[Array]
    pointers: list[Array]


class Machine:
    def __init__(self, program: Program) -> None:
        self.program = program
        instructions = [
            instruction for block in program.blocks for instruction in block.instructions
        ]
        if len(instructions) > MAX_INSTRUCTIONS:
            raise LimitError(
                f"The function has {len(instructions)} instructions, past the limit of {MAX_INSTRUCTIONS}."
            )
        # An instruction with blocks has a second bit, which is cleared when it has finished.
        self.steps: list[Any] = [*instructions, *program.blocks[1:]]
        flags = [
            *self.steps,
            *(("end", instruction) for instruction in instructions if instruction.blocks),
        ]
        self._bit, self._words = (
            {flag: number for number, flag in enumerate(flags)},
            len(flags) // 32 + 1,
        )
        self._owner = {
            block: instruction for instruction in instructions for block in instruction.blocks
        }
        cells = [
            *program.arguments,
            *(cell for i in instructions for cell in i.outputs + i.private),
        ]
        self._cell = {cell: number for number, cell in enumerate(cells)}
        self._pointer = {
            cell: number for number, cell in enumerate(cell for cell in cells if cell.targets)
        }

    def _mask(self, flags: Sequence[Any]) -> np.ndarray:
        total = sum(1 << self._bit[flag] for flag in set(flags))
        return np.array(
            [total >> 32 * word & 0xFFFF_FFFF for word in range(self._words)], np.uint32
        )

    def _ends(self, instructions: Any) -> list[Any]:
        return [
            ("end", instruction) if instruction.blocks else instruction
            for instruction in instructions
        ]

    def _opening(self, block: Block) -> np.ndarray:
        return self._mask(
            [
                *block.instructions,
                *self._ends(block.instructions),
                *[block] * (block in self._owner),
            ]
        )

    def start(self, arguments: Sequence[Array], aliasing: Any) -> State:
        values = [
            *arguments,
            *(
                jnp.zeros(cell.aval.shape, cell.aval.dtype)
                for cell in list(self._cell)[len(arguments) :]
            ),
        ]
        values = [
            lax.convert_element_type(value, cell.aval.dtype)
            for value, cell in zip(values, self._cell)
        ]
        pointers = [jnp.asarray(_OWN_VALUE) for _ in self._pointer]
        return State(
            jnp.asarray(self._opening(self.program.main)), jnp.asarray(aliasing), values, pointers
        )

    def ready(self, state: State) -> list[Array]:
        """For each step, whether it is pending while nothing that it waits for is."""
        flags = []
        for step in self.steps:
            own = self._mask([step])
            watched = own | self._mask(
                self._ends(step.instructions if isinstance(step, Block) else step.after)
            )
            flags.append(jnp.all(state.pending & watched == own))
        return flags

    def read(self, state: State, cell: Cell) -> Any:
        if cell not in self._cell:
            return jnp.asarray(cell.value, cell.aval.dtype)
        value = state.values[self._cell[cell]]
        for target in cell.targets:
            number = self._cell[target]
            value = lax.select(
                state.pointers[self._pointer[cell]] == number, state.values[number], value
            )
        return value

    def results(self, state: State) -> list[Array]:
        return [self.read(state, cell) for cell in self.program.main.results]

    def advance(self, state: State, chosen: Array) -> State:
        """Takes step number `chosen`. Any other number leaves the state as it is."""
        values, pointers, pending = list(state.values), list(state.pointers), state.pending

        def write(when: Array, cells: Sequence[Cell], new: Sequence[Any]) -> None:
            for cell, value in zip(cells, new):
                values[self._cell[cell]] = lax.select(
                    when, jnp.asarray(value, cell.aval.dtype), values[self._cell[cell]]
                )

        def rebind(when: Array, aliases: Sequence[Cell], sources: Sequence[Cell]) -> None:
            write(when, aliases, [self.read(state, source) for source in sources])
            for alias, source in zip(aliases, sources):
                if alias.targets:
                    pointer = (
                        state.pointers[self._pointer[source]] if source.targets else _OWN_VALUE
                    )
                    pointer = (
                        jnp.where(state.aliasing, np.int16(self._cell[source]), _OWN_VALUE)
                        if source.kept
                        else pointer
                    )
                    pointers[self._pointer[alias]] = jnp.where(
                        when, pointer, pointers[self._pointer[alias]]
                    )

        for number, step in enumerate(self.steps):
            when, owner = chosen == number, self._owner.get(step, step)
            toggles = self._mask([step])
            if not owner.blocks:
                write(
                    when,
                    owner.outputs,
                    owner.node.bind([self.read(state, cell) for cell in owner.inputs]),
                )
            else:
                toggles = toggles ^ self._transfer(state, owner, step, when, write, rebind)
            pending = pending ^ jnp.where(when, toggles, np.uint32(0))
        return State(pending, state.aliasing, values, pointers)

    def _transfer(
        self, state: State, owner: Instruction, step: Any, when: Array, write: Any, rebind: Any
    ) -> Any:
        """Enters `owner` or leaves one of its blocks. Returns the bits that this sets or clears."""
        entering, finish, params = step is owner, self._mask([("end", owner)]), owner.node.params
        openings = [self._opening(block) for block in owner.blocks]
        if owner.node.name == "cond":
            if entering:
                return lax.select_n(self.read(state, owner.inputs[0]), *openings)
            rebind(when, owner.outputs, step.results)
            return finish
        if owner.node.name == "while" and step is owner.blocks[0]:
            return jnp.where(self.read(state, step.results[0]).any(), openings[1], finish)
        count = len(owner.carries)
        rebind(when, owner.outputs[:count], owner.carries if entering else step.results[:count])
        if owner.node.name == "while":
            return openings[0]
        length, done = params["length"], self.read(state, owner.private[-1])
        if length == 0:
            return finish

        def place(iteration: Any) -> Any:
            return length - 1 - iteration if params["reverse"] else iteration

        if not entering:
            stacks = zip(owner.outputs[count:], step.results[count:])
            rows = [
                lax.dynamic_update_index_in_dim(
                    self.read(state, ys), self.read(state, y), place(done), 0
                )
                for ys, y in stacks
            ]
            write(when, owner.outputs[count:], rows)
        following = jnp.zeros_like(done) if entering else done + 1
        sequences = owner.node.loop_inputs(owner.inputs)[2]
        slices = [
            lax.dynamic_index_in_dim(self.read(state, xs), place(following), keepdims=False)
            for xs in sequences
        ]
        write(when, owner.private, [*slices, following])
        return jnp.where(following < length, openings[0], finish)
