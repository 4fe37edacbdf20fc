"""One block of a matmul: a loop over K, whose every pass adds a window of terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32, Spec
from .additions import add, wide_step
from .axes import pad_axis, split_axis
from .cube_windows import (
    Block,
    Corner,
    Reading,
    read_block,
    spread_terms,
    stage_reader,
    window_reader,
)
from .hints import Index, look_up, materialize, read_slice, zeros_after
from .order import cdiv, round_up

STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""

FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""

# The rows of A whose window stays in cache while the strips go by.
_ROWS_IN_CACHE = 2048
_LONG_AXIS = 16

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

        def add_windows(turn: Array, total: Array) -> Array:
            count: Index = 1
            if staged:
                count = jnp.minimum(staged, windows - turn * staged)
                turn = turn * staged + jnp.minimum(lax.iota(I32, staged)[None], count - 1)
            if first_window is not None:
                turn = lax.rem(turn + first_window, jnp.asarray(windows, I32))
            return advance(total, begin + walk.width * turn, end, count)

        start = zeros if initial is None else lax.select(piece == 0, initial, zeros)
        return _repeat(0, _pieces_of(windows, staged or 1), add_windows, start)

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


class _Layout(NamedTuple):
    """The accumulators of a block: its rows in `bands`, and its columns in `strips`.

    Attributes:
        order: the places of the bands, the matrices and the strips. Rows and columns follow.
    """

    bands: int
    matrices: int
    strips: int
    rows: int
    columns: int
    order: tuple[int, int, int]

    @classmethod
    def of(cls, block: Block, reading: Reading) -> Self:
        """Threads share out the first axis, so it should be long, or else even."""
        columns = min(STRIP, block.columns)
        strips = cdiv(block.columns, columns)
        fits = block.matrices * block.rows <= _ROWS_IN_CACHE
        strips_first = reading.threaded and block.matrices < strips and fits
        first = strips if strips_first or block.matrices == 1 else block.matrices
        is_uneven = reading.threaded and first % 2 and first < _LONG_AXIS
        bands = 2 if is_uneven and block.rows % 2 == 0 and block.rows > FEW_ROWS else 1
        order = (0, 2, 1) if strips_first else (0, 1, 2)
        return cls(bands, block.matrices, strips, block.rows // bands, columns, order)

    @property
    def shape(self) -> tuple[int, ...]:
        outer = (self.bands, self.matrices, self.strips)
        return (*(outer[self.order.index(axis)] for axis in range(3)), self.rows, self.columns)

    @property
    def _axes(self) -> tuple[int, ...]:
        """Where the axes of `[matrices, bands, rows, strips, columns]` lie."""
        bands, matrices, strips = self.order
        return matrices, bands, 3, strips, 4

    def arranged(self, x: Array) -> Array:
        """`x[matrices, rows, columns]` in this layout."""
        cut = split_axis(split_axis(x, 2, self.columns), 1, self.rows)
        return cut.transpose(np.argsort(self._axes))

    def by_rows(self, x: Array) -> Array:
        """The inverse of `arranged`, with the padding of the last strip."""
        return x.transpose(self._axes).reshape(self.matrices, self.bands * self.rows, -1)

    def terms(self, of_a: Array, of_b: Array, number: Array | None) -> list[Array]:
        """The products of a window of A and one of B, or of their staged windows `number`."""
        matrices, bands, rows, strips, columns = self._axes
        of_a, of_b = split_axis(of_a, -2, self.rows), split_axis(of_b, -1, self.columns)
        lefts = spread_terms(of_a, number, self.shape, (matrices, bands, rows, None))
        rights = spread_terms(of_b, number, self.shape, (matrices, None, strips, columns))
        # A product of two float32 values is exact in float64, so fusing it changes nothing.
        return list(map(lax.mul, lefts, rights))


def _from_operands(
    a: Array, b: Array, corner: Corner, block: Block, reading: Reading, layout: _Layout
) -> Advance:
    walk = reading.walk
    in_a = (a, 2, (corner.a_matrix, corner.row, 0), (block.matrices, block.rows, walk.width))
    in_b = (b, 1, (corner.b_matrix, 0, corner.column), (block.matrices, walk.width, block.columns))

    def widened(window: Array) -> Array:
        return window.astype(F64)

    def in_whole_strips(window: Array) -> Array:
        return pad_axis(window, -1, layout.strips * layout.columns)

    def add_terms(total: Array, terms: list[Array], can_be_tiny: bool) -> Array:
        for j in range(0, walk.width, walk.step):
            total = wide_step(total, terms[j : j + walk.step], can_be_tiny)
        return total

    if not reading.staged:
        read_a, read_b = window_reader(*in_a, reading), window_reader(*in_b, reading)

        def by_window(total: Array, k: Array, end: Index, count: Index) -> Array:
            of_a = materialize(widened(read_a(k, end)))
            of_b = in_whole_strips(read_b(k, end))
            if reading.threaded or block.rows > FEW_ROWS:
                of_b = materialize(of_b)
            terms = layout.terms(of_a, of_b, None)
            return add_terms(total, terms, reading.can_be_tiny is not False)

        return by_window

    stage_a = stage_reader(*in_a, reading, widened)
    stage_b = stage_reader(*in_b, reading, in_whole_strips)

    def by_stage(total: Array, k: Array, end: Index, count: Index) -> Array:
        of_a, of_b = stage_a(k, end), stage_b(k, end)

        def add_windows(first: Index, end: Index, total: Array, can_be_tiny: bool) -> Array:
            def add_window(number: Array, total: Array) -> Array:
                return add_terms(total, layout.terms(of_a, of_b, number), can_be_tiny)

            return _repeat(first, end, add_window, total)

        if isinstance(reading.can_be_tiny, bool):
            return add_windows(0, count, total, reading.can_be_tiny)
        # One of these loops has no passes. Unlike a branch, they keep the accumulators in place.
        with_flushing = jnp.where(reading.can_be_tiny, count, 0)
        total = add_windows(0, with_flushing, total, can_be_tiny=True)
        return add_windows(with_flushing, count, total, can_be_tiny=False)

    return by_stage


def block_product(
    operands: Sequence[Array], corner: Corner, block: Block, reading: Reading
) -> Array:
    """The `block` of `a @ b + bias` that begins at `corner`."""
    a, b, *bias = operands
    initial = _own_bias(bias[0], corner, block) if bias else None
    if reading.summed:
        advance = _from_step_sums(b, corner, block, reading)
        return reading.store(
            _follow(reading, advance, corner.first_window, initial, lax.full(block, 0, F32))
        )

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
    layout = _Layout.of(block, reading)
    if initial is not None:
        initial = layout.arranged(jnp.broadcast_to(initial, block))
    advance = _from_operands(a, b, corner, block, reading, layout)
    zeros = lax.full(layout.shape, 0, F32)
    if reading.threaded and block.rows > FEW_ROWS:
        corners = (corner.a_matrix, corner.row, 0), (corner.b_matrix, 0, corner.column)
        firsts = [[jnp.ravel(index)[0] for index in each] for each in corners]
        zeros = zeros_after(Spec(layout.shape, F32), *zip((a, b), firsts))
    total = _follow(reading, advance, corner.first_window, initial, zeros)
    return layout.by_rows(reading.store(total))[..., : block.columns]
