"""Reads `in_axes` and `length_axes`: which axes of which arrays grow."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._errors import ArgumentError, suggestion
from .._walk.trace import as_pytree, is_array

Marks = list[tuple[int, ...]]
"""For each array that `split_call` finds, the axes that grow."""


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]


def _children(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda child: child is not tree)


def _spread(axes: Any, tree: Any, name: str) -> Marks:
    """`axes` is a prefix of `tree`, as for `jax.vmap`. A single array may have a tuple of axes."""
    if axes is None:
        return [() for _ in _arrays(tree)]
    if is_array(tree) or jax.tree_util.all_leaves([axes]):
        several = axes if isinstance(axes, tuple | list) else [axes]
        return [tuple(_checked(axis, array, name) for axis in several) for array in _arrays(tree)]
    (prefixes, structure), (subtrees, wanted) = _children(axes), _children(tree)
    if structure != wanted:
        raise ArgumentError(f"{name}={axes!r} does not match the arguments, which are {wanted}.")
    return [marks for pair in zip(prefixes, subtrees) for marks in _spread(*pair, name)]


def _checked(axis: Any, array: Any, name: str) -> int:
    is_integer = isinstance(axis, int | np.integer) and not isinstance(axis, bool)
    if not is_integer or not -array.ndim <= axis < array.ndim:
        raise ArgumentError(f"{name} gives axis {axis!r} for an array of shape {array.shape}.")
    return int(axis) % array.ndim


def _positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind in positional]


def _by_name(
    axes: Mapping[Any, Any], fn: Callable[..., Any], count: int, keywords: Sequence[str], name: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A positional argument is named by its parameter or by its position."""
    names = _positional_names(fn)[:count]
    known = [*names, *keywords]
    for key in axes:
        if key not in known and key not in range(count):
            raise ArgumentError(
                f"{name} names {key!r}, which is no argument of this call."
                + suggestion(str(key), known)
            )
    by_position = {names.index(key) if key in names else key: axis for key, axis in axes.items()}
    return tuple(map(by_position.get, range(count))), {key: axes.get(key) for key in keywords}


def marked_axes(
    axes: Any, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], name: str
) -> Marks:
    """`axes` is one integer for all inputs, a tuple for the positional ones, or a dict by name."""
    if isinstance(axes, Mapping):
        positional, keywords = _by_name(axes, fn, len(args), list(kwargs), name)
    elif isinstance(axes, tuple | list):
        if len(axes) != len(args):
            raise ArgumentError(f"{name}={axes!r} does not match the {len(args)} arguments.")
        positional, keywords = tuple(axes), None
    else:
        positional = keywords = axes
    marks = _spread((None, positional, keywords), (as_pytree(fn), tuple(args), kwargs), name)
    if not any(marks):
        raise ArgumentError(f"{name} must mark an axis, but it marks no array.")
    return marks


def default_in_axes(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Axis 0, if there is only one input that could carry the batch."""
    count = len(args) + sum(bool(_arrays(value)) for value in kwargs.values())
    if count != 1:
        raise ArgumentError(
            f"in_axes must say which of the {count} arguments carry the batch, "
            "as in in_axes=(None, 0)."
        )
    return 0
