"""What rules share: their first argument, and ways to rearrange axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from .._chips.device import Device
from ..ops._op import Context

Rule = Callable[..., Any]


class Site(NamedTuple):
    """What a rule may know besides its operands."""

    device: Device
    backward: bool
    unique: bool
    """Whether a scatter provably writes each element at most once."""

    @property
    def context(self) -> Context:
        return Context(self.device)


def other_axes(x: Array, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if not any(axis in axes for axes in taken)]


def merge_axes(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """Makes one axis of each group."""
    moved = lax.transpose(x, [axis for group in groups for axis in group])
    return lax.reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups])


def each_alone(axes: Sequence[int]) -> list[list[int]]:
    """Groups for `merge_axes` that leave these axes as they are."""
    return [[axis] for axis in axes]


def merge_to_front(x: Array, axes: Sequence[int]) -> Array:
    """Makes `axes` one first axis, and keeps the others."""
    return merge_axes(x, [axes, *each_alone(other_axes(x, axes))])
