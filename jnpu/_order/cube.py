"""The executor's form for sums of products, which never builds the M x K x N terms.

The output is computed in blocks. For each block, a loop over K reads a window of 16 terms from
both operands and updates every accumulator of the block. docs/architecture.md says why the
layout is what it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, F32, F64, I32
from .._numerics.rounding import bits, choose, from_bits, widen_flushed
from .execute import Load, add, pad_axis, split_axis, wide_step
from .hints import as_one_kernel, materialize
from .order import Order, Schedule, cdiv, round_up

_WINDOW = 16
_STRIP = 8  # Columns whose 16 terms stay in vector registers while the rows go by.
_BLOCK_ROWS, _BLOCK_OUTPUTS = 1024, 2**20
_FEW_ROWS, _FEW_ROWS_COLUMNS, _INTERLEAVED_COLUMNS = 32, 256, 32
_ONE_KERNEL_OUTPUTS = 2**15


class _Block(NamedTuple):
    matrices: int
    rows: int
    columns: int


class _Problem(NamedTuple):
    """The static description of `a[batch, M, K] @ b[batch, K, N]`, with flattened batch axes."""

    batch: tuple[int, ...]
    a_batch: tuple[int, ...]
    b_batch: tuple[int, ...]
    shape: tuple[int, int, int]  # matrices, M, N
    transposed: bool
    load: Load


def contract(
    a: Array,
    b: Array,
    schedule: Schedule,
    load: Load = widen_flushed,
    transposed: bool = False,
    bias: Array | None = None,
) -> Array:
    """Multiplies `a[..., M, K]` by `b[..., K, N]`, or by `b[..., N, K]` if `transposed`, into float32.

    Batch axes broadcast, and those beyond the schedule's grid are separate launches. `load` turns
    stored operands into the float32 values that the cube multiplies. `bias[..., 1, N]` is where
    the first accumulator starts.
    """
    bias = jnp.zeros((1,) * a.ndim, F32) if bias is None else bias
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], bias.shape[:-2])
    (rows, depth), columns = a.shape[-2:], b.shape[-2 if transposed else -1]
    shape = (*batch, rows, columns)
    if 0 in shape or depth == 0:
        return jnp.broadcast_to(add(bias, jnp.zeros_like(bias)), shape)
    if depth < _WINDOW:
        a, b, depth = pad_axis(a, -1, _WINDOW), pad_axis(b, -1 if transposed else -2, _WINDOW), _WINDOW
    rows_are_free = schedule.tile_counts[:2] == (1, 1) or schedule.uniform
    kept = len(batch)
    while rows_are_free and kept and b.shape[kept - 1] == bias.shape[kept - 1] == 1:
        kept -= 1  # Matrices that share `b` become more rows.
    batch, rows = batch[:kept], math.prod(shape[kept:-1])
    if schedule.uniform and columns < min(_STRIP, rows) and bias.size == 1:
        a, b = a.reshape(*a.shape[:kept], rows, depth), b.reshape(*b.shape[:kept], *b.shape[-2:])
        b = b if transposed else b.mT
        return contract(b, a, schedule, load, True, bias.reshape((1,) * a.ndim)).mT.reshape(shape)
    if transposed and rows > _FEW_ROWS:
        b, transposed = b.mT, False

    problem = _Problem(
        batch, a.shape[:kept], b.shape[:kept], (math.prod(batch), rows, columns), transposed, load
    )
    bias = jnp.broadcast_to(bias, (*batch, *bias.shape[kept:-1], columns)).reshape(-1, 1, columns)
    operands = load(a).reshape(-1, rows, depth), b.reshape(-1, *b.shape[-2:]), bias
    free = _free_block(problem)
    tile = _Block(
        1, free.rows if rows_are_free else min(rows, schedule.tile[0]), min(columns, schedule.tile[1])
    )
    tiles = math.prod(schedule.tile_counts)
    if schedule.tail:
        out = _fill(operands, problem, free, schedule.orders[:1])
        out = _fill((*operands, out), problem, tile, schedule.orders[1:], tiles, schedule.tail)
    elif schedule.uniform:
        out = _fill(operands, problem, free, schedule.orders)
    else:
        out = _fill(operands, problem, tile, schedule.orders, tiles)
    return out.reshape(shape)


def _window(order: Order) -> int:
    """Terms per pass. More than four roundings in a row leave the CPU waiting on each."""
    return min(_WINDOW, 4 * order.step)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces of at most `most` that cover `size`."""
    return cdiv(size, cdiv(size, most))


