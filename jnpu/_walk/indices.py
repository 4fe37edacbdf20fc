"""Proves that a scatter's indices never collide, by following them back to an `arange`."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from .frames import Frame, Node

_MOVES = ("convert_element_type", "copy", "broadcast_in_dim", "transpose", "reshape", "squeeze")


class Ramp(NamedTuple):
    """An integer array that is not negative, changes along `axis` only, and never repeats along it.

    It is `exact` if it equals the position on that axis.
    """

    axis: int
    exact: bool


class _Permuted(NamedTuple):
    """A result of a sort, which holds the elements of its operand at this position."""

    sort: Node
    position: int


_Origin = Node | np.ndarray | _Permuted | None


def _origin(frame: Frame, atom: Any) -> _Origin:
    """The node that makes `atom`, or its constant value, looking through calls."""
    if isinstance(atom, Literal):
        return np.asarray(atom.val)
    if node := frame.producers.get(atom):
        if node.name == "sort":
            return _Permuted(node, node.eqn.outvars.index(atom))
        if node.callee is None:
            return node
        return _origin(node.callee, node.callee.jaxpr.outvars[node.eqn.outvars.index(atom)])
    if frame.caller and atom in frame.arguments:
        return _origin(frame.caller.frame, frame.arguments[atom])
    const = dict(zip(frame.jaxpr.constvars, frame.consts)).get(atom)
    if const is None or isinstance(const, jax.core.Tracer):
        return None
    return np.asarray(const)


def _operand(node: Node, position: int) -> _Origin:
    return _origin(node.frame, node.eqn.invars[position])


def _constant(origin: _Origin) -> np.ndarray | None:
    """The values that an array holds, if it is a constant or a broadcast of one."""
    if not isinstance(origin, Node):
        return origin if isinstance(origin, np.ndarray) else None
    return _constant(_operand(origin, 0)) if origin.name == "broadcast_in_dim" else None


def _all_zero(origin: _Origin) -> bool:
    values = _constant(origin)
    return values is not None and not values.any()


def _never_true(origin: _Origin) -> bool:
    """Recognises the test with which indexing wraps negative indices."""
    if isinstance(origin, Node) and origin.name == "lt":
        return _all_zero(_operand(origin, 1)) and _ramp(_operand(origin, 0)) is not None
    return _all_zero(origin)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _ramp_of_constant(values: np.ndarray) -> Ramp | None:
    axes = _long_axes(values.shape)
    flat = values.ravel()
    if len(axes) != 1 or values.dtype.kind not in "iu":
        return None
    if (flat < 0).any() or len(np.unique(flat)) < flat.size:
        return None
    return Ramp(axes[0], exact=np.array_equal(flat, np.arange(flat.size)))


def _ramp_of_arithmetic(node: Node) -> Ramp | None:
    """Adding a number from 0 up, or multiplying by one from 1 up, keeps a ramp."""
    neutral = 1 if node.name == "mul" else 0
    for own, other in ((0, 1), (1, 0)):
        number = _constant(_operand(node, other))
        if number is not None and number.size == 1 and number.item() >= neutral:
            found = _ramp(_operand(node, own))
            return found and Ramp(found.axis, found.exact and number.item() == neutral)
    return None


def _moved_axis(node: Node, axis: int) -> int | None:
    """Where an axis of the operand lies in the result, if it stays whole."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if before[axis] == 1:
        return None
    if node.name == "broadcast_in_dim":
        return node.params["broadcast_dimensions"][axis]
    if node.name == "transpose":
        return node.params["permutation"].index(axis)
    if node.name == "reshape" and node.params["dimensions"]:
        return None
    old_axes, new_axes = _long_axes(before), _long_axes(after)
    if [before[i] for i in old_axes] != [after[i] for i in new_axes]:
        return None
    return new_axes[old_axes.index(axis)]


def _ramp(origin: _Origin) -> Ramp | None:
    if isinstance(origin, _Permuted):
        found = _ramp(_operand(*origin))
        is_vector = len(_long_axes(origin.sort.inputs[0].shape)) == 1
        return found._replace(exact=False) if found and is_vector else None
    if not isinstance(origin, Node):
        return None if origin is None else _ramp_of_constant(origin)
    dtype = origin.outputs[0].dtype
    if dtype.kind not in "iu" or dtype.itemsize < 4:  # Narrow integers may have wrapped round.
        return None
    if origin.name == "iota":
        return Ramp(origin.params["dimension"], exact=True)
    if origin.name == "select_n":
        return _ramp(_operand(origin, 1)) if _never_true(_operand(origin, 0)) else None
    if origin.name in ("add", "mul"):
        return _ramp_of_arithmetic(origin)
    if origin.name in _MOVES and (found := _ramp(_operand(origin, 0))):
        axis = _moved_axis(origin, found.axis)
        return None if axis is None else Ramp(axis, found.exact)
    return None


def _index_parts(node: Node) -> Node | None:
    """The node that joins the coordinates of a gather's or a scatter's indices."""
    maker = _operand(node, 1)
    shape = node.inputs[1].shape
    if not isinstance(maker, Node) or maker.name != "concatenate":
        return None
    one_each = maker.params["dimension"] == len(shape) - 1 and len(maker.inputs) == shape[-1]
    return maker if one_each else None


def _columns(node: Node) -> list[Ramp | None]:
    """What is known of each coordinate in the indices of a gather or a scatter."""
    count = node.inputs[1].shape[-1]
    if parts := _index_parts(node):
        return [_ramp(_operand(parts, i)) for i in range(count)]
    return [_ramp(_operand(node, 1))] if count == 1 else [None] * count


def never_collides(node: Node) -> bool:
    """Whether a scatter provably writes each element at most once."""
    numbers = node.params["dimension_numbers"]
    operand, indices, _ = node.inputs
    update_axes = set(_long_axes(indices.shape[:-1])) - set(numbers.scatter_indices_batching_dims)
    if node.params["unique_indices"] or not update_axes:
        return True
    clips = node.params["mode"] == jax.lax.GatherScatterMode.CLIP
    told_apart = set()
    for found, target in zip(_columns(node), numbers.scatter_dims_to_operand_dims):
        # Windows that begin at distinct indices can overlap, and clipping can merge indices.
        if found is None or target not in numbers.inserted_window_dims:
            continue
        in_range = found.exact and indices.shape[found.axis] == operand.shape[target]
        if in_range or not clips:
            told_apart.add(found.axis)
    return told_apart >= update_axes
