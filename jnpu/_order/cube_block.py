"""One block of a matmul: a loop over K that reads a window of terms and updates every accumulator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .._numerics.rounding import bits, choose, from_bits
from .execute import Load, add, loaded, pad_axis, split_axis, wide_step
from .hints import materialize, read_slice
from .order import Order, cdiv

WINDOW = 16
STRIP = 8
"""Columns whose 16 terms stay in vector registers while the rows go by."""
FEW_ROWS = 32
"""With no more rows than this, reading B costs more than the arithmetic, so B is read in place."""


class Block(NamedTuple):
    matrices: int
    rows: int
    columns: int


def window_width(order: Order) -> int:
    """Terms per pass. More than four roundings in a row leave the CPU waiting on each."""
    return min(WINDOW, 4 * order.step)


def _interleave(rows: Array, strip: int) -> Array:
    """`rows[N, K]` as `[N / strip, K, strip]`. Stacking is several times faster than a transpose."""
    strips = materialize(split_axis(bits(rows), 0, strip))
    return from_bits(materialize(jnp.stack(lax.unstack(strips, 1), -1)), rows.dtype)


def _window_reader(
    x: Array, axis: int, corner: Sequence[Any], sizes: Sequence[int], load: Load, ragged: bool
) -> Callable[[Array, Any], Array]:
    """Returns `read(k, end)`: the window that begins at term `k`, with zeros from term `end` on."""
    last = x.shape[axis] - sizes[axis]

    def window(k: Any) -> Array:
        return load(
            read_slice(x, [k if i == axis else index for i, index in enumerate(corner)], sizes)
        )

    if not ragged:
        return lambda k, end: window(k)
    edge = pad_axis(window(last), axis, 2 * sizes[axis])

    def read(k: Array, end: Any) -> Array:
        beyond = lax.dynamic_slice_in_dim(
            edge, k - last, sizes[axis], axis, allow_negative_indices=False
        )
        values = lax.select(k > last, beyond, window(k))
        return choose(lax.broadcasted_iota(I32, sizes, axis) >= end - k, 0, values)

    return read


def _spread_terms(window: Array, shape: tuple[int, ...], axes: Sequence[int | None]) -> list[Array]:
    """Each term of a window, in float64 and broadcast to `shape`. `axes` maps the window's axes to those
    of `shape`, with None for the terms. Axes of size 1 are dropped once, which saves compile time."""
    kept = [i for i, axis in enumerate(axes) if axis is None or window.shape[i] > 1]
    targets = [axes[i] for i in kept]
    terms = lax.unstack(lax.reshape(window, [window.shape[i] for i in kept]), targets.index(None))
    return [
        lax.broadcast_in_dim(term.astype(F64), shape, [a for a in targets if a is not None])
        for term in terms
    ]


def _count(length: Any, piece: int) -> Any:
    return (
        cdiv(length, piece)
        if isinstance(length, int)
        else lax.div(length + (piece - 1), np.int32(piece))
    )


def _repeat(count: Any, body: Callable[[Any, Array], Array], total: Array) -> Array:
    """A while loop even if `count` is known: it has less for XLA to simplify than a scan."""
    return lax.while_loop(
        lambda s: s[0] < count, lambda s: (s[0] + 1, body(*s)), (np.int32(0), total)
    )[1]


def block_product(
    operands: Sequence[Array],
    corners: Sequence[Sequence[Any]],
    block: Block,
    order: Order,
    first_window: Array | None,
    load: Load,
    transposed: bool,
) -> Array:
    """The `block` of `a @ b + bias` that begins, in each operand, at its corner. `a` is loaded already."""
    (a, b, *bias), (a_corner, b_corner, bias_corner) = operands, corners
    depth, width, strip = a.shape[-1], window_width(order), min(STRIP, block.columns)
    shape = (block.matrices, cdiv(block.columns, strip), block.rows, strip)
    spans = [span for span in (order.span, order.inner_span) if span and span < depth]
    ragged = any(length % width for length in (depth, *spans))
    b_sizes = (block.matrices, width, block.columns)
    if transposed:
        b = _interleave(
            read_slice(b, [b_corner[0], b_corner[2], 0], (1, block.columns, depth))[0], strip
        )
        b_corner, b_sizes = [0, 0, 0], (shape[1], width, strip)
    read_a = _window_reader(a, 2, a_corner, (block.matrices, block.rows, width), loaded, ragged)
    read_b = _window_reader(b, 1, b_corner, b_sizes, load, ragged)

    def products(k: Array, end: Any) -> list[Array]:
        lefts = _spread_terms(materialize(read_a(k, end).astype(F64)), shape, (0, 2, None))
        window = materialize(read_b(k, end)) if block.rows > FEW_ROWS else read_b(k, end)
        if transposed:
            rights = _spread_terms(window, shape, (1, None, 3))
        else:
            rights = _spread_terms(split_axis(window, 2, strip), shape, (0, None, 1, 3))
        # A product of two float32 values is exact in float64, so a fused multiply-add changes nothing.
        return list(map(lax.mul, lefts, rights))

    def chain(begin: Any, end: Any, total: Array) -> Array:
        windows = _count(end - begin, width)

        def add_window(i: Array, total: Array) -> Array:
            turn = (
                i if first_window is None else lax.rem(i + first_window, jnp.asarray(windows, I32))
            )
            terms = products(begin + width * turn, end)
            for j in range(0, width, order.step):
                total = wide_step(total, terms[j : j + order.step])
            return total

        return _repeat(windows, add_window, total)

    def cut(spans: Sequence[int], begin: Any, end: Any, initial: Array) -> Array:
        if not spans:
            return chain(begin, end, initial)
        span, zeros = spans[0], lax.full(shape, 0, F32)

        def add_slice(i: Array, total: Array) -> Array:
            k, start = begin + i * span, lax.select(i == 0, initial, zeros) if bias else zeros
            return add(total, cut(spans[1:], k, jnp.minimum(k + span, end), start))

        return _repeat(_count(end - begin, span), add_slice, zeros)

    initial = lax.full(shape, 0, F32)
    if bias:
        own = read_slice(bias[0], bias_corner, (block.matrices, 1, block.columns))[:, 0]
        initial = lax.broadcast_in_dim(split_axis(own, 1, strip), shape, (0, 1, 3))
    total = cut(spans, 0, depth, initial)
    return total.transpose(0, 2, 1, 3).reshape(block.matrices, block.rows, -1)[..., : block.columns]
