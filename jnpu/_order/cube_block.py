"""One block of a matmul: a loop over K, whose every pass adds a window of terms."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .additions import add, wide_step
from .axes import pad_axis, split_axis
from .cube_windows import Block, Corner, Reading, read_block, spread_terms, window_reader
from .hints import Index, look_up, materialize, read_slice
from .order import cdiv, round_up

STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""

FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""

# The rows of A whose window stays in cache while the strips go by.
_ROWS_IN_CACHE = 2048

Advance = Callable[[Array, Array, Index, Index], Array]
"""`advance(total, k, end, count)` adds the first `count` of the windows that a `Reader` gives."""


def _repeat(first: Index, end: Index, body: Callable[[Array, Array], Array], total: Array) -> Array:
    """A while loop even if the count is known: it has less for XLA to simplify than a scan."""

    def one_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, total = state
        return number + 1, body(number, total)

    initial = (jnp.asarray(first, I32), total)
    return lax.while_loop(lambda state: state[0] < end, one_pass, initial)[1]


def _pieces_of(number: Index, size: int) -> Index:
    """`cdiv`, in fewer operations for a traced number."""
    if isinstance(number, int):
        return cdiv(number, size)
    return number if size == 1 else lax.div(number + (size - 1), np.int32(size))


def _follow(
    reading: Reading,
    advance: Advance,
    first_window: Index | None,
    initial: Array | None,
    shape: tuple[int, ...],
) -> Array:
    """Runs the loops of the walk. The accumulator of the first piece starts at `initial`."""
    walk, staged = reading.walk, reading.staged
    zeros = lax.full(shape, 0, F32)
    if first_window is not None and staged > 1:
        first_window = jnp.reshape(first_window, (-1, 1))

    def piece_sum(piece: Index) -> Array:
        begin, end = look_up(walk.edges, piece), look_up(walk.edges, piece + 1)
        windows = _pieces_of(end - begin, walk.width)

        def add_windows(turn: Array, total: Array) -> Array:
            count: Index = 1
            if staged > 1:
                count = jnp.minimum(staged, windows - turn * staged)
                turn = turn * staged + jnp.minimum(lax.iota(I32, staged)[None], count - 1)
            if first_window is not None:
                turn = lax.rem(turn + first_window, jnp.asarray(windows, I32))
            return advance(total, begin + walk.width * turn, end, count)

        start = zeros if initial is None else lax.select(piece == 0, initial, zeros)
        return _repeat(0, _pieces_of(windows, staged), add_windows, start)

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
        return read_block(bias, (corner.matrix, 0, corner.column), block._replace(rows=1))
    return read_block(bias, corner[:3], block)


def _from_step_sums(sums: Array, corner: Corner, block: Block, reading: Reading) -> Advance:
    def advance(total: Array, k: Array, end: Index, count: Index) -> Array:
        step = lax.div(k, np.int32(reading.walk.step))
        if reading.transposed:
            own = read_slice(sums, (corner.b_matrix, corner.column, step), (1, block.columns, 1))
        else:
            own = read_slice(sums, (corner.b_matrix, step, corner.column), block)
        return wide_step(total, [own.reshape(block)], bool(reading.can_be_tiny))

    return advance


def _from_operands(
    a: Array,
    b: Array,
    corner: Corner,
    block: Block,
    reading: Reading,
    shape: tuple[int, ...],
    outer_axes: tuple[int, int],
) -> Advance:
    """The accumulators' `shape` ends in [rows, strip]. `outer_axes` has the matrices and strips."""
    walk, strip = reading.walk, shape[-1]
    matrices, strips = outer_axes
    a_sizes = (block.matrices, block.rows, walk.width)
    read_a = window_reader(a, 2, (corner.a_matrix, corner.row, 0), a_sizes, reading)
    b_sizes = (block.matrices, walk.width, block.columns)
    read_b = window_reader(b, 1, (corner.b_matrix, 0, corner.column), b_sizes, reading)

    def advance(total: Array, k: Array, end: Index, count: Index) -> Array:
        window = read_a(k, end)
        of_a = materialize(window.astype(F64).ravel()).reshape(window.shape)
        of_b = pad_axis(read_b(k, end), -1, round_up(block.columns, strip))
        if reading.threaded or block.rows > FEW_ROWS:
            of_b = materialize(of_b)
        of_b = split_axis(of_b, -1, strip)

        def add_window(can_be_tiny: bool, number: Array | None, total: Array) -> Array:
            lefts = spread_terms(of_a, number, shape, (matrices, 2, None))
            rights = spread_terms(of_b, number, shape, (matrices, None, strips, 3))
            # A product of two float32 values is exact in float64, so fusing it changes nothing.
            terms = list(map(lax.mul, lefts, rights))
            for j in range(0, walk.width, walk.step):
                total = wide_step(total, terms[j : j + walk.step], can_be_tiny)
            return total

        if reading.staged == 1:
            return add_window(reading.can_be_tiny is not False, None, total)
        if isinstance(reading.can_be_tiny, bool):
            return _repeat(0, count, functools.partial(add_window, reading.can_be_tiny), total)
        # One of these loops has no passes. Unlike a branch, they keep the accumulators in place.
        with_flushing = jnp.where(reading.can_be_tiny, count, 0)
        total = _repeat(0, with_flushing, functools.partial(add_window, True), total)
        return _repeat(with_flushing, count, functools.partial(add_window, False), total)

    return advance


def block_product(
    operands: Sequence[Array], corner: Corner, block: Block, reading: Reading
) -> Array:
    """The `block` of `a @ b + bias` that begins at `corner`."""
    a, b, *bias = operands
    initial = _own_bias(bias[0], corner, block) if bias else None
    if reading.summed:
        advance = _from_step_sums(b, corner, block, reading)
        return _follow(reading, advance, corner.first_window, initial, block)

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
    sizes = (block.matrices, block.rows, cdiv(block.columns, strip), strip)
    # Threads share out the first axis, which a few matrices may not fill evenly.
    strips_first = (
        reading.staged > 1
        and 1 < block.matrices < sizes[2]
        and block.matrices * block.rows <= _ROWS_IN_CACHE
    )
    order = (2, 0, 1, 3) if strips_first else (0, 2, 1, 3)
    shape = tuple(sizes[axis] for axis in order)
    if initial is not None:
        initial = jnp.broadcast_to(split_axis(initial, 2, strip).transpose(order), shape)
    outer_axes = order.index(0), order.index(2)
    advance = _from_operands(a, b, corner, block, reading, shape, outer_axes)
    total = _follow(reading, advance, corner.first_window, initial, shape)
    by_rows = total.transpose(np.argsort(order)).reshape(block.matrices, block.rows, -1)
    return by_rows[..., : block.columns]