def _free_block(problem: _Problem) -> _Block:
    """The fastest block, for outputs that all take one order."""
    matrices, rows, columns = problem.shape
    rows = _even(rows, _BLOCK_ROWS)
    narrow = _INTERLEAVED_COLUMNS if problem.transposed else _FEW_ROWS_COLUMNS
    widest = narrow if rows <= _FEW_ROWS else _BLOCK_OUTPUTS // rows
    columns = min(columns, round_up(_even(columns, widest), _STRIP))
    together = problem.a_batch == problem.b_batch == problem.batch and rows > _FEW_ROWS
    return _Block(
        _even(matrices, max(1, _BLOCK_OUTPUTS // 4 // (rows * columns))) if together else 1, rows, columns
    )


def _fill(
    operands: tuple[Array, ...],
    problem: _Problem,
    block: _Block,
    orders: Sequence[Order],
    per_launch: int = 1,
    last: int = 0,
) -> Array:
    """Computes every block, or only the `last` of each launch. `orders` differ only in their start.

    `operands` are a, b and the bias, followed by the output so far if there is one.
    """
    counts = [cdiv(size, length) for size, length in zip(problem.shape, block)]
    chosen = last or per_launch
    passes = math.prod(counts) // per_launch * chosen

    def fill_one(a: Array, b: Array, bias: Array, countdown: Array, out: Array) -> Array:
        # Last block first: it is shifted back to fit, and its neighbours then overwrite the overlap.
        launch, nth = _divmod(passes - 1 - countdown.astype(I32), chosen)
        tile = nth + (per_launch - chosen)
        band, across = _divmod(launch * per_launch + tile, counts[2])
        place = (*_divmod(band, counts[1]), across)
        corner = [lax.min(i * n, np.int32(size - n)) for i, n, size in zip(place, block, problem.shape)]
        starts = [order.start // _window(order) for order in orders]
        first_window = _at(jnp.asarray(starts, I32), _divmod(tile, len(orders))[1]) if any(starts) else None
        values = _block(a, b, bias, problem, block, corner, orders[0], first_window)
        return lax.dynamic_update_slice(out, values, corner, allow_negative_indices=False)

    def fill_all(a: Array, b: Array, bias: Array, out: Array | None = None) -> Array:
        out = jnp.zeros(problem.shape, F32) if out is None else out
        return lax.fori_loop(0, passes, functools.partial(fill_one, a, b, bias), out)

    short = math.prod(block) <= _ONE_KERNEL_OUTPUTS
    return as_one_kernel(fill_all, *operands) if short else fill_all(*operands)


def _divmod(number: Array, by: int) -> tuple[Array, Array]:
    return lax.div(number, np.int32(by)), lax.rem(number, np.int32(by))


def _at(table: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def _own_matrix(matrix: Array, own: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    """The index of an operand's matrix, given the index of the output's."""
    if own == batch:
        return matrix
    index, stride = lax.full((), 0, I32), 1
    for size, full in zip(own[::-1], batch[::-1]):
        matrix, position = _divmod(matrix, full)
        index, stride = index + position * (stride if size == full else 0), stride * size
    return index


def _slice(x: Array, corner: Sequence[Any], sizes: Sequence[int]) -> Array:
    corner = [jnp.asarray(index, I32) for index in corner]
    if x.dtype != BF16:
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
    # XLA would widen all of a bfloat16 array before the loop. Tied to the index, it is read in place.
    x, corner = lax.optimization_barrier((x, corner))
    return from_bits(lax.dynamic_slice(bits(x), corner, sizes, allow_negative_indices=False), BF16)


def _interleave(rows: Array, strip: int) -> Array:
    """`rows[N, K]` as `[N / strip, K, strip]`. Stacking is several times faster than a transpose."""
    strips = materialize(split_axis(bits(rows), 0, strip))
    return from_bits(materialize(jnp.stack(lax.unstack(strips, 1), -1)), rows.dtype)


def _window_reader(
    x: Array, axis: int, corner: Sequence[Any], sizes: Sequence[int], load: Load, ragged: bool
) -> Callable[[Array, Array], Array]:
    """Returns `read(k, end)`: the window that begins at term `k`, with zeros from term `end` on."""
    last = x.shape[axis] - sizes[axis]

    def window(k: Any) -> Array:
        return load(_slice(x, [k if i == axis else index for i, index in enumerate(corner)], sizes))

    if not ragged:
        return lambda k, end: window(k)
    edge = pad_axis(window(last), axis, 2 * sizes[axis])

    def read(k: Array, end: Array) -> Array:
        beyond = lax.dynamic_slice_in_dim(edge, k - last, sizes[axis], axis, allow_negative_indices=False)
        values = lax.select(k > last, beyond, window(k))
        return choose(lax.broadcasted_iota(I32, sizes, axis) >= end - k, 0, values)

    return read


def _block(
    a: Array,
    b: Array,
    bias: Array,
    problem: _Problem,
    block: _Block,
    corner: Sequence[Array],
    order: Order,
    first_window: Array | None,
) -> Array:
    matrix, row, column = corner
    depth = a.shape[-1]
    width = _window(order)
    spans = [span for span in (order.span, order.inner_span) if span and span < depth]
    ragged = any(length % width for length in (depth, *spans))
    a_corner = [_own_matrix(matrix, problem.a_batch, problem.batch), row, 0]
    b_corner = [_own_matrix(matrix, problem.b_batch, problem.batch), 0, column]
    b_sizes = (block.matrices, width, block.columns)
    strip = min(_STRIP, block.columns)
    shape = (block.matrices, cdiv(block.columns, strip), block.rows, strip)
    if problem.transposed:
        b = _interleave(_slice(b, [b_corner[0], column, 0], (1, block.columns, depth))[0], strip)
        b_corner, b_sizes = [0, 0, 0], (shape[1], width, strip)
    read_a = _window_reader(a, 2, a_corner, (block.matrices, block.rows, width), lambda x: x, ragged)
    read_b = _window_reader(b, 1, b_corner, b_sizes, problem.load, ragged)

    reused = block.rows > _FEW_ROWS

    def spread_columns(values: Array) -> Array:
        strips = split_axis(values.reshape(block.matrices, -1), 1, strip)
        return lax.broadcast_in_dim(strips, shape, (0, 1, 3))

    def chain(begin: Array, end: Array, total: Array) -> Array:
        windows = _divmod(end - begin + (width - 1), width)[0]

        def add_window(i: Array, total: Array) -> Array:
            k = begin + width * (i if first_window is None else lax.rem(i + first_window, windows))
            lefts = lax.unstack(materialize(read_a(k, end).astype(F64)), 2)
            rights = lax.unstack(materialize(read_b(k, end)) if reused else read_b(k, end), 1)
            # A product of two float32 values is exact in float64, so a fused multiply-add changes nothing.
            products = [
                lax.mul(lax.broadcast_in_dim(left, shape, (0, 2)), spread_columns(right).astype(F64))
                for left, right in zip(lefts, rights)
            ]
            for j in range(0, width, order.step):
                total = wide_step(total, products[j : j + order.step])
            return total

        return lax.fori_loop(np.int32(0), windows, add_window, total)

    def cut(spans: Sequence[int], begin: Array, end: Array, initial: Array) -> Array:
        if not spans:
            return chain(begin, end, initial)
        span, zeros = spans[0], jnp.zeros(shape, F32)

        def add_slice(i: Array, total: Array) -> Array:
            k = begin + i * span
            return add(total, cut(spans[1:], k, lax.min(k + span, end), lax.select(i == 0, initial, zeros)))

        return lax.fori_loop(np.int32(0), _divmod(end - begin + (span - 1), span)[0], add_slice, zeros)

    initial = spread_columns(_slice(bias, [matrix, 0, column], (block.matrices, 1, block.columns))[:, 0])
    total = cut(spans, lax.full((), 0, I32), lax.full((), depth, I32), initial)
    return total.transpose(0, 2, 1, 3).reshape(block.matrices, block.rows, -1)[..., : block.columns]
