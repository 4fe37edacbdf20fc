"""Traces a function so that every node's shapes are written in terms of the batch size."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from .._compat import size_at
from .._emulate.exact import has_floats
from .._emulate.rules import RULES
from .._errors import ArgumentError, Error
from .._walk.frames import Frame, Node
from .._walk.trace import Skeleton, as_jit_takes_it, as_pytree, is_array, split_call, trace

(BATCH,) = jax.export.symbolic_shape("b")
_TWO_SIZES = 5, 7  # Unlikely to equal another axis, which can change what JAX traces.
_VALUE_PARAMETERS = (
    "length",
    "y",
    "start_indices",
    "padding_config",
)  # Those that are not just a shape.


def shape_at(shape: Sequence[Any], batch: int) -> tuple[int, ...]:
    return tuple(size_at(size, b=batch) for size in shape)


class Divergence(NamedTuple):
    """The function itself runs other ops at another size."""

    node: Node | None
    sizes: tuple[int, int]


class BatchTrace(NamedTuple):
    """A program in terms of the batch size.

    Attributes:
        axes: the batch axis of each input.
        example: the same program at a concrete size, which routing needs.
        sized: the nodes and constants whose literal values change with the batch size.
    """

    frame: Frame
    axes: Sequence[int | None]
    example: Frame
    example_size: int
    notes: tuple[str, ...] = ()
    sized: frozenset[Any] = frozenset()
    divergence: Divergence | None = None


def _batch_axes(fn: Any, args: Sequence[Any], in_axes: Any) -> list[int | None]:
    """One axis, or None, for each array that `split_call` finds."""
    if in_axes is ...:
        if len(args) != 1:
            raise ArgumentError(
                f"in_axes must say which of the {len(args)} arguments carry the batch, as in in_axes=(None, 0)."
            )
        in_axes = 0
    prefix = None, tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes: list[Any] = []

    def note(axis: Any, subtree: Any) -> None:
        axes.extend(axis for leaf in jax.tree.leaves(subtree) if is_array(leaf))

    try:
        jax.tree.map(note, prefix, (as_pytree(fn), tuple(args)), is_leaf=lambda axis: axis is None)
    except ValueError:
        raise ArgumentError(
            f"in_axes={in_axes!r} does not match the {len(args)} arguments."
        ) from None
    return axes


def _example_size(arrays: Sequence[Any], axes: Sequence[int | None]) -> int:
    sizes = set()
    for array, axis in zip(arrays, axes):
        if axis is not None:
            if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
                raise ArgumentError(
                    f"in_axes gives axis {axis!r} for an array of shape {array.shape}."
                )
            sizes.add(array.shape[axis])
    if len(sizes) != 1:
        found = f"their sizes are {sorted(sizes)}" if sizes else "it marks no array"
        raise ArgumentError(f"in_axes must mark batch axes of one size, but {found}.")
    return max(1, sizes.pop())


def _trace_at(
    call: Skeleton, arrays: Sequence[Any], axes: Sequence[int | None], size: Any
) -> Frame:
    def resized(array: Any, axis: int) -> Any:
        return jax.ShapeDtypeStruct(
            [size if i == axis % array.ndim else n for i, n in enumerate(array.shape)], array.dtype
        )

    return trace(
        call, [array if axis is None else resized(array, axis) for array, axis in zip(arrays, axes)]
    ).frame


def _first_mismatch(left: Frame, right: Frame, sizes: tuple[int, int]) -> Divergence | None:
    def outline(node: Node | None) -> Any:
        return node and (
            node.name,
            node.source,
            [(aval.ndim, aval.dtype) for aval in (*node.inputs, *node.outputs)],
        )

    pairs = itertools.zip_longest(left.walk(), right.walk())
    return next((Divergence(a or b, sizes) for a, b in pairs if outline(a) != outline(b)), None)


def _interpolate(small: Frame, large: Frame) -> frozenset[Any]:
    """Rewrites the shapes of `small`'s nodes as lines through the two traces."""
    first, second = _TWO_SIZES

    def line(a: Any, b: Any) -> Any:
        slopes = [(n - m) // (second - first) for m, n in zip(a.shape, b.shape)]
        return a.update(
            shape=tuple(
                m + slope * (BATCH - first) if slope else m for m, slope in zip(a.shape, slopes)
            )
        )

    def differ(a: Any, b: Any) -> bool:
        """Constants that only repeat one sample's values along the batch axis do not."""
        if a is b:
            return False
        a, b = np.asarray(a), np.asarray(b)
        first = a[tuple(slice(None if m == n else 1) for m, n in zip(a.shape, b.shape))]
        return any(x.tobytes() != np.broadcast_to(first, x.shape).tobytes() for x in (a, b))

    sized: set[Any] = {
        var
        for var, a, b in zip(small.jaxpr.constvars, small.consts, large.consts)
        if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key) and differ(a, b)
    }
    for node, twin in zip(small.walk(), large.walk()):
        node.inputs, node.outputs = (
            list(map(line, node.inputs, twin.inputs)),
            list(map(line, node.outputs, twin.outputs)),
        )
        if any(
            isinstance(a, Literal) and isinstance(b, Literal) and differ(a.val, b.val)
            for a, b in zip(node.eqn.invars, twin.eqn.invars)
        ):
            sized.add(node)
        if any(node.params.get(name) != twin.params.get(name) for name in _VALUE_PARAMETERS):
            sized.add(node)
    return frozenset(sized)


