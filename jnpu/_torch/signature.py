"""An op's arguments without their values, by which kernels and traces are cached."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .rules.table import Transposed

# These stay constants of a kernel, so that a rule can test for them.
_USUAL_NUMBERS = (0, 1, -1, 2)


class Slot(NamedTuple):
    """A tensor. A `transposed` one is handed over as it is stored, with its last axes swapped."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False


class Number(NamedTuple):
    """A Python number that is handed over as data, so that a new value compiles nothing."""

    kind: type


class Fixed(NamedTuple):
    """Any other value. `spelling` tells 1 from 1.0, and 0.0 from -0.0."""

    spelling: str
    value: Any


Frozen = Any
"""One of the three above, or a plain tuple of them."""


class Signature(NamedTuple):
    args: tuple[Frozen, ...]
    kwargs: tuple[tuple[str, Frozen], ...]

    @classmethod
    def of(
        cls,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        minds_layout: bool = False,
        numbers_as_data: bool = False,
    ) -> tuple["Signature", list[Any]]:
        """With the tensors and the numbers that fill its places, in order."""
        operands: list[Any] = []

        def freeze(value: Any) -> Frozen:
            if isinstance(value, torch.Tensor):
                operands.append(value)
                transposed = minds_layout and _is_transposed(value)
                return Slot(tuple(value.shape), value.dtype, transposed)
            if isinstance(value, list | tuple):
                return tuple(map(freeze, value))
            if numbers_as_data and type(value) in (int, float) and value not in _USUAL_NUMBERS:
                operands.append(value)
                return Number(type(value))
            return Fixed(repr(value), value)

        frozen_args = tuple(map(freeze, args))
        frozen_kwargs = tuple((name, freeze(value)) for name, value in kwargs.items())
        return cls(frozen_args, frozen_kwargs), operands

    def places(self) -> Iterator[Slot | Number]:
        def walk(frozen: Frozen) -> Iterator[Slot | Number]:
            if isinstance(frozen, Slot | Number):
                yield frozen
            elif not isinstance(frozen, Fixed):
                for item in frozen:
                    yield from walk(item)

        return walk((self.args, tuple(value for _, value in self.kwargs)))

    def fill(self, operands: Sequence[Any], wrap: bool = True) -> tuple[list[Any], dict[str, Any]]:
        """The arguments again. With `wrap`, a transposed operand says that it is."""
        remaining = iter(operands)

        def thaw(frozen: Frozen) -> Any:
            if isinstance(frozen, Fixed):
                return frozen.value
            if isinstance(frozen, Slot) and frozen.transposed and wrap:
                return Transposed(next(remaining))
            if isinstance(frozen, Slot | Number):
                return next(remaining)
            return list(map(thaw, frozen))

        args = list(map(thaw, self.args))
        return args, {name: thaw(value) for name, value in self.kwargs}

    def flattened(self, size: int) -> "Signature":
        """With every tensor that has axes as a vector of this size."""

        def flatten(frozen: Frozen) -> Frozen:
            is_array = isinstance(frozen, Slot) and frozen.shape
            return Slot((size,), frozen.dtype) if is_array else frozen

        kwargs = tuple((name, flatten(value)) for name, value in self.kwargs)
        return Signature(tuple(map(flatten, self.args)), kwargs)

    def with_any_numbers(self) -> "Signature":
        """With one float in place of every unusual one."""

        def replace(frozen: Frozen) -> Frozen:
            is_float = isinstance(frozen, Fixed) and isinstance(frozen.value, float)
            return Fixed("0.3", 0.3) if is_float and frozen.value not in _USUAL_NUMBERS else frozen

        kwargs = tuple((name, replace(value)) for name, value in self.kwargs)
        return Signature(tuple(map(replace, self.args)), kwargs)


def _is_transposed(tensor: torch.Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1


def stored_shape(slot: Slot) -> tuple[int, ...]:
    shape = slot.shape
    return (*shape[:-2], shape[-1], shape[-2]) if slot.transposed else shape
