"""Proves facts about index arrays by following them back to an `arange`."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from .frames import Frame, Node


class Ramp(NamedTuple):
    """An integer array that is not negative, changes along `axis` only, and never repeats along it.

    It is `exact` if it equals the position on that axis.
    """

    axis: int
    exact: bool


def _origin(frame: Frame, atom: Any) -> tuple[Node | None, np.ndarray | None]:
    """The node that makes `atom`, or its constant value, looking through calls."""
    if isinstance(atom, Literal):
        return None, np.asarray(atom.val)
    if node := frame.producers.get(atom):
        if node.callee is None:
            return node, None
        return _origin(node.callee, node.callee.jaxpr.outvars[node.eqn.outvars.index(atom)])
    if frame.caller and atom in frame.arguments:
        return _origin(frame.caller.frame, frame.arguments[atom])
    const = dict(zip(frame.jaxpr.constvars, frame.consts)).get(atom)
    return None, None if const is None or isinstance(const, jax.core.Tracer) else np.asarray(const)


def _operand(node: Node, position: int) -> tuple[Frame, Any]:
    return node.frame, node.eqn.invars[position]


def _constant(frame: Frame, atom: Any) -> np.ndarray | None:
    node, value = _origin(frame, atom)
    return _constant(*_operand(node, 0)) if node and node.name == "broadcast_in_dim" else value


def _never_true(frame: Frame, atom: Any) -> bool:
    """Recognises the test with which indexing wraps negative indices."""
    node, value = _origin(frame, atom)[0], _constant(frame, atom)
    if node and node.name == "lt":
        bound = _constant(*_operand(node, 1))
        return bound is not None and not bound.any() and ramp(*_operand(node, 0)) is not None
    return value is not None and not value.any()


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def ramp(frame: Frame, atom: Any) -> Ramp | None:
    node, value = _origin(frame, atom)
    if value is not None:
        axes, flat = _long_axes(value.shape), value.ravel()
        distinct = (
            len(axes) == 1
            and value.dtype.kind in "iu"
            and len(np.unique(flat[flat >= 0])) == flat.size
        )
        return Ramp(axes[0], np.array_equal(flat, np.arange(flat.size))) if distinct else None
    if node is None or node.outputs[0].dtype.kind not in "iu" or node.outputs[0].dtype.itemsize < 4:
        return None
    if node.name == "iota":
        return Ramp(node.params["dimension"], True)
    if node.name == "select_n":
        return ramp(*_operand(node, 1)) if _never_true(*_operand(node, 0)) else None
    if node.name in ("add", "mul"):
        for own, other in ((0, 1), (1, 0)):
            step = _constant(*_operand(node, other))
            if step is not None and step.size == 1 and step.item() >= (node.name == "mul"):
                found = ramp(*_operand(node, own))
                return found and Ramp(
                    found.axis, found.exact and step.item() == (node.name == "mul")
                )
        return None
    if node.name not in (
        "convert_element_type",
        "copy",
        "broadcast_in_dim",
        "transpose",
        "reshape",
        "squeeze",
    ):
        return None
    found, before, after = ramp(*_operand(node, 0)), node.inputs[0].shape, node.outputs[0].shape
    if found is None or before[found.axis] == 1:
        return None
    if node.name == "broadcast_in_dim":
        return found._replace(axis=node.params["broadcast_dimensions"][found.axis])
    if node.name == "transpose":
        return found._replace(axis=node.params["permutation"].index(found.axis))
    if [before[i] for i in _long_axes(before)] != [after[i] for i in _long_axes(after)] or (
        node.params.get("dimensions") and node.name == "reshape"
    ):
        return None
    return found._replace(axis=_long_axes(after)[_long_axes(before).index(found.axis)])


def index_parts(node: Node) -> Node | None:
    """The node that joins the coordinates of a gather's or a scatter's indices, one operand for each."""
    maker, shape = _origin(*_operand(node, 1))[0], node.inputs[1].shape
    joins = maker and maker.name == "concatenate" and maker.params["dimension"] == len(shape) - 1
    return maker if maker and joins and len(maker.inputs) == shape[-1] else None


def columns(node: Node) -> list[Ramp | None]:
    """What is known of each coordinate in the indices of a gather or a scatter."""
    count = node.inputs[1].shape[-1]
    if parts := index_parts(node):
        return [ramp(*_operand(parts, i)) for i in range(count)]
    return [ramp(*_operand(node, 1))] if count == 1 else [None] * count


def never_collides(node: Node) -> bool:
    """Whether a scatter provably writes each element at most once."""
    numbers, (operand, indices, _) = node.params["dimension_numbers"], node.inputs
    axes = [
        axis
        for axis in _long_axes(indices.shape[:-1])
        if axis not in numbers.scatter_indices_batching_dims
    ]
    if node.params["unique_indices"] or not axes:
        return True
    # Clipping can merge distinct indices, and windows that begin at distinct indices can overlap.
    clips = node.params["mode"] == jax.lax.GatherScatterMode.CLIP
    told_apart = {
        found.axis
        for found, target in zip(columns(node), numbers.scatter_dims_to_operand_dims)
        if found and target in numbers.inserted_window_dims
        if not clips or (found.exact and indices.shape[found.axis] == operand.shape[target])
    }
    return told_apart.issuperset(axes)