def _arithmetic(frame: Frame, size: int) -> list[tuple[Node, Any]]:
    """The float arithmetic at one batch size, less what JAX adds or skips for symbolic sizes and for size 1."""
    found = []
    for node in frame.walk():
        if (
            (node.name in RULES or node.name.startswith("jnpu_"))
            and has_floats(node)
            and node.inputs
        ):
            given, made = (
                math.prod(shape_at(avals[0].shape, size)) for avals in (node.inputs, node.outputs)
            )
            contracts = node.name in ("dot_general", "conv_general_dilated", "reduce_sum")
            idle = node.name == "convert_element_type" or (
                node.name == "reduce_sum" and given == made
            )
            if not idle and (contracts or node.outputs[0].ndim):
                found.append((node, (node.name, node.source, made, contracts and given)))
    return found


def _other_arithmetic(general: Frame, concrete: Frame, size: int) -> Divergence | None:
    """`if batch == 1` is silently false for a symbolic size, and einsum picks its path by size."""
    pairs = itertools.zip_longest(
        _arithmetic(concrete, size), _arithmetic(general, size), fillvalue=(None, None)
    )
    return next(
        (Divergence(a or b, (size, size)) for (a, left), (b, right) in pairs if left != right), None
    )


def trace_batch(
    fn: Callable[..., Any], args: Sequence[Any], in_axes: Any, max_batch: int | None
) -> BatchTrace:
    """With `max_batch=None` the batch is not followed, and the shapes are the example's."""
    call, given = split_call(fn, args, {})
    arrays = list(map(as_jit_takes_it, given))
    if max_batch is None:
        frame = trace(call, arrays).frame
        return BatchTrace(frame, [None] * len(arrays), frame, 1)
    given_axes = _batch_axes(fn, args, in_axes)
    example_size = _example_size(arrays, given_axes)
    axes = [axis and axis % array.ndim for array, axis in zip(arrays, given_axes)]

    @functools.cache
    def at(size: Any) -> Frame:
        try:
            return _trace_at(call, arrays, axes, size)
        except Exception as error:
            if size is BATCH or size == example_size or isinstance(error, Error):
                raise
            raise ArgumentError(
                f"The function traces at batch size {example_size} but not at {size}: {error}\n"
                "Check in_axes, or pass check=('run',) to audit the one size."
            ) from error

    example = at(example_size)
    try:
        traced = BatchTrace(at(BATCH), axes, example, example_size)
    except (
        Exception
    ):  # The example traced, so it is the symbolic size that is refused, in whichever way.
        traced = _from_two_sizes(at, BatchTrace(example, axes, example, example_size))
    if traced.divergence:
        return traced
    sizes = sorted({1, example_size, max_batch})
    found = (_other_arithmetic(traced.frame, at(size), size) for size in sizes)
    note = f"Python code that tests the batch size was checked at sizes {', '.join(map(str, sizes))} only."
    return traced._replace(divergence=next(filter(None, found), None), notes=(*traced.notes, note))


def _from_two_sizes(at: Callable[[int], Frame], example: BatchTrace) -> BatchTrace:
    first, second = _TWO_SIZES
    if divergence := _first_mismatch(at(first), at(second), _TWO_SIZES):
        notes = ("Orders were therefore checked from run to run only, at the example's size.",)
        return example._replace(axes=[None] * len(example.axes), notes=notes, divergence=divergence)
    note = f"The function refuses a symbolic batch size, so its shapes come from two sizes, {first} and {second}."
    frame = Frame(at(first).program)
    return example._replace(frame=frame, notes=(note,), sized=_interpolate(frame, at(second)))
