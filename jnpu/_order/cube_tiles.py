"""The cube on a CPU: lays the operands out, and fills the output's blocks in turn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, I32, Spec
from .._numerics.rounding import bits, from_bits
from .additions import Load
from .axes import pad_axis
from .cube_block import block_product
from .cube_flushing import can_be_tiny
from .cube_layout import FEW_ROWS, STRIP
from .cube_rotated import packed, rotated_product
from .cube_row import window_sums
from .cube_sizes import Problem, cut, rotates_by_strips, slab_width
from .cube_walk import WINDOW, Walk
from .cube_windows import Block, Corner, Reading
from .hints import Index, as_one_kernel, look_up, materialize, zeros_after
from .order import cdiv, round_up
from .row_blocks import fill_rows, own_rows
from .schedule import Schedule

# From this many elements of a plain B, one row's window sums are worth a pass of their own.
_LARGE_B = 2**21


def by_blocks(
    a: Array,
    b: Array,
    bias: Array | None,
    schedule: Schedule,
    load: Load,
    transposed: bool,
    store: Load,
) -> Array:
    """`contract`, once the matrices that share `b` have become rows."""
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, bias) if x is not None))
    rows, columns = a.shape[-2], b.shape[-2 if transposed else -1]
    walk = Walk.of_schedule(schedule)
    if walk.edges[-1] > schedule.terms:  # Whatever is fused with a pad runs one element at a time.
        a = pad_axis(materialize(a), -1, walk.edges[-1])
        b = pad_axis(materialize(b), -1 if transposed else -2, walk.edges[-1])
    whole = Block(math.prod(batch), rows, columns)
    flushes = can_be_tiny(_as_stack(a), _as_stack(b), bias is not None, whole)

    b_batch = b.shape[:-2]
    has_long_steps = walk.step >= WINDOW and not walk.ragged_inside
    summed = rows == 1 and has_long_steps and (transposed or b.size >= _LARGE_B)
    turns_b = transposed and rows > FEW_ROWS
    if summed:
        b, transposed = window_sums(load(a), b, walk.step, load, transposed)
    elif transposed and not turns_b:
        a = pad_axis(a, -2, round_up(rows, STRIP)).mT
    if rows > FEW_ROWS and b_batch == batch:
        a = jnp.broadcast_to(a, batch + a.shape[-2:])  # Lets whole stacks go through at once.

    def store_as_integers(sums: Array) -> Array:
        """XLA updates and transposes a narrow float in place only as an integer."""
        stored = store(sums)
        return stored if stored.dtype == F32 else materialize(bits(stored))

    reading = Reading(walk, load, store_as_integers, transposed and not turns_b, summed, flushes)
    problem = Problem(batch, a.shape[:-2], b_batch, whole, schedule, reading)
    operands = [_as_stack(a), b.reshape(-1, *b.shape[len(b_batch) :])]
    if bias is not None:
        operands.append(_as_stack(jnp.broadcast_to(bias, batch + bias.shape[-2:])))
    if turns_b or rotates_by_strips(problem):
        product = _fill_by_slabs(operands, problem, transposed)
    else:
        product = _fill(operands, problem)
    return from_bits(product, _stored_dtype(store)).reshape(*batch, rows, columns)


def _as_stack(x: Array) -> Array:
    return x.reshape(-1, *x.shape[-2:])


def _stored_dtype(store: Load) -> np.dtype:
    return jax.eval_shape(store, jax.ShapeDtypeStruct((), F32)).dtype


def _fill_by_slabs(operands: Sequence[Array], problem: Problem, transposed: bool) -> Array:
    """For kernels that need a copy of B. It is made in slabs of columns, to stay in cache."""
    a, b, *bias = operands
    walk, whole = problem.reading.walk, problem.whole
    axis = -2 if transposed else -1
    columns = whole.columns
    is_rotated = rotates_by_strips(problem)
    if is_rotated:
        columns = round_up(columns, STRIP)
        problem = problem._replace(reading=problem.reading._replace(rotated=b.dtype))
    if columns > whole.columns:
        b = pad_axis(materialize(b), axis, columns)
        bias = [pad_axis(each, -1, columns) for each in bias]
    width = columns
    if is_rotated or problem.schedule.uniform:
        width = slab_width(Spec((len(b), walk.edges[-1], columns), b.dtype))
    problem = problem._replace(whole=whole._replace(columns=width))

    def of_slab(first: Array) -> Array:
        slab = own_rows(b, first, width, axis)
        slab = packed(slab, walk.width, transposed) if is_rotated else materialize(slab.mT)
        own_bias = [own_rows(each, first, width, -1) for each in bias]
        return _fill([a, slab, *own_bias], problem._replace(first_column=first))

    result = Spec((*whole[:2], columns), _stored_dtype(problem.reading.store))
    return fill_rows(of_slab, result, width, -1)[..., : whole.columns]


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


def _corner(number: Index, block: Block, problem: Problem) -> Corner:
    """Blocks are numbered row-major over [matrices, rows, columns]."""
    whole, schedule = problem.whole, problem.schedule
    band, across = _divmod(number, cdiv(whole.columns, block.columns))
    stack, down = _divmod(band, cdiv(whole.rows, block.rows))
    matrix = _begin(stack, block.matrices, whole.matrices)
    first_windows = [order.start // problem.reading.walk.width for order in schedule.orders]
    first_window = None
    if any(first_windows):
        row = 0 if schedule.rows_are_alike else down * block.rows
        own_matrix = _divmod(matrix, schedule.grid[0])[1]
        column = across * block.columns
        if problem.reading.rotated is not None:
            own_matrix, row = (jnp.reshape(index, (-1, 1)) for index in (own_matrix, row))
            column = problem.first_column + STRIP * lax.iota(I32, block.columns // STRIP)
        choice = schedule.choice(own_matrix, row, column)
        first_window = look_up(first_windows, choice)
    return Corner(
        matrix,
        row=_begin(down, block.rows, whole.rows),
        column=_begin(across, block.columns, whole.columns),
        a_matrix=_own_matrix(matrix, problem.a_batch, problem.batch),
        b_matrix=_own_matrix(matrix, problem.b_batch, problem.batch),
        first_window=first_window,
    )


def _fill(operands: Sequence[Array], problem: Problem) -> Array:
    block, together, reading = cut(problem)
    problem = problem._replace(reading=reading)
    blocks = math.prod(map(cdiv, problem.whole, block))
    result = Spec(tuple(problem.whole), _stored_dtype(reading.store))
    product = block_product if reading.rotated is None else rotated_product

    def all_blocks(*arrays: Array) -> Array:
        if block == problem.whole:
            values = product(arrays, _corner(0, block, problem), block, reading)
            # Read in place, the accumulators' layout would keep their readers from using vectors.
            return materialize(values) if reading.threaded else values

        def store(number: Array, values: Array, out: Array) -> Array:
            place = [jnp.asarray(i, I32) for i in _corner(number, block, problem)[:3]]
            return lax.dynamic_update_slice(out, values, place, allow_negative_indices=False)

        def fill_some(done: Array, out: Array) -> Array:
            # Last block first: it is shifted back to fit, and its neighbours overwrite the overlap.
            last = blocks - 1 - done.astype(I32) * together
            if together == 1:
                return store(
                    last, product(arrays, _corner(last, block, problem), block, reading), out
                )
            numbers = lax.max(last - lax.iota(I32, together), np.int32(0))
            corners = _corner(numbers, block, problem)
            values = product(arrays, corners, block._replace(matrices=together), reading)
            numbered = numbers, materialize(values)[:, None]
            return lax.scan(lambda out, each: (store(*each, out), None), out, numbered)[0]

        out = lax.empty(*result)
        if reading.threaded:
            out = zeros_after(result, *((x, ()) for x in arrays))
        return lax.fori_loop(0, cdiv(blocks, together), fill_some, out)

    if reading.threaded:
        return all_blocks(*operands)
    return as_one_kernel(all_blocks, result, *operands)
