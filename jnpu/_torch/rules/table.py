"""The tables of rules, and what a rule is given.

A rule is a JAX function with the arguments of its aten op. It is dispatched as `emulate` would, so
plain float arithmetic in it is the chip's, and it leaves the run's key to the interpreter.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ..._chips.device import Device
from ..._dtypes import F32, Spec, is_inexact
from ...ops._op import Context

aten: Any = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """A rule's first argument.

    Attributes:
        results: the shapes and dtypes that PyTorch expects. The rule's results are rounded to them.
    """

    device: Device
    compatible: bool
    results: tuple[Spec, ...]

    @property
    def context(self) -> Context:
        return Context(self.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.results[0].dtype


class Transposed(NamedTuple):
    """A matrix that is a transposed view, as a Linear layer's weight is, in its stored layout."""

    stored: Array


Matrix = Array | Transposed


def stored(x: Matrix) -> tuple[Array, bool]:
    """A matrix as it lies in memory, and whether that is transposed."""
    return (x.stored, True) if isinstance(x, Transposed) else (x, False)


def plain(value: Any) -> Any:
    """An argument, with any transposed views in it as ordinary arrays."""
    if isinstance(value, list):
        return list(map(plain, value))
    return value.stored.mT if isinstance(value, Transposed) else value


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """How one aten op is computed.

    Attributes:
        pointwise: whether each element is computed alone, so that the operands may be flattened.
        fixed_numbers: whether a pointwise rule needs to know its Python numbers.
        minds_layout: whether it takes transposed views as `Transposed`.
        typed_by_torch: whether PyTorch's meta kernel gives the results' shapes and dtypes.
    """

    compute: Callable[..., Any]
    pointwise: bool = False
    fixed_numbers: bool = False
    minds_layout: bool = False
    typed_by_torch: bool = True


RULES: dict[Any, Rule] = {}
"""Float arithmetic, by overload. In-place and `out=` forms are derived from these."""

MOVES: dict[Any, Rule] = {}
"""Exact ops. PyTorch itself runs them; these say the same in JAX, for the analyses."""


def _adding_to(table: dict[Any, Rule], ops: Sequence[Any], traits: Any) -> Callable[..., Any]:
    def register(compute: Function) -> Function:
        table.update(dict.fromkeys(ops, Rule(compute, **traits)))
        return compute

    return register


def rule(*ops: Any, **traits: bool) -> Callable[[Function], Function]:
    return _adding_to(RULES, ops, traits)


def pointwise(*ops: Any, **traits: bool) -> Callable[[Function], Function]:
    return rule(*ops, pointwise=True, **traits)


def move(*ops: Any) -> Callable[[Function], Function]:
    return _adding_to(MOVES, ops, {})


def wide(x: Any) -> Array:
    """A fused kernel computes in float32, and rounds once at the end."""
    is_wider = hasattr(x, "dtype") and not x.weak_type and is_inexact(x.dtype) and x.itemsize > 4
    return x if is_wider else jnp.asarray(x).astype(F32)


def is_number(value: Any, number: float) -> bool:
    """Whether an argument is known to be this number."""
    return isinstance(value, int | float) and value == number


def axes(x: Array, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction's `dim` names. None and an empty list mean all."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(each % x.ndim for each in dims) if dims and x.ndim else tuple(range(x.ndim))


def each_axis(value: Sequence[int], count: int) -> tuple[int, ...]:
    """A window's size, stride or padding may be given once for all its axes."""
    return tuple(value) * (count // len(value))
