"""One block of a matmul: a loop over K, whose every pass adds a window of terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .._numerics.rounding import choose
from .additions import Load, add, wide_step
from .axes import pad_axis, split_axis
from .cube_walk import Walk
from .hints import Index, look_up, materialize, read_slice
from .order import cdiv, round_up

STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""

FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""

Reader = Callable[[Array, Index], Array]
"""`read(k, end)` gives the window that begins at term `k`, with zeros from term `end` on."""

Advance = Callable[[Array, Array, Index], Array]
"""`advance(total, k, end)` adds that window's products to the accumulators."""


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
        transposed: whether B is `[matrices, N, K]`. A is then `[matrices, K, M]`, in whole strips.
        summed: whether B holds the sum of each step, and A is not needed.
        can_be_tiny: whether a sum can be subnormal.
        threaded: whether its passes are shared among threads.
    """

    walk: Walk
    load: Load
    transposed: bool
    summed: bool
    can_be_tiny: bool
    threaded: bool = False


def _read(x: Array, corner: Sequence[Index], sizes: Sequence[int]) -> Array:
    """Matrices that all begin at the only matrix of `x` share one read."""
    if len(x) == 1 and not any(map(np.ndim, corner)):
        return jnp.broadcast_to(read_slice(x, corner, (1, *sizes[1:])), sizes)
    return read_slice(x, corner, sizes)


def _window_reader(
    x: Array, axis: int, corner: Sequence[Index], sizes: Sequence[int], load: Load, ragged: bool
) -> Reader:
    def window(k: Index) -> Array:
        return load(_read(x, [*corner[:axis], k, *corner[axis + 1 :]], sizes))

    if not ragged:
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


def _spread_terms(window: Array, shape: tuple[int, ...], axes: Sequence[int | None]) -> list[Array]:
    """Each term of a window, in float64 and broadcast to `shape`.

    `axes` maps the window's axes to those of `shape`, with None for the terms.
    """
    # Dropping the axes of size 1 once, and not for each term, saves compile time.
    kept = [i for i, axis in enumerate(axes) if axis is None or window.shape[i] > 1]
    squeezed = lax.reshape(window, [window.shape[i] for i in kept])
    targets = [axes[i] for i in kept]
    terms = lax.unstack(squeezed, targets.index(None))
    placed = [axis for axis in targets if axis is not None]
    return [lax.broadcast_in_dim(term.astype(F64), shape, placed) for term in terms]


def _repeat(first: Index, end: Index, body: Callable[[Array, Array], Array], total: Array) -> Array:
    """A while loop even if the count is known: it has less for XLA to simplify than a scan."""

    def one_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, total = state
        return number + 1, body(number, total)

    initial = (jnp.asarray(first, I32), total)
    return lax.while_loop(lambda state: state[0] < end, one_pass, initial)[1]


def _follow(
    walk: Walk,
    advance: Advance,
    first_window: Index | None,
    initial: Array | None,
    shape: tuple[int, ...],
) -> Array:
    """Runs the loops of `walk`. The accumulator of the first piece starts at `initial`."""
    zeros = lax.full(shape, 0, F32)

    def piece_sum(piece: Index) -> Array:
        begin, end = look_up(walk.edges, piece), look_up(walk.edges, piece + 1)
        if isinstance(begin, int):
            windows = cdiv(end - begin, walk.width)
        else:
            windows = lax.div(end - begin + (walk.width - 1), np.int32(walk.width))

        def add_window(turn: Array, total: Array) -> Array:
            if first_window is not None:
                turn = lax.rem(turn + first_window, jnp.asarray(windows, I32))
            return advance(total, begin + walk.width * turn, end)

        start = zeros if initial is None else lax.select(piece == 0, initial, zeros)
        return _repeat(0, windows, add_window, start)

    def chain(first: Index, end: Index, partial_sum: Callable[[Index], Array]) -> Array:
        return _repeat(first, end, lambda i, total: add(total, partial_sum(i)), zeros)

    def slice_sum(number: Index) -> Array:
        first, end = look_up(walk.first_pieces, number), look_up(walk.first_pieces, number + 1)
        return chain(first, end, piece_sum)

    pieces, slices = len(walk.edges) - 1, len(walk.first_pieces) - 1
    if pieces == 1:
        return piece_sum(0)
    return chain(0, slices, piece_sum if pieces == slices else slice_sum)


def _own_bias(bias: Array, corner: Corner, block: Block) -> Array:
    if bias.shape[1] == 1:
        return _read(bias, (corner.matrix, 0, corner.column), block._replace(rows=1))
    return _read(bias, corner[:3], block)


def _from_step_sums(sums: Array, corner: Corner, block: Block, reading: Reading) -> Advance:
    def advance(total: Array, k: Array, end: Index) -> Array:
        step = lax.div(k, np.int32(reading.walk.step))
        if reading.transposed:
            own = read_slice(sums, (corner.b_matrix, corner.column, step), (1, block.columns, 1))
        else:
            own = read_slice(sums, (corner.b_matrix, step, corner.column), block)
        return wide_step(total, [own.reshape(block)], reading.can_be_tiny)

    return advance


def _from_operands(
    a: Array, b: Array, corner: Corner, block: Block, reading: Reading, shape: tuple[int, ...]
) -> Advance:
    """The accumulators have the `shape` [matrices, strips, rows, strip]."""
    walk, load = reading.walk, reading.load
    strip = shape[-1]
    a_sizes = (block.matrices, block.rows, walk.width)
    read_a = _window_reader(a, 2, (corner.a_matrix, corner.row, 0), a_sizes, load, walk.ragged)
    b_sizes = (block.matrices, walk.width, block.columns)
    read_b = _window_reader(b, 1, (corner.b_matrix, 0, corner.column), b_sizes, load, walk.ragged)

    def advance(total: Array, k: Array, end: Index) -> Array:
        lefts = materialize(read_a(k, end).astype(F64))
        window = read_b(k, end)
        if reading.threaded or block.rows > FEW_ROWS:
            window = materialize(window)
        rights = _spread_terms(split_axis(window, 2, strip), shape, (0, None, 1, 3))
        # A product of two float32 values is exact in float64, so fusing it changes nothing.
        terms = list(map(lax.mul, _spread_terms(lefts, shape, (0, 2, None)), rights))
        for j in range(0, walk.width, walk.step):
            total = wide_step(total, terms[j : j + walk.step], reading.can_be_tiny)
        return total

    return advance


def block_product(
    operands: Sequence[Array], corner: Corner, block: Block, reading: Reading
) -> Array:
    """The `block` of `a @ b + bias` that begins at `corner`."""
    a, b, *bias = operands
    initial = _own_bias(bias[0], corner, block) if bias else None
    if reading.summed:
        advance = _from_step_sums(b, corner, block, reading)
        return _follow(reading.walk, advance, corner.first_window, initial, block)

    if reading.transposed:
        # B's rows lie along K, as A's do. So they change places, and A's few rows fill the vectors.
        turned = Corner(
            corner.matrix,
            corner.column,
            corner.row,
            corner.b_matrix,
            corner.a_matrix,
            corner.first_window,
        )
        sizes = Block(block.matrices, block.columns, round_up(block.rows, STRIP))
        if initial is not None:
            initial = pad_axis(jnp.broadcast_to(initial, block), 1, sizes.columns).mT
        return _in_strips(b, a, initial, turned, sizes, reading).mT[:, : block.rows]
    return _in_strips(a, b, initial, corner, block, reading)


def _in_strips(
    a: Array, b: Array, initial: Array | None, corner: Corner, block: Block, reading: Reading
) -> Array:
    strip = min(STRIP, block.columns)
    shape = (block.matrices, cdiv(block.columns, strip), block.rows, strip)
    if initial is not None:
        initial = jnp.broadcast_to(split_axis(initial, 2, strip).swapaxes(1, 2), shape)
    advance = _from_operands(a, b, corner, block, reading, shape)
    total = _follow(reading.walk, advance, corner.first_window, initial, shape)
    by_rows = total.swapaxes(1, 2).reshape(block.matrices, block.rows, -1)
    return by_rows[..., : block.columns]
