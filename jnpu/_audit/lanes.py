"""Follows the batch through one equation, and notices where samples meet."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._compat import size_at
from .._dtypes import Spec
from .._walk.frames import Node
from .._walk.indices import columns
from ..ops._primitive import Op

MIXES = "It combines or selects across the batch axis, so a sample's result can depend on the other samples."
POSITION = "Its values depend on each sample's place in the batch."
ONE_KEY = "One random key serves the whole batch, so a sample's numbers depend on its place. Give each its own key."
SIZE = "The batch size itself enters the result."

_RESIZES = ("concatenate", "split", "tile")


class Lane(NamedTuple):
    """Where the batch lies: index `(outer * batch + sample) * inner + i` of `axis` belongs to `sample`.

    `inner` is None while the array is constant along that axis, so that any layout fits.
    """

    axis: int
    inner: int | None


@functools.lru_cache(maxsize=4096)
def layout(shape: tuple[Any, ...]) -> tuple[int, int] | bool:
    """The batch axis and one sample's share of it; False if there is none, True if samples cannot be told apart."""
    axes = [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]
    if len(axes) != 1:
        return bool(axes)
    share = size_at(shape[axes[0]], b=1)
    proportional = all(size_at(shape[axes[0]], b=size) == size * share for size in (2, 3, 1009))
    return (axes[0], share) if proportional else True


def _acts_along(node: Node, position: int) -> Sequence[int]:
    """Axes of an operand along which elements interact or move, where the shapes alone do not show it."""
    name, params, rank = node.name, node.params, node.inputs[position].ndim
    if isinstance(op := node.eqn.primitive, Op):
        _, operands, options = op.unpack(node.inputs, params)
        mixed = [*op.mixes(*map(Spec.of, operands), **options), (-1,)]
        return [axis % rank for axis in mixed[position]]
    if name.startswith("cum"):
        return [params["axis"]]
    if name in ("sort", "rev"):
        return params.get("dimensions", [params.get("dimension")])
    if name == "pad":
        return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    if name == "conv_general_dilated":
        return params["dimension_numbers"][position][params["batch_group_count"] == 1 :]
    if "window_dimensions" in params:
        windows = zip(params["window_dimensions"], params["padding"])
        return [axis for axis, (size, padding) in enumerate(windows) if size != 1 or any(padding)]
    if name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    return ()


def own_sample_column(node: Node, lanes: Sequence[Lane | None]) -> int | None:
    """In a gather or a scatter, the index column that makes each sample address its own row."""
    operand, indices = lanes[0], lanes[1]
    if (
        not operand
        or not indices
        or node.inputs[0].shape[operand.axis] != node.inputs[1].shape[indices.axis]
    ):
        return None
    numbers = node.params["dimension_numbers"]
    targets = (
        numbers.start_index_map if node.name == "gather" else numbers.scatter_dims_to_operand_dims
    )
    found = enumerate(zip(columns(node), targets))
    return next(
        (
            i
            for i, (ramp, target) in found
            if target == operand.axis and ramp == (indices.axis, True)
        ),
        None,
    )


def indexes(node: Node) -> bool:
    return node.name == "gather" or node.name.startswith("scatter")


def _addresses_other_samples(node: Node, lanes: Sequence[Lane | None]) -> bool:
    if not lanes or not lanes[0]:
        return False
    if node.name == "dynamic_update_slice":
        return not lanes[1]
    if not indexes(node) or own_sample_column(node, lanes) is not None:
        return False
    numbers = node.params["dimension_numbers"]
    if node.name == "gather":
        axis = lanes[0].axis
        whole: Any = node.eqn.invars[0].aval
        return (
            axis not in numbers.operand_batching_dims
            and node.params["slice_sizes"][axis] != whole.shape[axis]
        )
    return lanes[0].axis in numbers.inserted_window_dims or not lanes[2]


def _reshaped(node: Node, lane: Lane, axis: int, share: int) -> Lane | None:
    """The sample number keeps its stride in the flat array."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.params.get("dimensions") is not None:
        order = list(node.params["dimensions"])
        before, lane = [before[i] for i in order], lane._replace(axis=order.index(lane.axis))
    whole = size_at(before[lane.axis], b=1)
    if (
        lane.inner is None
        and share <= whole
        and math.prod(before[: lane.axis]) <= math.prod(after[:axis])
    ):
        return Lane(axis, None if share > 1 else 1)
    inner, remainder = divmod(
        (lane.inner or whole) * math.prod(before[lane.axis + 1 :]),
        math.prod(after[axis + 1 :]) or 1,
    )
    return Lane(axis, inner) if inner and not remainder and share % inner == 0 else None


def default_lane(aval: Any, inner: int | None = None) -> Lane | None:
    found = layout(tuple(aval.shape))
    return Lane(found[0], 1 if found[1] == 1 else inner) if isinstance(found, tuple) else None


def follow(node: Node, lanes: Sequence[Lane | None]) -> tuple[list[Lane | None], str | None]:
    """The lanes of a node's outputs, and the way in which it couples samples, if it does."""
    inners = {lane.inner for lane in lanes if lane} - {None}
    outputs = [default_lane(aval, next(iter(inners), None)) for aval in node.outputs]
    if node.name == "dim_as_value":
        return outputs, SIZE
    if any(layout(tuple(aval.shape)) is True for aval in node.inputs):
        return outputs, None  # The node that made this shape has been blamed.
    if not any(lanes):
        if not any(layout(tuple(aval.shape)) for aval in node.outputs):
            return outputs, None
        if node.name.startswith("random_") or node.name == "jnpu_draw":
            return outputs, ONE_KEY
        if not all(outputs):
            return outputs, MIXES
        if node.name == "tile":
            return [
                lane and lane._replace(inner=node.inputs[0].shape[lane.axis]) for lane in outputs
            ], None
        constant = node.name in ("broadcast_in_dim", "empty") or (
            node.name == "iota" and outputs[0] and outputs[0].axis != node.params["dimension"]
        )
        return outputs, None if constant else POSITION
    if not all(outputs) or len(inners) > 1 or _addresses_other_samples(node, lanes):
        return outputs, MIXES
    if any(lane and lane.axis in _acts_along(node, i) for i, lane in enumerate(lanes)):
        return outputs, MIXES
    shares = {
        size_at(aval.shape[lane.axis], b=1)
        for aval, lane in zip(node.inputs + node.outputs, [*lanes, *outputs])
        if lane
    }
    if node.name == "reshape":
        assert lanes[0] and outputs[0]
        moved = _reshaped(
            node, lanes[0], outputs[0].axis, size_at(node.outputs[0].shape[outputs[0].axis], b=1)
        )
        return ([moved], None) if moved else (outputs, MIXES)
    if node.name in _RESIZES:
        return outputs, MIXES if any(
            share % inner for share in shares for inner in inners if inner
        ) else None
    # A scatter's indices may hold several updates for each row.
    return outputs, MIXES if len(shares) > 1 and node.name != "jnpu_scatter" else None
