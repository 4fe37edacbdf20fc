"""Attention's forward kernel: an online softmax over blocks of keys."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BOOL, F32, I32
from .._numerics.elementwise import decay, fused
from .._numerics.rounding import narrow, past_ties
from .._order.additions import add, load_term
from .._order.axes import pad_axis
from .._order.cube import contract
from .._order.form import Cut, even_slices, refusal
from .._order.hints import Index, materialize
from .._order.order import cdiv
from .._order.vector import merge, sum_axis
from .._plan.cube import cube_format
from .._plan.plan import Plan
from ._kernels import cube_load

_QUERIES_AT_ONCE = 512  # Bounds the memory of the spans' partial results.


class _Partial(NamedTuple):
    """For each query, over the keys so far: the largest score, and two sums scaled to it."""

    top: Array
    weight: Array
    value: Array


def up_to_diagonal(shape: tuple[int, ...], diagonal: Index) -> Array:
    """Over `[..., queries, keys]`, whether `key <= query + diagonal`."""
    query = lax.broadcasted_iota(I32, shape, len(shape) - 2)
    key = lax.broadcasted_iota(I32, shape, len(shape) - 1)
    return key <= query + diagonal


def _rescaling(own_top: Array, new_top: Array) -> Array:
    """`exp(own_top - new_top)`, and 0 while nothing is visible."""
    return materialize(decay(own_top, jnp.where(new_top == -np.inf, 0, new_top)))


def _as_bias(mask: Array, keys: int) -> Array:
    bias = jnp.where(mask, np.float32(0), -np.inf) if mask.dtype == BOOL else load_term(mask)
    return jnp.broadcast_to(bias, (*bias.shape[:-1], keys))


def attend(
    plan: Plan,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    scale: float,
    causal: bool,
    rounds_away: bool,
) -> Array:
    """The float32 result, ready to be narrowed. There is at least one key."""
    to_be_narrowed = past_ties if rounds_away else lambda x: x
    over_keys, over_head, block_weights, block_values = plan.stages
    span = even_slices("attention", over_keys.form)
    if span.lanes > 1 or (isinstance(over_keys.form, Cut) and over_keys.form.merge != "chain"):
        raise refusal("attention", over_keys.form)
    queries, keys = q.shape[-2], k.shape[-2]
    block = block_values.terms
    span_starts = np.arange(0, keys, span.terms, dtype=I32)
    load = cube_load(plan.device, cube_format("batch_matmul", q.dtype, plan.device), q.dtype)

    # Blocks count from the start of their span, so the last one can reach past the keys.
    last_start = int(span_starts[-1])
    reach = last_start + cdiv(keys - last_start, block) * block
    k = pad_axis(k, -2, reach)
    v = pad_axis(v, -2, reach)
    bias = None if mask is None else pad_axis(_as_bias(mask, keys), -1, reach)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, bias) if x is not None))
    chunk = cdiv(queries, cdiv(queries, _QUERIES_AT_ONCE))

    def block_scores(first_query: Array, first_key: Array, end: Array) -> Array:
        own_queries = functools.partial(
            lax.dynamic_slice_in_dim, start_index=first_query, slice_size=chunk, axis=-2
        )
        own_keys = lax.dynamic_slice_in_dim(k, first_key, block, -2)
        scores = fused("mul", contract(own_queries(q), own_keys, over_head, load, True), scale)
        visible = lax.iota(I32, block) < end - first_key
        if causal:  # The last query is aligned with the last key.
            visible &= up_to_diagonal((chunk, block), first_query - first_key + keys - queries)
        if bias is not None:
            rows = bias if bias.shape[-2] == 1 else own_queries(bias)
            own_bias = lax.dynamic_slice_in_dim(rows, first_key, block, -1)
            scores = fused("add", scores, own_bias)
            visible &= own_bias != -np.inf
        return materialize(jnp.where(visible, scores, -np.inf))

    def over_span(first_query: Array, begin: Array) -> _Partial:
        end = jnp.minimum(begin + span.terms, keys)

        def add_block(number: Array, so_far: _Partial) -> _Partial:
            first_key = begin + number.astype(I32) * block
            scores = block_scores(first_query, first_key, end)
            top = jnp.maximum(so_far.top, jnp.max(scores, -1, keepdims=True))
            weights = _rescaling(scores, top)
            shrink = _rescaling(so_far.top, top)
            weight = sum_axis(weights, -1, block_weights.form)[..., None]
            own_values = lax.dynamic_slice_in_dim(v, first_key, block, -2)
            value = contract(
                narrow(to_be_narrowed(weights), q.dtype), own_values, block_values, load
            )
            return _Partial(
                top,
                add(fused("mul", so_far.weight, shrink), weight),
                add(fused("mul", so_far.value, shrink), value),
            )

        zeros = jnp.zeros((*batch, chunk, 1), F32)
        empty = _Partial(zeros - np.inf, zeros, jnp.zeros((*batch, chunk, v.shape[-1]), F32))
        return lax.fori_loop(np.int32(0), cdiv(end - begin, block), add_block, empty)

    def over_chunk(first_query: Array) -> Array:
        spans = lax.map(functools.partial(over_span, first_query), span_starts)
        shrink = _rescaling(spans.top, jnp.max(spans.top, 0))
        weight = merge(fused("mul", spans.weight, shrink), 0, "chain")
        value = merge(fused("mul", spans.value, shrink), 0, "chain")
        return jnp.where(weight == 0, 0, to_be_narrowed(load_term(fused("div", value, weight))))

    # The last chunk is shifted back to fit, so its first rows repeat those of the chunk before.
    firsts = np.minimum(np.arange(0, queries, chunk, dtype=I32), queries - chunk)
    results = jnp.moveaxis(lax.map(over_chunk, firsts), 0, -3).reshape(*batch, -1, v.shape[-1])
    repeated = len(firsts) * chunk - queries
    if not repeated:
        return results
    last_chunk = (len(firsts) - 1) * chunk
    return jnp.concatenate(
        [results[..., :last_chunk, :], results[..., last_chunk + repeated :, :]], -2
    )
