"""What rules share: their first argument, and two ways to rearrange axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from .._chips.device import Device
from ..ops._primitive import Launch

Rule = Callable[..., Any]


class Site(NamedTuple):
    """What a rule may know besides its operands."""

    device: Device
    backward: bool
    unique: bool
    """Whether a scatter provably writes each element at most once."""

    @property
    def launch(self) -> Launch:
        return Launch(self.device)


def other_axes(x: Array, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if not any(axis in axes for axes in taken)]


def merge_axes(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """Makes one axis of each group."""
    moved = lax.transpose(x, [axis for group in groups for axis in group])
    return lax.reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups])
