"""The cube on a GPU, where every pass of a loop costs several kernel launches.

So tiles, pieces of K and launches are axes of arrays, and only the chain of roundings is a loop.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, F64, I32
from .additions import Load, add, step_sum, wide_step
from .axes import pad_axis, split_axis
from .cube_walk import Walk
from .order import cdiv
from .schedule import Schedule
from .vector import merge

_STORED_SUMS = 2**25  # The float64 sums of steps that one pass may hold.
_ROUNDINGS_IN_A_KERNEL = 64
_FEW_ROWS = 16
# With many outputs, one kernel takes a step for several bands of rows, which share its loads of B.
_BANDS = 4
_STEPS_IN_A_PASS = 2

Carry = TypeVar("Carry")


class _Tiled(NamedTuple):
    """Operands as `[..., steps, step, M or N]`, and the accumulators `[..., M, N]`.

    Attributes:
        starts: the step at which each output matrix begins, if K is rotated.
    """

    a: Array
    b: Array
    initial: Array
    starts: np.ndarray | None = None


def _steps(x: Array, first: Array, count: int, starts: np.ndarray | None) -> Array:
    """Steps beyond the last are zeros, which leave an accumulator as it is."""
    steps = x.shape[-3]
    if starts is None and steps % count == 0:
        return lax.dynamic_slice_in_dim(x, first, count, -3, allow_negative_indices=False)
    turns = first + lax.iota(I32, count)
    numbers = turns if starts is None else (starts[..., None] + turns) % steps
    numbers = jnp.where(turns < steps, numbers, steps)[..., None, None]
    numbers = jnp.expand_dims(numbers, range(x.ndim - numbers.ndim))
    return jnp.take_along_axis(x, numbers, -3, mode="fill", fill_value=0)


def _products(left: Array, right: Array) -> list[Array]:
    """`[..., step, M]` and `[..., step, N]` give each term `[..., M, N]`, exactly."""
    terms = zip(jnp.unstack(left, axis=-2), jnp.unstack(right, axis=-2))
    return [column[..., :, None] * row[..., None, :] for column, row in terms]


def _sums_first(tiled: _Tiled, load: Load, at_once: int) -> Array:
    """For few outputs. A pass stores the sums of many steps, and then rounds them in turn."""
    a, b, initial, starts = tiled
    passes = cdiv(a.shape[-3], at_once)
    kernels = cdiv(cdiv(a.shape[-3], passes), _ROUNDINGS_IN_A_KERNEL)
    roundings = cdiv(cdiv(a.shape[-3], passes), kernels)
    count = kernels * roundings
    a = lax.optimization_barrier(load(a).astype(F64))

    def round_some(total: Array, sums: Array) -> tuple[Array, None]:
        return functools.reduce(lambda total, one: wide_step(total, [one]), sums, total), None

    def one_pass(total: Array, first: Array) -> tuple[Array, None]:
        left = _steps(a, first, count, starts)
        right = load(_steps(b, first, count, starts)).astype(F64)
        if total.shape[-2] > _FEW_ROWS:  # B is widened once, and not for each row.
            left, right = lax.optimization_barrier((left, right))
        sums = jnp.moveaxis(step_sum(_products(left, right)), -3, 0)
        sums = lax.optimization_barrier(jnp.broadcast_to(sums, (count, *total.shape)))
        return _scan(round_some, total, sums.reshape(kernels, roundings, *total.shape)), None

    return _scan(one_pass, initial, lax.iota(I32, passes) * count)


def _step_by_step(tiled: _Tiled, load: Load) -> Array:
    """For many outputs, whose sums would not fit. Each step is one kernel."""
    a, b, initial, starts = tiled
    rows = initial.shape[-2]
    height = cdiv(rows, _BANDS)
    a, b = lax.optimization_barrier(
        [load(x).astype(F64) for x in (pad_axis(a, -1, _BANDS * height), b)]
    )

    def one_pass(bands: list[Array], first: Array) -> tuple[list[Array], None]:
        windows = (jnp.unstack(_steps(x, first, _STEPS_IN_A_PASS, starts), axis=-3) for x in (a, b))
        for left, right in zip(*windows):
            lefts = jnp.split(left, _BANDS, -1)
            bands = [wide_step(band, _products(own, right)) for band, own in zip(bands, lefts)]
            bands = lax.optimization_barrier(bands)
        return bands, None

    bands = jnp.split(pad_axis(initial, -2, _BANDS * height), _BANDS, -2)
    firsts = jnp.arange(0, a.shape[-3], _STEPS_IN_A_PASS, dtype=I32)
    return jnp.concatenate(_scan(one_pass, bands, firsts), -2)[..., :rows, :]


def _scan(body: Callable[..., tuple[Carry, None]], carry: Carry, items: Array) -> Carry:
    return body(carry, items[0])[0] if len(items) == 1 else lax.scan(body, carry, items)[0]


def _chain(tiled: _Tiled, load: Load) -> Array:
    at_once = _STORED_SUMS // tiled.initial.size
    if at_once <= _STEPS_IN_A_PASS and tiled.initial.shape[-2] >= _BANDS:
        return _step_by_step(tiled, load)
    return _sums_first(tiled, load, max(at_once, 1))


def _rotated(
    a: Array, b: Array, initial: Array, schedule: Schedule, step: int, load: Load
) -> Array:
    """Tiles become two more batch axes. `a` is `[..., K, M]`."""
    *batch, rows, columns = initial.shape
    height = rows if schedule.rows_are_alike else min(rows, schedule.tile[0])
    width = min(columns, schedule.tile[1])
    matrices = np.arange(math.prod(batch)).reshape(*batch, 1, 1) % schedule.grid[0]
    corners = np.arange(0, rows, height)[:, None], np.arange(0, columns, width)
    starts = np.array([order.start // step for order in schedule.orders], I32)
    starts = starts[schedule.choice(matrices if schedule.grid[0] > 1 else 0, *corners)]

    def in_tiles(x: Array, size: int) -> Array:
        return split_axis(split_axis(x, -1, size).swapaxes(-3, -2), -2, step)

    a, b = in_tiles(a, height)[..., None, :, :, :], in_tiles(b, width)[..., None, :, :, :, :]
    initial = split_axis(split_axis(initial, -1, width), -3, height).swapaxes(-3, -2)
    tiles = _chain(_Tiled(a, b, initial, starts), load).swapaxes(-3, -2)
    return tiles.reshape(*batch, -1, tiles.shape[-2] * width)[..., :rows, :columns]


def _in_pieces(x: Array, edges: tuple[int, ...], step: int) -> Array:
    """`[..., K, n]` as `[..., pieces, steps, step, n]`, with zeros after each piece's end."""
    lengths = np.diff(edges)
    longest = int(lengths.max())
    if (lengths[:-1] == longest).all():
        pieces = split_axis(x, -2, longest)
    else:
        places = np.arange(longest)
        terms = np.where(
            places < lengths[:, None], np.array(edges[:-1])[:, None] + places, edges[-1]
        )
        pieces = jnp.take(x, terms, -2, mode="fill", fill_value=0)
    return split_axis(pieces, -2, step)


