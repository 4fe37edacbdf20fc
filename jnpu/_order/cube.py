"""The cube's executor: sums of products, without ever building the M x K x N terms.

This file cuts the output into blocks and gives each its form. docs/architecture.md says why the
layout is what it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, I32, Spec
from .._numerics.rounding import widen_flushed
from .additions import Load, load_term
from .axes import pad_axis, split_axis
from .cube_block import FEW_ROWS, STRIP, Block, Corner, block_product
from .cube_walk import WINDOW, Walk
from .form import Form, even_slices, refusal
from .hints import Index, as_one_kernel, look_up
from .order import Order, cdiv, round_up
from .schedule import Schedule
from .vector import merge

# The largest blocks whose accumulators and operands stay in cache.
_BLOCK_ROWS = 1024
_BLOCK_OUTPUTS = 2**20
_FEW_ROWS_COLUMNS = 256
_INTERLEAVED_COLUMNS = 32
# Up to this many outputs in a block, dispatching a loop's passes costs more than running them.
_ONE_KERNEL_OUTPUTS = 2**14


class _Problem(NamedTuple):
    """The static description of `a[*batch, M, K] @ b[*batch, K, N]`."""

    batch: tuple[int, ...]
    a_batch: tuple[int, ...]
    b_batch: tuple[int, ...]
    whole: Block
    transposed: bool
    load: Load


def contract(
    a: Array,
    b: Array,
    schedule: Schedule,
    load: Load = widen_flushed,
    transposed: bool = False,
    bias: Array | None = None,
    key: Array | None = None,
) -> Array:
    """Multiplies `a[..., M, K]` by `b[..., K, N]` into float32.

    Batch axes broadcast, and those beyond the schedule's grid are separate launches.

    Args:
        load: turns stored operands into the float32 values that the cube multiplies.
        transposed: whether `b` is `[..., N, K]`.
        bias: `[..., 1, N]` or `[..., M, N]`, where the first accumulator starts.
        key: draws the order of arrival, if the schedule races.
    """
    assert a.shape[-1] == schedule.terms
    if schedule.races:
        if bias is not None or not schedule.uniform:
            raise refusal("cube", schedule.form)
        return _contract_by_arrival(a, b.mT if transposed else b, schedule.form, load, key)

    beside_b = np.broadcast_shapes(b.shape[:-2], () if bias is None else bias.shape[:-2])
    batch = np.broadcast_shapes(a.shape[:-2], beside_b)
    columns = b.shape[-2 if transposed else -1]
    shape = (*batch, a.shape[-2], columns)
    if 0 in shape:
        return jnp.zeros(shape, F32)

    # Unless a row's tile decides its order, matrices that share `b` become more rows.
    rows_are_free = schedule.uniform or schedule.tile_counts[:2] == (1, 1)
    kept = len(batch)
    while rows_are_free and kept and beside_b[kept - 1] == 1:
        kept -= 1
    batch = batch[:kept]
    rows = math.prod(shape[kept:-1])
    if schedule.uniform and columns < min(STRIP, rows) and bias is None:
        # Too few columns to fill a vector: compute the transposed product instead.
        a = a.reshape(*a.shape[:kept], rows, schedule.terms)
        b = b.reshape(*b.shape[:kept], *b.shape[-2:])
        return contract(b if transposed else b.mT, a, schedule, load, True).mT.reshape(shape)

    depth = max(schedule.terms, WINDOW, schedule.order.step)
    a = pad_axis(a, -1, depth)
    b = pad_axis(b, -1 if transposed else -2, depth)
    if transposed and rows > FEW_ROWS:
        b = b.mT
        transposed = False
    whole = Block(math.prod(batch), rows, columns)
    problem = _Problem(batch, a.shape[:kept], b.shape[:kept], whole, transposed, load)
    operands = [load(a).reshape(-1, rows, depth), b.reshape(-1, *b.shape[-2:])]
    if bias is not None:
        bias = jnp.broadcast_to(bias, batch + bias.shape[kept:])
        operands.append(bias.reshape(whole.matrices, -1, columns))
    return _all_tiles(operands, problem, schedule, rows_are_free).reshape(shape)


def _contract_by_arrival(a: Array, b: Array, form: Form, load: Load, key: Array | None) -> Array:
    """The slices of K become a batch axis, and their products are merged as they arrive."""
    run = even_slices("cube", form)
    Walk.of(run)  # Refuses lanes and folds.
    a = jnp.moveaxis(split_axis(a, -1, run.terms), -2, -3)  # [..., slices, M, terms]
    b = split_axis(b, -2, run.terms)  # [..., slices, terms, N]
    partials = contract(a, b, Schedule(run.terms, (Order(step=run.step),)), load)
    return load_term(merge(partials, -3, "arrival", key))


def _all_tiles(
    operands: Sequence[Array], problem: _Problem, schedule: Schedule, rows_are_free: bool
) -> Array:
    walks = [Walk.of(form) for form in schedule.forms]
    free = _free_block(problem)
    if schedule.uniform:
        return _fill(operands, problem, free, walks)
    rows = free.rows if rows_are_free else min(problem.whole.rows, schedule.tile[0])
    tile = Block(1, rows, min(problem.whole.columns, schedule.tile[1]))
    tiles = math.prod(schedule.tile_counts)
    if schedule.tail:
        # Every output is computed in the first order, and then the last tiles again in theirs.
        so_far = _fill(operands, problem, free, walks[:1])
        return _fill(operands, problem, tile, walks[1:], tiles, schedule.tail, so_far)
    if len({walk._replace(first_window=0) for walk in walks}) > 1:
        raise refusal("cube", schedule.forms[-1])
    return _fill(operands, problem, tile, walks, tiles, tiles)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces of at most `most` that cover `size`."""
    return cdiv(size, cdiv(size, most))


