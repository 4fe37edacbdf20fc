"""The cube on a CPU: lays the operands out, and fills the output's blocks in turn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, F16, F32, FLOAT8, I32, Spec
from .._numerics.rounding import bits, from_bits
from .additions import Load
from .axes import pad_axis
from .cube_block import FEW_ROWS, STRIP, block_product
from .cube_row import step_sums
from .cube_sizes import Problem, cut
from .cube_walk import WINDOW, Walk
from .cube_windows import Block, Corner, Reading
from .hints import Index, as_one_kernel, look_up, materialize, read_slice, zeros_after
from .order import cdiv, round_up
from .schedule import Schedule

# From this many products, a tenth of the time is worth compiling a second kernel, or all again.
_WORTH_TWO_KERNELS = 2**28
_WORTH_TWO_PARTS = 2**30
# With fewer rows or columns, a search for tiny values costs more than it saves.
_WORTH_A_SEARCH = 128
_BANDS = 16
# From this many elements of a plain B, one row's step sums are worth a pass of their own.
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
    can_be_tiny = bias is not None or not {a.dtype, b.dtype} <= {F16, *FLOAT8}

    has_long_steps = walk.step >= WINDOW and not walk.ragged_inside
    summed = rows == 1 and has_long_steps and (transposed or b.size >= _LARGE_B)
    if summed:
        b = step_sums(load(a), b, walk.step, load, transposed)
    elif transposed and rows > FEW_ROWS:
        b, transposed = b.mT, False
    elif transposed:
        a = pad_axis(a, -2, round_up(rows, STRIP)).mT
    if rows > FEW_ROWS and b.shape[:-2] == batch:
        a = jnp.broadcast_to(a, batch + a.shape[-2:])  # Lets whole stacks go through at once.

    def store_as_integers(sums: Array) -> Array:
        """XLA updates and transposes a narrow float in place only as an integer."""
        stored = store(sums)
        return stored if stored.dtype == F32 else materialize(bits(stored))

    whole = Block(math.prod(batch), rows, columns)
    reading = Reading(walk, load, store_as_integers, transposed, summed, can_be_tiny)
    problem = Problem(batch, a.shape[:-2], b.shape[:-2], whole, schedule, reading)
    operands = [a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])]
    if bias is not None:
        operands.append(
            jnp.broadcast_to(bias, batch + bias.shape[-2:]).reshape(-1, *bias.shape[-2:])
        )
    if rows > FEW_ROWS and bias is None:
        problem = _with_flushing_on_demand(operands, problem)
    parts = [_fill(operands, part) for part in _without_narrow_tiles(problem)]
    product = from_bits(jnp.concatenate(parts, -1), _stored_dtype(store))
    return product.reshape(*batch, rows, columns)


def _stored_dtype(store: Load) -> np.dtype:
    return jax.eval_shape(store, jax.ShapeDtypeStruct((), F32)).dtype


def _has_tiny_values(x: Array) -> Array:
    """Sums of products of other float32 or bfloat16 values are whole multiples of `TINY`."""
    if x.dtype not in (F32, BF16):
        return jnp.asarray(x.dtype.itemsize > 4)
    # XLA would store what it reduces, so bands of rows are merged first.
    band = (len(x), cdiv(x.shape[1], _BANDS), x.shape[2])
    least = bits(jnp.asarray(2.0**-40, x.dtype)) << 1

    def merge_band(number: Array, smallest: Array) -> Array:
        patterns = bits(read_slice(x, (0, number * band[1], 0), band))
        return lax.min(smallest, (patterns << 1) - 1)  # Zero wraps round.

    return jnp.min(lax.fori_loop(0, _BANDS, merge_band, jnp.full(band, least))) < least - 1


def _with_flushing_on_demand(operands: Sequence[Array], problem: Problem) -> Problem:
    """Flushing costs a seventh of the time, and most operands have no need of it."""
    is_worth_a_search = min(problem.whole[1:]) >= _WORTH_A_SEARCH
    if not (problem.reading.can_be_tiny and is_worth_a_search):
        return problem
    if problem.products < _WORTH_TWO_KERNELS:
        return problem
    a, b = operands
    can_be_tiny = _has_tiny_values(a) | _has_tiny_values(b)
    return problem._replace(reading=problem.reading._replace(can_be_tiny=can_be_tiny))


def _without_narrow_tiles(problem: Problem) -> list[Problem]:
    """Narrow last tiles become a problem of their own, if they would waste much."""
    whole, schedule = problem.whole, problem.schedule
    width = schedule.tile[1]
    edge = whole.columns // width * width
    wastes_much = edge > 0 and -whole.columns % width > whole.columns // 20
    is_large = problem.products >= _WORTH_TWO_PARTS and whole.rows > FEW_ROWS
    if schedule.uniform or not (wastes_much and is_large):
        return [problem]
    return [
        problem._replace(whole=whole._replace(columns=edge)),
        problem._replace(whole=whole._replace(columns=whole.columns - edge), first_column=edge),
    ]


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
        column = problem.first_column + across * block.columns
        choice = schedule.choice(_divmod(matrix, schedule.grid[0])[1], row, column)
        first_window = look_up(first_windows, choice)
    return Corner(
        matrix,
        row=_begin(down, block.rows, whole.rows),
        column=problem.first_column + _begin(across, block.columns, whole.columns),
        a_matrix=_own_matrix(matrix, problem.a_batch, problem.batch),
        b_matrix=_own_matrix(matrix, problem.b_batch, problem.batch),
        first_window=first_window,
    )


def _fill(operands: Sequence[Array], problem: Problem) -> Array:
    block, together, reading = cut(problem)
    problem = problem._replace(reading=reading)
    blocks = math.prod(map(cdiv, problem.whole, block))
    result = Spec(tuple(problem.whole), _stored_dtype(reading.store))

    def all_blocks(*arrays: Array) -> Array:
        if block == problem.whole:
            values = block_product(arrays, _corner(0, block, problem), block, reading)
            # Read in place, the accumulators' layout would keep their readers from using vectors.
            return materialize(values) if reading.threaded else values

        def store(number: Array, values: Array, out: Array) -> Array:
            matrix, row, column = _corner(number, block, problem)[:3]
            place = [jnp.asarray(i, I32) for i in (matrix, row, column - problem.first_column)]
            return lax.dynamic_update_slice(out, values, place, allow_negative_indices=False)

        def fill_some(done: Array, out: Array) -> Array:
            # Last block first: it is shifted back to fit, and its neighbours overwrite the overlap.
            last = blocks - 1 - done.astype(I32) * together
            if together == 1:
                return store(
                    last, block_product(arrays, _corner(last, block, problem), block, reading), out
                )
            numbers = lax.max(last - lax.iota(I32, together), np.int32(0))
            corners = _corner(numbers, block, problem)
            values = block_product(arrays, corners, block._replace(matrices=together), reading)
            numbered = numbers, materialize(values)[:, None]
            return lax.scan(lambda out, each: (store(*each, out), None), out, numbered)[0]

        out = lax.empty(*result)
        if reading.threaded:
            out = zeros_after(result, *((x, (0, 0, 0)) for x in arrays))
        return lax.fori_loop(0, cdiv(blocks, together), fill_some, out)

    if reading.threaded:
        return all_blocks(*operands)
    return as_one_kernel(all_blocks, result, *operands)