def _cut(a: Array, b: Array, initial: Array, walk: Walk, load: Load) -> Array:
    """Pieces of K become one more batch axis. With many outputs, they take turns instead."""
    a, b = (_in_pieces(x, walk.edges, walk.step) for x in (a, b))
    count = len(walk.edges) - 1
    if count > 1 and count * initial.size > _STORED_SUMS:
        return _piece_by_piece(_Tiled(a, b, initial), walk, load)
    pieces = _chain(_Tiled(a, b, pad_axis(initial[..., None, :, :], -3, count)), load)
    if len(walk.first_pieces) <= count:
        bounds = itertools.pairwise(walk.first_pieces)
        pieces = jnp.stack([merge(pieces[..., i:j, :, :], -3, "chain") for i, j in bounds], -3)
    return merge(pieces, -3, "chain")


def _piece_by_piece(tiled: _Tiled, walk: Walk, load: Load) -> Array:
    zeros = jnp.zeros_like(tiled.initial)
    ends_a_slice = jnp.asarray([piece in walk.first_pieces for piece in range(1, len(walk.edges))])

    def add_piece(sums: tuple[Array, Array], piece: Array) -> tuple[tuple[Array, Array], None]:
        a, b = (lax.dynamic_index_in_dim(x, piece, x.ndim - 4, False) for x in tiled[:2])
        own = _chain(_Tiled(a, b, jnp.where(piece == 0, tiled.initial, zeros)), load)
        total, of_slice = sums[0], add(sums[1], own)
        is_last = ends_a_slice[piece]
        return (
            jnp.where(is_last, add(total, of_slice), total),
            jnp.where(is_last, 0, of_slice),
        ), None

    return _scan(add_piece, (zeros, zeros), lax.iota(I32, len(ends_a_slice)))[0]


def by_arrays(
    a: Array, b: Array, bias: Array | None, schedule: Schedule, load: Load, transposed: bool
) -> Array:
    """`contract`, once the matrices that share `b` have become rows."""
    walk = Walk.of_schedule(schedule)
    a = pad_axis(a.mT, -2, walk.edges[-1])
    b = pad_axis(b.mT if transposed else b, -2, walk.edges[-1])
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, bias) if x is not None))
    initial = jnp.broadcast_to(
        F32.type(0) if bias is None else bias, (*batch, a.shape[-1], b.shape[-1])
    )
    if any(order.start for order in schedule.orders):
        return _rotated(a, b, initial, schedule, walk.step, load)
    return _cut(a, b, initial, walk, load)
