"""How a block of a matmul reads its operands: a window of terms at a time, or several at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, F64, I32
from .._numerics.rounding import bits, choose, from_bits
from .additions import Load
from .axes import pad_axis
from .cube_walk import Walk
from .hints import Index, materialize, materialize_flat, read_slice

Reader = Callable[[Array, Index], Array]
"""`read(k, end)` gives the window that begins at term `k`, with zeros from term `end` on.

If windows are staged, they are the last axis of `k`, and the second of the result.
"""


class Block(NamedTuple):
    matrices: int
    rows: int
    columns: int


class Corner(NamedTuple):
    """Where a block begins. If these are vectors, each of its matrices lies somewhere else.

    Attributes:
        a_matrix, b_matrix: an operand that is broadcast has its own matrix number.
        first_window: where a rotated K begins.
    """

    matrix: Index
    row: Index
    column: Index
    a_matrix: Index
    b_matrix: Index
    first_window: Index | None


class Reading(NamedTuple):
    """How a block gets at its terms.

    Attributes:
        store: what becomes of a finished block.
        transposed: whether B is `[matrices, N, K]`. A is then `[matrices, K, M]`, in whole strips.
        summed: whether B comes from `window_sums`, and A is not needed.
        can_be_tiny: whether a sum can be subnormal. An array if only the operands' values tell.
        threaded: whether its passes are shared among threads.
        staged: how many windows are read at once, ahead of the passes that add them. With 0, each
            pass reads its own.
        rotated: if `rotated_product` reads B, the dtype whose bits B holds.
    """

    walk: Walk
    load: Load
    store: Load
    transposed: bool
    summed: bool
    can_be_tiny: bool | Array
    threaded: bool = False
    staged: int = 0
    rotated: np.dtype | None = None


def read_block(x: Array, corner: Sequence[Index], sizes: Sequence[int]) -> Array:
    """Matrices that all begin at the only matrix of `x` share one read."""
    if len(x) == 1 and not any(map(np.ndim, corner)):
        return jnp.broadcast_to(read_slice(x, corner, (1, *sizes[1:])), sizes)
    return read_slice(x, corner, sizes)


def _at_term(corner: Sequence[Index], axis: int, k: Index) -> list[Index]:
    return [*corner[:axis], k, *corner[axis + 1 :]]


def _as_columns(x: Array, corner: Sequence[Index], matrices: int) -> list[Index]:
    """The corner of each matrix of a block, to be broadcast against the staged windows."""
    first = jnp.broadcast_to(corner[0], matrices)
    if len(x) > 1 and not any(map(np.ndim, corner)):
        first += lax.iota(I32, matrices)
    return [jnp.reshape(index, (-1, 1)) for index in (first, *corner[1:])]


def window_reader(
    x: Array, axis: int, corner: Sequence[Index], sizes: Sequence[int], reading: Reading
) -> Reader:
    """Reads one window of these `sizes` from `x`, whose K is the `axis`."""

    def window(k: Index) -> Array:
        return reading.load(read_block(x, _at_term(corner, axis, k), sizes))

    if not reading.walk.ragged:
        return lambda k, end: window(k)
    # A slice that would overhang the array is shifted back, so those come from a padded copy.
    width = sizes[axis]
    last = x.shape[axis] - width
    edge = pad_axis(window(last), axis, 2 * width)

    def read(k: Array, end: Index) -> Array:
        beyond = lax.dynamic_slice_in_dim(edge, k - last, width, axis, allow_negative_indices=False)
        values = lax.select(k > last, beyond, window(k))
        return choose(lax.broadcasted_iota(I32, sizes, axis) >= end - k, 0, values)

    return read


def stage_reader(
    x: Array,
    axis: int,
    corner: Sequence[Index],
    sizes: Sequence[int],
    reading: Reading,
    lay_out: Callable[[Array], Array],
) -> Reader:
    """As `window_reader`, for staged windows. Of the walk's edges, only the last may be ragged.

    `lay_out` is what becomes of the loaded windows before they are stored.
    """
    matrices, width = sizes[0], sizes[axis]
    corners = _as_columns(x, corner, matrices)

    def whole_windows(k: Array, end: Index) -> Array:
        stored = read_slice(x, _at_term(corners, axis, k), sizes)
        if axis == 2 and x.dtype == BF16:
            # In one kernel with the read, LLVM would fill vectors from several rows, word by word.
            stored = from_bits(materialize(bits(stored)), BF16)
            return materialize_flat(lay_out(reading.load(stored)))
        return materialize(lay_out(reading.load(stored)))

    if not reading.walk.ragged:
        return whole_windows
    # The short last window is made once, and put wherever a matrix comes to it.
    terms = x.shape[axis] % width
    begin = x.shape[axis] - terms
    short_sizes = [*sizes[:axis], terms, *sizes[axis + 1 :]]
    short = read_block(x, _at_term(corner, axis, begin), short_sizes)
    edge = materialize(lay_out(pad_axis(reading.load(short), axis, width)))

    def read(k: Array, end: Index) -> Array:
        numbers = jnp.where(k == begin, lax.iota(I32, reading.staged), reading.staged)
        places = lax.iota(I32, matrices), jnp.broadcast_to(numbers.min(-1), matrices)
        return whole_windows(k, end).at[places].set(edge, mode="drop", wrap_negative_indices=False)

    return read


def _staged_terms(windows: Array, number: Array, axis: int) -> list[Array]:
    """XLA would copy the whole window first, but reads a slice for each term in place."""
    sizes = [1 if i in (1, axis) else size for i, size in enumerate(windows.shape)]
    corner = [number if i == 1 else np.int32(0) for i in range(windows.ndim)]
    terms = []
    for term in range(windows.shape[axis]):
        corner[axis] = np.int32(term)
        one = lax.dynamic_slice(windows, corner, sizes, allow_negative_indices=False)
        terms.append(lax.squeeze(one, (1, axis)))
    return terms


def spread_terms(
    window: Array, number: Array | None, shape: tuple[int, ...], axes: Sequence[int | None]
) -> list[Array]:
    """Each term of a window, or of the staged window `number`, in float64 and of this `shape`.

    `axes` maps a window's axes to those of `shape`, with None for the terms.
    """
    if number is not None:
        terms = _staged_terms(window, number, 1 + axes.index(None))
    else:
        # Dropping the axes of size 1 once, and not for each term, saves compile time.
        kept = [i for i, axis in enumerate(axes) if axis is None or window.shape[i] > 1]
        axes = [axes[i] for i in kept]
        squeezed = lax.reshape(window, [window.shape[i] for i in kept])
        terms = list(lax.unstack(squeezed, axes.index(None)))
    placed = [axis for axis in axes if axis is not None]
    return [lax.broadcast_in_dim(term.astype(F64), shape, placed) for term in terms]
