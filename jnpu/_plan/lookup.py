"""`jnpu.route`: looks up one operator in a chip's tables."""

import dataclasses
import functools
from collections.abc import Sequence

from jax.typing import DTypeLike

from .._chips.device import Device, checked_device
from .._chips.soc import AiCoreDtypes
from .._dtypes import as_dtype
from .._errors import ArgumentError, suggestion, whole_number
from .precision import running_dtype
from .promotion import promote
from .routing import Route, route_cast, route_op, route_real_div
from .size_rules import Sizes

_TABLED = [field.name for field in dataclasses.fields(AiCoreDtypes) if field.name != "other"]
OPERATORS = (*_TABLED, "cast")


def _checked_name(op: str, dtypes: int) -> str:
    name = str(op).strip().lower()
    if name not in OPERATORS:
        known = ", ".join(OPERATORS)
        raise ArgumentError(
            f"Unknown operator {op!r}.{suggestion(name, OPERATORS)} Known: {known}."
        )
    if name == "cast" and dtypes != 2:
        raise ArgumentError(f"cast takes a source and a target dtype, but got {dtypes}.")
    if dtypes not in (1, 2):
        raise ArgumentError(f"{name} takes one or two dtypes, but got {dtypes}.")
    return name


def _check_shapes(shape: Sequence[int], axis: int, index_shape: Sequence[int]) -> None:
    if not isinstance(shape, Sequence) or (shape and not -len(shape) <= axis < len(shape)):
        raise ArgumentError(f"shape={shape!r} must be a sequence of sizes that has an axis {axis}.")
    if not isinstance(index_shape, Sequence) or len(index_shape) not in (0, len(shape)):
        raise ArgumentError(f"index_shape={index_shape!r} must have as many axes as shape.")


def route(
    op: str,
    *dtypes: DTypeLike,
    device: Device,
    mode: int | None = None,
    is_scalar: bool | None = None,
    shape: Sequence[int] = (),
    axis: int = -1,
    k: int = 8,
    stable: bool = False,
    index_shape: Sequence[int] = (),
) -> Route:
    """The engine and output dtype that `device` picks for an operator.

    This is the dispatch decision. If the kernel would then refuse, `.refusal` says why. An operator
    with no AI CPU form raises `DtypeError` for a dtype that the AI Core lacks.

    Args:
        op: an operator's name, such as "real_div", "sort" or "cast".
        dtypes: one, or two to be promoted. For "cast", the source and the target.
        device: the chip. Its precision mode may lower the dtypes.
        mode, is_scalar: the entry points of "real_div".
        shape, axis: of the input of "sort", "topk", "gather_elements" and "scatter_add".
        k: of "topk".
        stable: whether a sort is stable and ascending.
        index_shape: of the int64 index of "gather_elements" and "scatter_add"; by default `shape`.

    Example:
        >>> import jnpu
        >>> [jnpu.route("topk", "int32", device=jnpu.Device(chip)).engine for chip in ("a2", "950")]
        ['aicpu', 'aicore']
    """
    checked_device(device)
    name = _checked_name(op, len(dtypes))
    given = tuple(map(as_dtype, dtypes))
    if name != "real_div" and (mode is not None or is_scalar is not None):
        raise ArgumentError(f"mode and is_scalar belong to real_div, not to {name}.")
    if name == "cast":
        return route_cast(given[0], given[1], device)
    route_in = functools.partial(route_op, name, device=device)
    first, last = (running_dtype(dtype, device, route_in) for dtype in (given[0], given[-1]))
    if name == "real_div":
        mode = None if mode is None else whole_number("mode", mode)
        return route_real_div(first, last, device.soc, mode, is_scalar)
    _check_shapes(shape, axis, index_shape)
    sizes = Sizes(tuple(shape), axis, k, stable, tuple(index_shape))
    return dataclasses.replace(route_op(name, promote(first, last), device, sizes), dtypes=given)
