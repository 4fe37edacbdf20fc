"""One block of a matmul: a loop over K, whose every pass adds a window of terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .._numerics.rounding import bits, choose, from_bits
from .additions import CHAIN, Load, add, by_pairs, chained, loaded, wide_step
from .axes import pad_axis, split_axis
from .cube_walk import WINDOW, Walk
from .hints import Index, look_up, materialize, read_slice
from .order import cdiv

STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""

FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""

Reader = Callable[[Array, Index], Array]
"""`read(k, end)` gives the window that begins at term `k`, with zeros from term `end` on."""


class Block(NamedTuple):
    matrices: int
    rows: int
    columns: int


class Corner(NamedTuple):
    """Where a block begins. An operand that is broadcast has its own matrix number."""

    matrix: Index
    row: Index
    column: Index
    a_matrix: Index
    b_matrix: Index


def _interleave(rows: Array, strip: int) -> Array:
    """`rows[N, K]` as `[N / strip, K, strip]`. Stacking is much faster than transposing."""
    strips = materialize(split_axis(bits(rows), 0, strip))
    stacked = materialize(jnp.stack(lax.unstack(strips, 1), -1))
    return from_bits(stacked, rows.dtype)


def _window_reader(
    x: Array, axis: int, corner: Sequence[Index], sizes: Sequence[int], load: Load, ragged: bool
) -> Reader:
    def window(k: Index) -> Array:
        return load(read_slice(x, [*corner[:axis], k, *corner[axis + 1 :]], sizes))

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
    products: Callable[[Array, Index], list[Array]],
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
            terms = products(begin + walk.width * turn, end)
            for j in range(0, walk.width, walk.step):
                total = wide_step(total, terms[j : j + walk.step])
            return total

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


def sums_steps_first(block: Block, walk: Walk, transposed: bool) -> bool:
    """Whether `_from_step_sums` applies, and is the faster way."""
    return transposed and block.rows == 1 and walk.step >= WINDOW and not walk.ragged


def _from_step_sums(
    a: Array, b: Array, step: int, load: Load
) -> Callable[[Array, Index], list[Array]]:
    """For one row `a[K]` and `b[N, K]`: each step as a single term, its wide sum.

    Those sums run along K, as `b` is stored, so only a sixteenth as much is read across it.
    """
    lefts = lax.unstack(materialize(split_axis(a.astype(F64), 0, CHAIN).T), 0)
    rights = lax.unstack(split_axis(b, 1, CHAIN), 2)
    products = [load(right).astype(F64) * left[None] for left, right in zip(lefts, rights)]
    chains = split_axis(materialize(chained(products)), 1, step // CHAIN)
    sums = materialize(by_pairs(lax.unstack(chains, 2), lax.add))

    def one_step(k: Array, end: Index) -> list[Array]:
        return [
            read_slice(sums, [0, lax.div(k, np.int32(step))], (len(b), 1)).reshape(1, 1, len(b))
        ]

    return one_step


def _own_bias(bias: Array, corner: Corner, block: Block) -> Array:
    if bias.shape[1] == 1:
        return read_slice(bias, (corner.matrix, 0, corner.column), block._replace(rows=1))
    return read_slice(bias, corner[:3], block)


def block_product(
    operands: Sequence[Array],
    corner: Corner,
    block: Block,
    walk: Walk,
    first_window: Index | None,
    load: Load,
    transposed: bool,
) -> Array:
    """The `block` of `a @ b + bias` that begins at `corner`. `a` is loaded already."""
    a, b, *bias = operands
    if sums_steps_first(block, walk, transposed):
        depth = a.shape[-1]
        row = read_slice(a, (corner.a_matrix, corner.row, 0), (1, 1, depth))[0, 0]
        own = read_slice(b, (corner.b_matrix, corner.column, 0), (1, block.columns, depth))[0]
        steps = _from_step_sums(row, own, walk.step, load)
        start = _own_bias(bias[0], corner, block) if bias else None
        return _follow(walk, steps, first_window, start, block)

    strip = min(STRIP, block.columns)
    strips = cdiv(block.columns, strip)
    shape = (block.matrices, strips, block.rows, strip)  # Of the accumulators.

    a_sizes = (block.matrices, block.rows, walk.width)
    read_a = _window_reader(a, 2, (corner.a_matrix, corner.row, 0), a_sizes, loaded, walk.ragged)
    if transposed:
        own = read_slice(b, (corner.b_matrix, corner.column, 0), (1, block.columns, a.shape[-1]))
        b = _interleave(own[0], strip)
        b_corner: Sequence[Index] = (0, 0, 0)
        b_sizes = (strips, walk.width, strip)
    else:
        b_corner = (corner.b_matrix, 0, corner.column)
        b_sizes = (block.matrices, walk.width, block.columns)
    read_b = _window_reader(b, 1, b_corner, b_sizes, load, walk.ragged)

    def products(k: Array, end: Index) -> list[Array]:
        lefts = _spread_terms(materialize(read_a(k, end).astype(F64)), shape, (0, 2, None))
        window = read_b(k, end)
        if block.rows > FEW_ROWS:
            window = materialize(window)
        if transposed:
            rights = _spread_terms(window, shape, (1, None, 3))
        else:
            rights = _spread_terms(split_axis(window, 2, strip), shape, (0, None, 1, 3))
        # A product of two float32 values is exact in float64, so fusing it changes nothing.
        return list(map(lax.mul, lefts, rights))

    initial = None
    if bias:
        in_strips = split_axis(_own_bias(bias[0], corner, block), 2, strip)
        initial = jnp.broadcast_to(in_strips.swapaxes(1, 2), shape)
    total = _follow(walk, products, first_window, initial, shape)
    by_rows = total.transpose(0, 2, 1, 3).reshape(block.matrices, block.rows, -1)
    return by_rows[..., : block.columns]
