"""Whether a trace at a third size is the program that the first two foretell.

Python code can test the size, and JAX itself skips or adds steps round axes of size 1. So both
programs are written out as lists of entries that ignore such axes, and then compared whole.
"""

import enum
import itertools
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive, jaxprs_in_params

from .._axes import Labels
from .._chips.device import Device
from .._walk.frames import Node
from .._walk.signatures import COPIES
from ..ops._op import Op
from .constants import agrees_at
from .paired import Mismatch, PairedProgram, PairedStep, PairedValue, Shape, Sizes

# These do nothing if their operand and their result have the same axes, apart from those of size 1.
_MAY_BE_IDLE = frozenset(
    {"broadcast_in_dim", "transpose", "squeeze", "slice", "rev", "tile", "concatenate", "stack"}
    | {"convert_element_type", "reduce_sum"}
)

# What these parameters say is in the labels and the sizes of the axes, or changes no value.
# fmt: off
_IMPLIED = frozenset({
    "shape", "new_sizes", "sizes", "slice_sizes", "limit_indices", "reps", "axis", "axes",
    "dimension", "dimensions", "broadcast_dimensions", "permutation", "dimension_numbers",
    "weak_type", "indices_are_sorted", "unique_indices", "sharding", "out_sharding", "unroll",
})
# fmt: on

_PLAIN = (numbers.Number, str, np.dtype, np.generic, enum.Enum, Primitive, Op, Device, type(None))


class _Entry(NamedTuple):
    """One step that does something, or the results of a program."""

    description: Hashable
    constants: list[PairedValue]
    node: Node | None


def plain_parameters(node: Node) -> dict[str, Any]:
    """The parameters that can be compared between traces. Programs and callbacks cannot."""

    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)

    plain = {name: value for name, value in node.params.items() if is_plain(value)}
    # A gather fills with NaN, which would not equal itself.
    return {name: "nan" if value != value else value for name, value in plain.items()}


class _Listing:
    """The entries of a paired program at one size."""

    def __init__(self, program: PairedProgram, sizes: Sizes, size: int) -> None:
        self.sizes = sizes
        self.size = size
        self.entries: list[_Entry] = []
        # A value stands for its elements in row-major order, so a reshape is another name for it.
        self._aliases: dict[PairedValue, PairedValue] = {}
        self._numbers: dict[PairedValue, int] = {}
        self._descriptions: dict[Hashable, Hashable | None] = {}
        self._add_program(program, None)

    def _shape(self, value: PairedValue) -> Shape:
        return self.sizes.shape_at(self.size, value.small, value.large)

    def _add_program(self, program: PairedProgram, caller: Node | None) -> None:
        self._number(program.inputs)
        for step in program.steps:
            self._add_step(step)
        last = program.steps[-1].node if program.steps else caller
        self._add("results", program.outputs, last)

    def _number(self, values: Sequence[PairedValue]) -> None:
        for value in values:
            self._numbers[value] = len(self._numbers)

    def _add(self, description: Hashable, inputs: Sequence[PairedValue], node: Node | None) -> None:
        origins = [self._aliases.get(value, value) for value in inputs]
        wiring = tuple(self._numbers.get(origin) for origin in origins)
        constants = [origin for origin in origins if origin.constants]
        self.entries.append(_Entry((description, wiring), constants, node))

    def _add_step(self, step: PairedStep) -> None:
        if not step.outputs and not step.programs and step.name.startswith("debug_"):
            return
        description = self._description(step)
        if description is None:
            for operand, result in zip(step.inputs, step.outputs):
                self._aliases[result] = self._aliases.get(operand, operand)
            return
        self._add(description, step.inputs, step.node)
        for program in step.programs:
            self._add_program(program, step.node)
        self._number(step.outputs)

    def _description(self, step: PairedStep) -> Hashable | None:
        """None for a step that does nothing. A model's layers repeat the same few steps."""
        values = (*step.inputs, *step.outputs)
        types = tuple((value.small, value.large, value.dtype) for value in values)
        key = step.name, types, *(tuple(node.params.items()) for node in (step.node, step.twin))
        if key not in self._descriptions:
            arrays = self._arrays(step)
            idle = self._is_idle(step, arrays)
            self._descriptions[key] = None if idle else (step.name, arrays, self._parameters(step))
        return self._descriptions[key]

    def _arrays(self, step: PairedStep) -> tuple[Hashable, ...]:
        """Each operand and result: its dtype and, for its long axes, their labels and sizes."""
        values = (*step.inputs, *step.outputs)
        axes = step.axes
        if axes is None:
            return tuple(
                (value.dtype, tuple(n for n in self._shape(value) if n != 1)) for value in values
            )
        numbers: dict[Hashable, int] = {}

        def describe(value: PairedValue, labels: Labels) -> Hashable:
            long = [(label, n) for label, n in zip(labels, self._shape(value)) if n != 1]
            return value.dtype, tuple(
                (numbers.setdefault(label, len(numbers)), n, axes.actions.get(label))
                for label, n in long
            )

        return tuple(map(describe, values, (*axes.inputs, *axes.outputs)))

    def _is_idle(self, step: PairedStep, arrays: tuple[Any, ...]) -> bool:
        if step.name in COPIES or (
            step.name == "reshape" and step.node.params["dimensions"] is None
        ):
            return True
        if step.name not in _MAY_BE_IDLE or len(arrays) != 2 or arrays[0] != arrays[1]:
            return False
        _, long_axes = arrays[0]
        return step.name != "rev" or not any(action for _, _, action in long_axes)

    def _parameters(self, step: PairedStep) -> Hashable:
        small = plain_parameters(step.node)
        if step.axes is not None:
            small = {name: value for name, value in small.items() if name not in _IMPLIED}
        large = plain_parameters(step.twin)
        own = [(name, self._at_size(value, large[name])) for name, value in small.items()]
        # A scatter's or a reduction's own function.
        nested = [] if step.programs else jaxprs_in_params(step.node.params)
        return *own, *(eqn.primitive for jaxpr in nested for eqn in jaxpr.eqns)

    def _at_size(self, small: Any, large: Any) -> Any:
        if small == large:
            return small
        if isinstance(small, tuple) and isinstance(large, tuple):
            return tuple(map(self._at_size, small, large))
        if isinstance(small, numbers.Integral):
            return self.sizes.at(self.size, int(small), int(large))
        return object()  # It follows the size in some other way, so it matches nothing.


def compare_at(
    general: PairedProgram, sizes: Sizes, other: PairedProgram, size: int, by_sample: bool
) -> None:
    """Raises `Mismatch` unless `general` foretells `other`, the trace at `size`."""
    expected = _Listing(general, sizes, size).entries
    found = _Listing(other, sizes, size).entries
    agreeing = set()
    for ours, theirs in itertools.zip_longest(expected, found):
        if not (ours and theirs) or ours.description != theirs.description:
            candidates = [entry.node for entry in (theirs, ours) if entry and entry.node]
            # A weight's placeholder says less than the step that the other trace has there.
            candidates.sort(key=lambda node: node.name == "empty")
            raise Mismatch(next(iter(candidates), None))
        for both in zip(ours.constants, theirs.constants):
            value, other_value = both
            if both not in agreeing:
                if not agrees_at(value, other_value.constants[0], sizes, size, by_sample):
                    raise Mismatch(theirs.node)
                agreeing.add(both)
