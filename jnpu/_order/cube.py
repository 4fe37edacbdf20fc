"""The cube's executor: sums of products, without ever building the M x K x N terms.

This file brings a product into the simplest shape that keeps its orders. docs/architecture.md says
why the layouts behind it are what they are.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import F32
from .._numerics.rounding import widen_flushed
from .additions import Load, load_term, loaded
from .axes import split_axis
from .cube_arrays import by_arrays
from .cube_layout import STRIP
from .cube_tiles import by_blocks
from .cube_walk import Walk
from .form import Form, even_slices, refusal
from .order import Order, cdiv
from .platform import on_cpu
from .schedule import Schedule
from .vector import merge


def contract(
    a: Array,
    b: Array,
    schedule: Schedule,
    load: Load = widen_flushed,
    transposed: bool = False,
    bias: Array | None = None,
    key: Array | None = None,
    store: Load = loaded,
) -> Array:
    """Multiplies `a[..., M, K]` by `b[..., K, N]` into float32. The operands have one rank.

    Batch axes broadcast, and those beyond the schedule's grid are separate launches.

    Args:
        load: turns stored operands into the float32 values that the cube multiplies.
        transposed: whether `b` is `[..., N, K]`.
        bias: `[..., 1, N]` or `[..., M, N]`, where the first accumulator starts.
        key: draws the order of arrival, if the schedule races.
        store: rounds the sums, a block at a time, so that they are never all held in float32.
    """
    assert a.shape[-1] == schedule.terms
    if schedule.races:
        if bias is not None or not schedule.uniform:
            raise refusal("cube", schedule.form)
        return store(_by_arrival(a, b.mT if transposed else b, schedule.form, load, key))
    if schedule.tail:
        return store(_with_tail(a, b, schedule, load, transposed, bias))

    beside_b = np.broadcast_shapes(b.shape[:-2], () if bias is None else bias.shape[:-2])
    batch = np.broadcast_shapes(a.shape[:-2], beside_b)
    height, columns = a.shape[-2], b.shape[-2 if transposed else -1]
    if 0 in (*batch, height, columns):
        return store(jnp.zeros((*batch, height, columns), F32))

    # Unless a row's tile decides its order, matrices that share `b` become more rows.
    shared = []
    if schedule.rows_are_alike and (bias is None or bias.shape[-2] == 1):
        shared = [axis for axis, size in enumerate(beside_b) if size == 1]
    before_the_rows = range(len(batch) - len(shared), len(batch))
    rows = height * math.prod(batch[axis] for axis in shared)

    def without_shared(x: Array, *matrix: int) -> Array:
        kept = [size for axis, size in enumerate(x.shape[:-2]) if axis not in shared]
        return jnp.moveaxis(x, shared, before_the_rows).reshape(*kept, *(matrix or x.shape[-2:]))

    a, b = without_shared(a, rows, schedule.terms), without_shared(b)
    if bias is not None:
        bias = without_shared(bias)
    if schedule.uniform and columns < min(STRIP, rows) and bias is None:
        # Too few columns to fill a vector: compute the transposed product instead.
        product = contract(b if transposed else b.mT, a, schedule, load, True, store=store).mT
    elif on_cpu():
        product = by_blocks(a, b, bias, schedule, load, transposed, store)
    else:
        product = store(by_arrays(a, b, bias, schedule, load, transposed))
    apart = product.reshape(*product.shape[:-2], *(batch[axis] for axis in shared), height, columns)
    return jnp.moveaxis(apart, before_the_rows, shared)


def _by_arrival(a: Array, b: Array, form: Form, load: Load, key: Array | None) -> Array:
    """The slices of K become a batch axis, and their products are merged as they arrive."""
    run = even_slices("cube", form)
    Walk.of(run)  # Refuses lanes and folds.
    a = jnp.moveaxis(split_axis(a, -1, run.terms), -2, -3)  # [..., slices, M, terms]
    b = split_axis(b, -2, run.terms)  # [..., slices, terms, N]
    partials = contract(a, b, Schedule(run.terms, (Order(step=run.step),)), load)
    return load_term(merge(partials, -3, "arrival", key))


def _with_tail(
    a: Array, b: Array, schedule: Schedule, load: Load, transposed: bool, bias: Array | None
) -> Array:
    """The last tiles take the second order. A band of rows that has both is computed in both."""
    _, rows, columns = schedule.grid
    height = schedule.tile[0]
    across = schedule.tile_counts[2]
    start_of_tail = rows - cdiv(schedule.tail, across) * height
    end_of_head = rows - schedule.tail // across * height

    def in_order(order: Order, some_rows: Array) -> Array:
        uniform = Schedule(schedule.terms, (order,))
        return contract(some_rows, b, uniform, load, transposed, bias)

    head = in_order(schedule.orders[0], a[..., :end_of_head, :])
    tail = in_order(schedule.orders[1], a[..., start_of_tail:, :])
    band = end_of_head - start_of_tail
    takes_tail = schedule.choice(0, start_of_tail, np.arange(columns)) == 1
    mixed = jnp.where(takes_tail, tail[..., :band, :], head[..., start_of_tail:, :])
    return jnp.concatenate([head[..., :start_of_tail, :], mixed, tail[..., band:, :]], -2)
