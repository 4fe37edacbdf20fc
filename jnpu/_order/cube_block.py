"""One block of a matmul: a loop over K, whose every pass adds a window of terms."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32, Spec
from .._numerics.rounding import from_bits
from .additions import add, by_pairs, wide_step
from .axes import pad_axis
from .cube_layout import FEW_ROWS, STRIP, Layout
from .cube_walk import WINDOW
from .cube_windows import (
    Block,
    Corner,
    Reading,
    read_block,
    stage_reader,
    window_reader,
)
from .hints import Index, look_up, materialize, read_slice, zeros_after
from .order import cdiv, round_up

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
    zeros: Array,
) -> Array:
    """Runs the loops of the walk. The accumulator of the first piece starts at `initial`."""
    walk, staged = reading.walk, reading.staged
    if first_window is not None and staged:
        first_window = jnp.reshape(first_window, (-1, 1))

    def piece_sum(piece: Index) -> Array:
        begin, end = look_up(walk.edges, piece), look_up(walk.edges, piece + 1)
        windows = _pieces_of(end - begin, walk.width)

        def add_next(turn: Array, total: Array) -> Array:
            count: Index = 1
            if staged:
                count = jnp.minimum(staged, windows - turn * staged)
                turn = turn * staged + jnp.minimum(lax.iota(I32, staged)[None], count - 1)
            if first_window is not None:
                turn = lax.rem(turn + first_window, jnp.asarray(windows, I32))
            return advance(total, begin + walk.width * turn, end, count)

        start = zeros if initial is None else lax.select(piece == 0, initial, zeros)
        return _repeat(0, _pieces_of(windows, staged or 1), add_next, start)

    def chain(first: Index, end: Index, partial_sum: Callable[[Index], Array]) -> Array:
        return _repeat(first, end, lambda i, total: add(total, partial_sum(i)), zeros)

    def slice_sum(number: Index) -> Array:
        first, end = look_up(walk.first_pieces, number), look_up(walk.first_pieces, number + 1)
        return chain(first, end, piece_sum)

    pieces, slices = len(walk.edges) - 1, len(walk.first_pieces) - 1
    if pieces == 1:
        return piece_sum(0)
    return chain(0, slices, piece_sum if pieces == slices else slice_sum)


def _add_terms(total: Array, terms: Sequence[Array], step: int, can_be_tiny: bool) -> Array:
    for first in range(0, len(terms), step):
        total = wide_step(total, terms[first : first + step], can_be_tiny)
    return total


def add_windows(
    total: Array, terms_of: Callable[[Array], Sequence[Array]], count: Index, reading: Reading
) -> Array:
    """Adds `count` windows, each in a pass. `terms_of(number)` gives a window's products."""

    def add_window(can_be_tiny: bool, number: Array, total: Array) -> Array:
        return _add_terms(total, terms_of(number), reading.walk.step, can_be_tiny)

    if isinstance(reading.can_be_tiny, bool):
        return _repeat(0, count, functools.partial(add_window, reading.can_be_tiny), total)
    # One of these loops has no passes. Unlike a branch, they keep the accumulators in place.
    with_flushing = jnp.where(reading.can_be_tiny, jnp.asarray(count, I32), 0)
    total = _repeat(0, with_flushing, functools.partial(add_window, True), total)
    return _repeat(with_flushing, count, functools.partial(add_window, False), total)


def zeros_for(a: Array, b: Array, corner: Corner, shape: tuple[int, ...]) -> Array:
    """The accumulators of a large block, which should be written only when its turn has come."""
    corners = (corner.a_matrix, corner.row), (corner.b_matrix, 0, corner.column)
    firsts = [[jnp.ravel(index)[0] for index in each] for each in corners]
    return zeros_after(Spec(shape, F32), *zip((a, b), firsts))


def own_bias(bias: Array, corner: Corner, block: Block) -> Array:
    if bias.shape[1] == 1:
        return read_block(bias, (corner.matrix, 0, corner.column), block._replace(rows=1))
    return read_block(bias, corner[:3], block)


def _from_window_sums(sums: Array, corner: Corner, block: Block, reading: Reading) -> Advance:
    def window_sum(number: Array) -> Array:
        place: list[Index] = [number, corner.column]
        sizes = [1, block.columns]
        if reading.transposed:
            place, sizes = place[::-1], sizes[::-1]
        words = read_slice(sums, (corner.b_matrix, *place, 0), (1, *sizes, sums.shape[-1]))
        return from_bits(words, F64).reshape(block)

    def advance(total: Array, k: Array, end: Index, count: Index) -> Array:
        first = lax.div(k, np.int32(WINDOW))
        parts = [window_sum(first + part) for part in range(reading.walk.step // WINDOW)]
        return wide_step(total, [by_pairs(parts, lax.add)], bool(reading.can_be_tiny))

    return advance


def _from_operands(
    a: Array, b: Array, corner: Corner, block: Block, reading: Reading, layout: Layout
) -> Advance:
    walk = reading.walk
    in_a = (a, 2, (corner.a_matrix, corner.row, 0), (block.matrices, block.rows, walk.width))
    in_b = (b, 1, (corner.b_matrix, 0, corner.column), (block.matrices, walk.width, block.columns))

    def widened(window: Array) -> Array:
        return window.astype(F64)

    def in_whole_strips(window: Array) -> Array:
        return pad_axis(window, -1, layout.strips * layout.columns)

    if not reading.staged:
        read_a, read_b = window_reader(*in_a, reading), window_reader(*in_b, reading)

        def by_window(total: Array, k: Array, end: Index, count: Index) -> Array:
            of_a = materialize(widened(read_a(k, end)))
            of_b = in_whole_strips(read_b(k, end))
            if reading.threaded or block.rows > FEW_ROWS:
                of_b = materialize(of_b)
            terms = layout.terms(of_a, of_b, None)
            return _add_terms(total, terms, walk.step, reading.can_be_tiny is not False)

        return by_window

    stage_a = stage_reader(*in_a, reading, widened)
    stage_b = stage_reader(*in_b, reading, in_whole_strips)

    def by_stage(total: Array, k: Array, end: Index, count: Index) -> Array:
        of_a, of_b = stage_a(k, end), stage_b(k, end)
        return add_windows(total, functools.partial(layout.terms, of_a, of_b), count, reading)

    return by_stage


def block_product(
    operands: Sequence[Array], corner: Corner, block: Block, reading: Reading
) -> Array:
    """The `block` of `a @ b + bias` that begins at `corner`."""
    a, b, *bias = operands
    initial = own_bias(bias[0], corner, block) if bias else None
    if reading.summed:
        advance = _from_window_sums(b, corner, block, reading)
        zeros = lax.full(block, 0, F32)
        return reading.store(_follow(reading, advance, corner.first_window, initial, zeros))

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
    layout = Layout.of(block, reading)
    if initial is not None:
        initial = layout.arranged(jnp.broadcast_to(initial, block))
    advance = _from_operands(a, b, corner, block, reading, layout)
    zeros = lax.full(layout.shape, 0, F32)
    if reading.threaded and block.rows > FEW_ROWS:
        zeros = zeros_for(a, b, corner, layout.shape)
    total = _follow(reading, advance, corner.first_window, initial, zeros)
    return layout.by_rows(reading.store(total))[..., : block.columns]
