"""A block of a large matmul whose tiles begin at different places of K.

Copying each tile's own windows would take a tenth of the time. So all of K is laid out once, and in
each pass, each strip reads the window that it has come to, in place.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F64, I32
from .._numerics.rounding import bits, from_bits
from .axes import pad_axis, split_axis
from .cube_block import add_windows, own_bias, zeros_for
from .cube_layout import STRIP
from .cube_windows import Block, Corner, Reading, stage_reader
from .hints import materialize
from .order import cdiv, round_up


def packed(b: Array, width: int, transposed: bool) -> Array:
    """The bits of B, which has whole strips, as `[matrices, windows, strips, width, STRIP]`."""
    depth_axis = 2 if transposed else 1
    patterns = bits(b)
    if b.shape[depth_axis] % width:
        depth = round_up(b.shape[depth_axis], width)
        patterns = materialize(pad_axis(materialize(patterns), depth_axis, depth))
    if transposed:
        patterns = materialize(patterns.mT)  # In one step, it would miss the cache on every read.
    return materialize(split_axis(split_axis(patterns, 2, STRIP), 1, width).swapaxes(2, 3))


def _picked(x: Array, places: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """`x[places]`, whose one other axis becomes `axis` of `shape`.

    XLA would store a gather that is then broadcast. The other way round, both join their reader.
    """
    indexed = tuple(range(x.ndim - 1))
    spread_shape = (*x.shape[:-1], *shape[1:])
    spread = lax.broadcast_in_dim(x, spread_shape, (*indexed, len(indexed) - 1 + axis))
    numbers = lax.GatherDimensionNumbers((1, 2), indexed, indexed)
    sizes = (*[1] * len(indexed), *shape[1:])
    return lax.gather(spread, places, numbers, sizes, mode="promise_in_bounds")


def rotated_product(
    operands: Sequence[Array], corner: Corner, block: Block, reading: Reading
) -> Array:
    """As `block_product`, for bands of rows across all of B. Each strip has a `first_window`.

    B comes from `packed`.
    """
    a, b, *bias = operands
    first_window, dtype = corner.first_window, reading.rotated
    assert first_window is not None and dtype is not None
    width = reading.walk.width
    windows, strips = cdiv(reading.walk.edges[-1], width), block.columns // STRIP
    by_band = (block.matrices, strips)
    shape = (block.matrices * strips, block.rows, STRIP)

    in_a = (a, 2, (corner.a_matrix, corner.row, 0), (block.matrices, block.rows, width))
    read_a = stage_reader(*in_a, reading._replace(staged=windows), lambda x: x.astype(F64))
    of_a = read_a(width * lax.iota(I32, windows)[None], reading.walk.edges[-1])

    def terms_of(turn: Array) -> list[Array]:
        # Tied to the turn, the operands are not spread out ahead of the loop.
        lefts, rights, turn = lax.optimization_barrier((of_a, b, turn))
        window = lax.rem(turn + first_window, np.int32(windows))
        band, strip = (lax.broadcasted_iota(I32, by_band, axis) for axis in range(2))
        matrix = jnp.reshape(corner.b_matrix, (-1, 1))
        indices = jnp.broadcast_arrays(band, window, matrix, window, strip)
        places = materialize(jnp.stack(indices, -1).reshape(-1, len(indices)))
        terms = []
        for left, right in zip(lax.unstack(lefts, 3), lax.unstack(rights, 3)):
            stored = from_bits(_picked(right, places[:, 2:], 2, shape), dtype)
            terms.append(_picked(left, places[:, :2], 1, shape) * reading.load(stored).astype(F64))
        return terms

    if bias:
        initial = jnp.broadcast_to(own_bias(bias[0], corner, block), block)
        total = split_axis(initial, 2, STRIP).swapaxes(1, 2).reshape(shape)
    else:
        total = zeros_for(a, b, corner, shape)
    stored = reading.store(add_windows(total, terms_of, windows, reading))
    return stored.reshape(*by_band, block.rows, STRIP).swapaxes(1, 2).reshape(block)
