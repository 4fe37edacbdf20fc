"""How the CPU cuts up a matmul: blocks that stay in cache, and passes that are worth threads.

Only speed depends on these choices. The bits never do.
"""

import itertools
import math
from typing import NamedTuple

from .._dtypes import Spec
from .cube_layout import FEW_ROWS, STRIP
from .cube_walk import WINDOW, Walk
from .cube_windows import Block, Reading
from .hints import Index
from .order import cdiv, round_up
from .schedule import Schedule

# The largest blocks whose accumulators and operands stay in cache.
_BLOCK_ROWS = 1024
_BLOCK_OUTPUTS = 2**20
_NARROW_BLOCK_OUTPUTS = 2**17
_GATHERED_OUTPUTS = 2**20
_ONE_KERNEL_COLUMNS = 256
_FEW_ROWS_COLUMNS = 1280
# Below this many outputs in a pass, handing it to threads costs more than running it.
_THREADED_OUTPUTS = 2**14
_SHORT_PASS_OUTPUTS = 2**18
_STAGED_BYTES = 3 * 2**20
# Copies of all of K: for some columns of B, and in `rotated_product` for some rows of A.
_SLAB_BYTES = 3 * 2**22
_BAND_BYTES = 2**23
_SLAB_COLUMNS = 512, 4096
# Reading a tile's windows costs about as much as this many more rows and columns would.
_READ_AS_ROWS, _READ_AS_COLUMNS = 8, 8