def _free_block(problem: _Problem) -> Block:
    """The fastest block, for outputs that all take one order."""
    whole = problem.whole
    rows = _even(whole.rows, _BLOCK_ROWS)
    if rows > FEW_ROWS:
        widest = _BLOCK_OUTPUTS // rows
    else:
        widest = _INTERLEAVED_COLUMNS if problem.transposed else _FEW_ROWS_COLUMNS
    columns = min(whole.columns, round_up(_even(whole.columns, widest), STRIP))
    nothing_broadcasts = problem.a_batch == problem.b_batch == problem.batch
    if nothing_broadcasts and rows > FEW_ROWS:
        most_matrices = max(1, _BLOCK_OUTPUTS // (rows * columns))
        return Block(_even(whole.matrices, most_matrices), rows, columns)
    return Block(1, rows, columns)


def _divmod(number: Index, by: int) -> tuple[Index, Index]:
    """What is known while tracing stays a Python integer, and costs no compile time."""
    if by == 1:
        return number, 0
    if isinstance(number, int):
        return divmod(number, by)
    return lax.div(number, np.int32(by)), lax.rem(number, np.int32(by))


def _own_matrix(matrix: Index, own: tuple[int, ...], batch: tuple[int, ...]) -> Index:
    """The flat number of an operand's matrix, given the output's. Its axes `own` may broadcast."""
    if own == batch:
        return matrix
    number: Index = 0
    stride = 1
    for size, full_size in zip(own[::-1], batch[::-1]):
        matrix, position = _divmod(matrix, full_size)
        if size == full_size:
            number = number + position * stride
        stride *= size
    return number


def _begin(number: Index, length: int, size: int) -> Index:
    """Where piece `number` of an axis begins. A short last piece is shifted back to fit."""
    if length == size:
        return 0
    if size % length == 0:
        return number * length
    return jnp.minimum(number * length, size - length)


def _corner(number: Index, block: Block, problem: _Problem) -> Corner:
    """Blocks are numbered row-major over [matrices, rows, columns]."""
    whole = problem.whole
    band, across = _divmod(number, cdiv(whole.columns, block.columns))
    stack, down = _divmod(band, cdiv(whole.rows, block.rows))
    matrix = _begin(stack, block.matrices, whole.matrices)
    return Corner(
        matrix,
        row=_begin(down, block.rows, whole.rows),
        column=_begin(across, block.columns, whole.columns),
        a_matrix=_own_matrix(matrix, problem.a_batch, problem.batch),
        b_matrix=_own_matrix(matrix, problem.b_batch, problem.batch),
    )


def _fill(
    operands: Sequence[Array],
    problem: _Problem,
    block: Block,
    walks: Sequence[Walk],
    per_launch: int = 1,
    last: int = 1,
    so_far: Array | None = None,
) -> Array:
    """Computes the `last` blocks of each launch's `per_launch`, and keeps the rest `so_far`.

    Block `t` of a launch takes `walks[t % len(walks)]`. Those differ only in their first window.
    """
    blocks = math.prod(map(cdiv, problem.whole, block))
    passes = blocks // per_launch * last
    first_windows = [walk.first_window for walk in walks]

    def one_block(operands: Sequence[Array], turn: Index) -> tuple[Array, Corner]:
        launch, nth = _divmod(turn, last)
        tile = nth + (per_launch - last)
        corner = _corner(launch * per_launch + tile, block, problem)
        first_window = None
        if any(first_windows):
            first_window = look_up(first_windows, _divmod(tile, len(walks))[1])
        values = block_product(
            operands, corner, block, walks[0], first_window, problem.load, problem.transposed
        )
        return values, corner

    def all_blocks(*arrays: Array) -> Array:
        own_operands = arrays[: len(operands)]
        if block == problem.whole:
            return one_block(own_operands, 0)[0]

        def fill_one(done: Array, out: Array) -> Array:
            # Last block first: it is shifted back to fit, and its neighbours overwrite the overlap.
            values, corner = one_block(own_operands, passes - 1 - done.astype(I32))
            place = [jnp.asarray(i, I32) for i in (corner.matrix, corner.row, corner.column)]
            return lax.dynamic_update_slice(out, values, place, allow_negative_indices=False)

        out = jnp.zeros(problem.whole, F32) if so_far is None else arrays[-1]
        return lax.fori_loop(0, passes, fill_one, out)

    arrays = [*operands] if so_far is None else [*operands, so_far]
    if math.prod(block) <= _ONE_KERNEL_OUTPUTS:
        return as_one_kernel(all_blocks, Spec(tuple(problem.whole), F32), *arrays)
    return all_blocks(*arrays)
