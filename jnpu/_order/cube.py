"""The executor's form for sums of products, which never builds the M x K x N terms.

This file cuts the output into blocks and gives each its order. docs/architecture.md says why the
layout is what it is.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, I32, Spec
from .._numerics.rounding import widen_flushed
from .cube_block import FEW_ROWS, STRIP, WINDOW, Block, block_product, window_width
from .execute import Load, pad_axis
from .hints import as_one_kernel, read_slice
from .order import Order, Schedule, cdiv, round_up

_BLOCK_ROWS, _BLOCK_OUTPUTS = 1024, 2**20
_FEW_ROWS_COLUMNS, _INTERLEAVED_COLUMNS = 256, 32
_ONE_KERNEL_OUTPUTS = 2**15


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
    beside_b = np.broadcast_shapes(b.shape[:-2], () if bias is None else bias.shape[:-2])
    batch = np.broadcast_shapes(a.shape[:-2], beside_b)
    rows, columns = a.shape[-2], b.shape[-2 if transposed else -1]
    shape = (*batch, rows, columns)
    if 0 in shape:
        return jnp.zeros(shape, F32)
    depth = max(a.shape[-1], WINDOW)
    a, b = pad_axis(a, -1, depth), pad_axis(b, -1 if transposed else -2, depth)
    rows_are_free = schedule.tile_counts[:2] == (1, 1) or schedule.uniform
    kept = len(batch)
    while rows_are_free and kept and beside_b[kept - 1] == 1:
        kept -= 1  # Matrices that share `b` become more rows.
    batch, rows = batch[:kept], math.prod(shape[kept:-1])
    if schedule.uniform and columns < min(STRIP, rows) and bias is None:
        a, b = a.reshape(*a.shape[:kept], rows, depth), b.reshape(*b.shape[:kept], *b.shape[-2:])
        return contract(b if transposed else b.mT, a, schedule, load, True).mT.reshape(shape)
    if transposed and rows > FEW_ROWS:
        b, transposed = b.mT, False

    problem = _Problem(
        batch, a.shape[:kept], b.shape[:kept], (math.prod(batch), rows, columns), transposed, load
    )
    operands = [load(a).reshape(-1, rows, depth), b.reshape(-1, *b.shape[-2:])]
    if bias is not None:
        operands.append(
            jnp.broadcast_to(bias, (*batch, *bias.shape[kept:])).reshape(-1, 1, columns)
        )
    free, tiles = _free_block(problem), math.prod(schedule.tile_counts)
    tile = Block(
        1,
        free.rows if rows_are_free else min(rows, schedule.tile[0]),
        min(columns, schedule.tile[1]),
    )
    if not schedule.uniform and not schedule.tail:
        return _fill(None, operands, problem, tile, schedule.orders, tiles).reshape(shape)
    out = _fill(None, operands, problem, free, schedule.orders[:1])
    if schedule.tail:
        out = _fill(out, operands, problem, tile, schedule.orders[1:], tiles, schedule.tail)
    return out.reshape(shape)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces of at most `most` that cover `size`."""
    return cdiv(size, cdiv(size, most))


def _free_block(problem: _Problem) -> Block:
    """The fastest block, for outputs that all take one order."""
    matrices, rows, columns = problem.shape
    rows = _even(rows, _BLOCK_ROWS)
    narrow = _INTERLEAVED_COLUMNS if problem.transposed else _FEW_ROWS_COLUMNS
    widest = narrow if rows <= FEW_ROWS else _BLOCK_OUTPUTS // rows
    columns = min(columns, round_up(_even(columns, widest), STRIP))
    together = problem.a_batch == problem.b_batch == problem.batch and rows > FEW_ROWS
    return Block(
        _even(matrices, max(1, _BLOCK_OUTPUTS // (rows * columns))) if together else 1,
        rows,
        columns,
    )


def _divmod(number: Any, by: int) -> tuple[Any, Any]:
    """What is known while tracing stays a Python integer, and costs no compile time."""
    if by == 1 or isinstance(number, int):
        return (number, 0) if by == 1 else divmod(number, by)
    return lax.div(number, np.int32(by)), lax.rem(number, np.int32(by))


def _own_matrix(matrix: Any, own: tuple[int, ...], batch: tuple[int, ...]) -> Any:
    """The index of an operand's matrix, given the index of the output's."""
    if own == batch:
        return matrix
    index, stride = 0, 1
    for size, full in zip(own[::-1], batch[::-1]):
        matrix, position = _divmod(matrix, full)
        index, stride = index + position * stride if size == full else index, stride * size
    return index


def _fill(
    so_far: Array | None,
    operands: Sequence[Array],
    problem: _Problem,
    block: Block,
    orders: Sequence[Order],
    per_launch: int = 1,
    last: int = 0,
) -> Array:
    """Computes every block, or only the `last` of each launch. `orders` differ only in their start."""
    counts = [cdiv(size, length) for size, length in zip(problem.shape, block)]
    chosen = last or per_launch
    passes = math.prod(counts) // per_launch * chosen
    starts = np.array([order.start // window_width(orders[0]) for order in orders], I32)

    def one_block(operands: Sequence[Array], number: Any) -> tuple[Array, list[Any]]:
        launch, nth = _divmod(number, chosen)
        tile = nth + (per_launch - chosen)
        band, across = _divmod(launch * per_launch + tile, counts[2])
        corner = [
            0 if n == size else i * n if size % n == 0 else jnp.minimum(i * n, size - n)
            for i, n, size in zip((*_divmod(band, counts[1]), across), block, problem.shape)
        ]
        matrix, row, column = corner
        a_matrix, b_matrix = (
            _own_matrix(matrix, own, problem.batch) for own in (problem.a_batch, problem.b_batch)
        )
        corners = (a_matrix, row, 0), (b_matrix, 0, column), (matrix, 0, column)
        first = (
            read_slice(jnp.asarray(starts), [_divmod(tile, len(orders))[1]], [1])[0]
            if starts.any()
            else None
        )
        return block_product(
            operands, corners, block, orders[0], first, problem.load, problem.transposed
        ), corner

    def all_blocks(*arrays: Array) -> Array:
        def fill_one(countdown: Array, out: Array) -> Array:
            # Last block first: it is shifted back to fit, and its neighbours then overwrite the overlap.
            values, corner = one_block(arrays[: len(operands)], passes - 1 - countdown.astype(I32))
            return lax.dynamic_update_slice(
                out, values, [jnp.asarray(i, I32) for i in corner], allow_negative_indices=False
            )

        if block == problem.shape:
            return one_block(arrays[: len(operands)], 0)[0]
        return lax.fori_loop(
            0, passes, fill_one, jnp.zeros(problem.shape, F32) if so_far is None else arrays[-1]
        )

    arrays = [*operands] if so_far is None else [*operands, so_far]
    short = math.prod(block) <= _ONE_KERNEL_OUTPUTS
    return (
        as_one_kernel(all_blocks, Spec(problem.shape, F32), *arrays)
        if short
        else all_blocks(*arrays)
    )