class Problem(NamedTuple):
    """The static description of `a[*batch, M, K] @ b[*batch, K, N]`.

    Attributes:
        first_column: where B begins in the schedule's grid, if it is a slab of a wider matrix.
    """

    batch: tuple[int, ...]
    a_batch: tuple[int, ...]
    b_batch: tuple[int, ...]
    whole: Block
    schedule: Schedule
    reading: Reading
    first_column: Index = 0


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces of at most `most` that cover `size`."""
    return cdiv(size, cdiv(size, max(most, 1)))


def _is_threaded(problem: Problem) -> bool:
    matrices, rows, columns = problem.whole
    if problem.reading.summed or (rows <= FEW_ROWS and problem.reading.walk.ragged_inside):
        return False
    if rows > FEW_ROWS:
        return matrices * rows * columns >= _THREADED_OUTPUTS
    return matrices * max(rows, STRIP) * columns >= _THREADED_OUTPUTS


def rotates_by_strips(problem: Problem) -> bool:
    """Whether this is one for `rotated_product`. Each of its strips must lie within a tile."""
    schedule = problem.schedule
    has_many_rows = problem.whole.rows > FEW_ROWS and _is_threaded(problem)
    return has_many_rows and not schedule.uniform and schedule.tile[1] % STRIP == 0


def slab_width(b: Spec) -> int:
    fewest, most = _SLAB_COLUMNS
    matrices, depth, columns = b.shape
    in_cache = _SLAB_BYTES // (matrices * depth * b.dtype.itemsize)
    widest = min(max(in_cache, fewest), most)
    return min(columns, round_up(_even(columns, widest), STRIP))


def _bands(problem: Problem) -> tuple[Block, int]:
    """For `rotated_product`: a band of rows, and how many of them go through together."""
    matrices, rows, columns = problem.whole
    most_rows = min(_BAND_BYTES // (8 * problem.schedule.terms), _GATHERED_OUTPUTS // columns)
    height = _part_of_a_tile(problem).rows
    if problem.schedule.rows_are_alike:
        height = _even(rows, min(max(most_rows, FEW_ROWS), _BLOCK_ROWS))
    bands = matrices * cdiv(rows, height)

    def cost(together: int) -> int:
        """The last group is filled up with repeats, and every pass has to wake the threads."""
        return cdiv(bands, together) * (together * height * columns + _THREADED_OUTPUTS)

    return Block(1, height, columns), min(range(1, max(1, most_rows // height) + 1), key=cost)


def _free_block(problem: Problem) -> Block:
    """The fastest block, for outputs that all take one order."""
    whole = problem.whole
    tallest = max(_BLOCK_ROWS, _NARROW_BLOCK_OUTPUTS // max(whole.columns, 2 * STRIP))
    rows = min(whole.rows, round_up(_even(whole.rows, tallest), 2))  # For `Layout`'s bands.
    widest = _BLOCK_OUTPUTS // rows
    if rows <= FEW_ROWS:
        reads_along_rows = _is_threaded(problem) and not problem.reading.transposed
        widest = _FEW_ROWS_COLUMNS if reads_along_rows else _ONE_KERNEL_COLUMNS
    columns = min(whole.columns, round_up(_even(whole.columns, widest), STRIP))
    nothing_broadcasts = problem.a_batch == problem.b_batch == problem.batch
    if nothing_broadcasts and rows > FEW_ROWS:
        return Block(_even(whole.matrices, _BLOCK_OUTPUTS // (rows * columns)), rows, columns)
    return Block(1, rows, columns)


def _part_of_a_tile(problem: Problem) -> Block:
    """The block that lies within one tile, and wastes least at the output's edges."""
    _, rows, columns = problem.whole
    height, width = problem.schedule.tile

    def parts(tile: int, size: int) -> list[int]:
        if size <= tile:
            return [size]
        in_whole_strips = [tile // n for n in (1, 2, 4) if tile % (n * STRIP) == 0]
        return in_whole_strips or [tile]

    def cost(block: tuple[int, int]) -> int:
        count = cdiv(rows, block[0]) * cdiv(columns, block[1])
        return count * (block[0] + _READ_AS_ROWS) * (block[1] + _READ_AS_COLUMNS)

    heights = [_even(rows, _BLOCK_ROWS)] if problem.schedule.rows_are_alike else parts(height, rows)
    return Block(1, *min(itertools.product(heights, parts(width, columns)), key=cost))


def _with_double_windows(walk: Walk, schedule: Schedule) -> Walk:
    """Two steps in a pass halve the cost of waking threads. More would run out of registers."""
    if walk.step != WINDOW:
        return walk
    bounds = [*walk.edges, *(order.start for order in schedule.orders)]
    return (
        walk if any(bound % (2 * WINDOW) for bound in bounds) else walk._replace(width=2 * WINDOW)
    )


def _staged_windows(block: Block, walk: Walk) -> int:
    """A pass that only adds wakes the threads once. With its two reads, it would three times."""
    window_bytes = block.matrices * walk.width * (8 * block.rows + 4 * block.columns)
    longest = max(end - begin for begin, end in itertools.pairwise(walk.edges))
    return _even(cdiv(longest, walk.width), max(2, _STAGED_BYTES // window_bytes))


def cut(problem: Problem) -> tuple[Block, int, Reading]:
    """The block, how many of them go through together, and how they read their operands.

    Blocks with orders of their own are too small to be worth threads, so several go together.
    """
    if problem.reading.rotated is not None:
        return *_bands(problem), problem.reading._replace(threaded=True)
    schedule = problem.schedule
    block = _free_block(problem) if schedule.uniform else _part_of_a_tile(problem)
    if not _is_threaded(problem):
        return block, 1, problem.reading

    together = 1
    if problem.whole.rows <= FEW_ROWS or not schedule.uniform:
        blocks = math.prod(map(cdiv, problem.whole, block))
        outputs_in_each = max(block.rows, FEW_ROWS) * block.columns
        together = _even(blocks, _GATHERED_OUTPUTS // outputs_in_each)
    walk = problem.reading.walk
    has_few_rows = problem.whole.rows <= FEW_ROWS
    if has_few_rows and together * math.prod(block) <= _SHORT_PASS_OUTPUTS:
        walk = _with_double_windows(walk, schedule)
    staged = 0
    if has_few_rows and walk.ragged:
        staged = 1
    elif not has_few_rows and not walk.ragged_inside:
        staged = _staged_windows(block._replace(matrices=together * block.matrices), walk)
    return block, together, problem.reading._replace(walk=walk, threaded=True, staged=staged)
