"""Fused attention: an online softmax over blocks of keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import BOOL, F32, I32, Spec
from .._errors import ArgumentError, DtypeError
from .._numerics.elementwise import decay, fused
from .._numerics.rounding import narrow
from .._order.cube import contract
from .._order.execute import add, execute, load_term, merge, pad_axis
from .._order.hints import materialize
from .._order.order import cdiv
from .._plan.matmul import uncut_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.reductions import attention_stage, sum_stage
from .._plan.routing import cube_format, route_op
from ._call import launch_op, with_rank
from ._elementwise import cast, compute, total
from ._matmul import cube_load, matmul_p
from ._primitive import Launch, Op, broadcast
from ._reduce import finish, reduce, require_modelled
from ._rowwise import softmax_p

if TYPE_CHECKING:
    import chex

_QUERIES_AT_ONCE = 512  # Bounds the memory of the spans' partial results.


def _check(device: Device, q: Spec, k: Spec, v: Spec, *mask: Spec, **_: Any) -> Signature:
    require_modelled(q.dtype)
    if not q.dtype == k.dtype == v.dtype:
        raise DtypeError("q, k and v must have one dtype. Cast them.")
    batch = broadcast(*(x.shape[:-2] for x in (q, k, v, *mask)))
    return Signature(
        Spec((*batch, q.shape[-2], v.shape[-1]), q.dtype), route_op("batch_matmul", q.dtype, device)
    )


def _stages(device: Device, q: Spec, k: Spec, v: Spec, *_: Spec, **__: Any) -> tuple[Stage, ...]:
    heads = math.prod(map(max, q.shape[:-3], k.shape[:-3]))
    form = cube_format("batch_matmul", q.dtype, device)
    return attention_stage(device, k.shape[-2], heads), uncut_stage(
        device.soc, form, q.shape[-1], "the head"
    )


def _visible(
    shape: tuple[int, ...], first_query: Any, first_key: Any, queries: int, keys: int, causal: bool
) -> Array:
    """Which keys each query sees. The last query is aligned with the last key."""
    query, key = (lax.broadcasted_iota(I32, shape, len(shape) - axis) for axis in (2, 1))
    return key + first_key <= (query + first_query + keys - queries if causal else keys - 1)


def _rescaling(own_max: Array, new_max: Array) -> Array:
    """`exp(own_max - new_max)`, and 0 while nothing is visible."""
    return decay(own_max, jnp.where(new_max == -np.inf, 0, new_max))


def _kernel(
    plan: Plan,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    causal: bool,
) -> Array:
    device, (queries, keys) = plan.device, (q.shape[-2], k.shape[-2])
    if keys == 0:
        return jnp.zeros((), q.dtype)
    form = cube_format("batch_matmul", q.dtype, device)
    load, block = cube_load(device, form, q.dtype), device.soc.vector.attention_block
    blocks = cdiv(keys, block)
    blocks_per_span = min(blocks, (plan.order.span or keys) // block)
    k, v = (pad_axis(x, -2, blocks * block) for x in (k, v))
    if mask is not None:
        bias = jnp.where(mask, np.float32(0), -np.inf) if mask.dtype == BOOL else load_term(mask)
        mask = pad_axis(jnp.broadcast_to(bias, (*bias.shape[:-1], keys)), -1, blocks * block)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask) if x is not None))
    chunk = cdiv(queries, cdiv(queries, _QUERIES_AT_ONCE))

    def add_block(
        first_query: Array, number: Array, state: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        old_max, weight, values = state
        block_of = functools.partial(
            lax.dynamic_slice_in_dim, start_index=number * block, slice_size=block
        )
        chunk_of = functools.partial(
            lax.dynamic_slice_in_dim, start_index=first_query, slice_size=chunk, axis=-2
        )
        scores = fused(
            "mul", contract(chunk_of(q), block_of(k, axis=-2), plan.stages[1], load, True), scale
        )
        visible = _visible(scores.shape[-2:], first_query, number * block, queries, keys, causal)
        if mask is not None:
            bias = block_of(mask if mask.shape[-2] == 1 else chunk_of(mask), axis=-1)
            scores, visible = fused("add", scores, bias), visible & (bias != -np.inf)
        scores = materialize(jnp.where(visible, scores, -np.inf))
        new_max = jnp.maximum(old_max, jnp.max(scores, -1, keepdims=True))
        weights, shrink = (
            materialize(_rescaling(scores, new_max)),
            materialize(_rescaling(old_max, new_max)),
        )
        block_weight = execute(weights, -1, sum_stage(device.at_level(0), block, 2**31, "").order)[
            ..., None
        ]
        product = contract(
            narrow(weights, q.dtype),
            block_of(v, axis=-2),
            uncut_stage(device.soc, form, block),
            load,
        )
        return (
            new_max,
            add(fused("mul", weight, shrink), block_weight),
            add(fused("mul", values, shrink), product),
        )

    def attend(first_query: Array) -> Array:
        def span_state(first: Array) -> tuple[Array, Array, Array]:
            rows = jnp.zeros((*batch, chunk, 1), F32)
            empty = rows - np.inf, rows, jnp.zeros((*batch, chunk, v.shape[-1]), F32)
            last = jnp.minimum(first + blocks_per_span, blocks)
            return lax.fori_loop(first, last, functools.partial(add_block, first_query), empty)

        maxima, weights, values = lax.map(span_state, jnp.arange(0, blocks, blocks_per_span))
        shrink = materialize(_rescaling(maxima, jnp.max(maxima, 0)))
        weight, value = (
            merge(fused("mul", partial, shrink), 0, "chain") for partial in (weights, values)
        )
        return jnp.where(weight == 0, 0, load_term(fused("div", value, weight)))

    # The last chunk is shifted back to fit; `rows` picks each query from the chunk that owns it.
    firsts = np.minimum(np.arange(0, queries, chunk), queries - chunk)
    results = jnp.moveaxis(lax.map(attend, firsts), 0, -3).reshape(*batch, -1, v.shape[-1])
    owner = np.arange(queries) // chunk
    rows = owner * chunk + np.arange(queries) - firsts[owner]
    return finish(plan, results if len(firsts) * chunk == queries else results[..., rows, :])


# q[..., kv heads, group, queries, D], k and v[..., kv heads, 1, keys, D], and maybe a mask.
def _mixes(*specs: Spec, causal: bool, **_: Any) -> Sequence[tuple[int, ...]]:
    return [(-2, -1) if causal else (-1,), (-2, -1), (-2,), (-1,)][: len(specs)]


attention_p = Op("attention", check=_check, kernel=_kernel, stages=_stages, mixes=_mixes)


@attention_p.define_jvp
def _jvp(
    launch: Launch, result: Array, operands: Any, tangents: Any, *, scale: float, causal: bool
) -> Array:
    """The derivative of the unfused form: the order of the backward kernel is not published."""
    (q, k, v, *mask), (dq, dk, dv, *dmask) = operands, tangents
    mul = functools.partial(compute, launch, "mul")

    def product(a: Array | None, b: Array | None, transposed: bool) -> Any:
        if a is None or b is None:
            return None
        return matmul_p(launch, cast(launch, a, q.dtype), b, transposed=transposed, dtype=F32)

    scores = mul(product(q, k, True), scale)
    visible = _visible(scores.shape, 0, 0, q.shape[-2], k.shape[-2], causal)
    if mask and mask[0].dtype == BOOL:
        visible &= mask[0]
    elif mask:
        scores, visible = (
            compute(launch, "add", scores, cast(launch, mask[0], F32)),
            visible & (mask[0] != -np.inf),
        )
    lowest = np.finfo(F32).min  # Not -inf, so that a row with nothing visible stays finite.
    weights = jnp.where(
        visible, softmax_p(launch, jnp.where(visible, scores, lowest), name="softmax", axis=-1), 0
    )
    dscores = [mul(t, scale) for t in (product(dq, k, True), product(q, dk, True)) if t is not None]
    dscores += [t for t in dmask if t is not None]
    dweights = None
    if dscores:
        moved = total(launch, weights, *dscores)
        dweights = mul(
            compute(launch, "sub", moved, reduce(launch, mul(moved, weights), [-1])), weights
        )
    return total(launch, result, product(dweights, v, False), product(weights, dv, False))


def _attention(
    launch: Launch, q: Array, k: Array, v: Array, mask: Array | None, *, causal: bool, scale: Any
) -> Array:
    shapes = ", ".join(str(Spec.of(x)) for x in (q, k, v))
    if (
        not 2 <= q.ndim == k.ndim == v.ndim
        or q.shape[-1] != k.shape[-1]
        or k.shape[:-1] != v.shape[:-1]
    ):
        raise ArgumentError(
            f"attention needs q, k and v laid out as [..., heads, tokens, size], but got {shapes}."
        )
    rank = max(q.ndim, 3)
    heads, kv_heads = (with_rank(x, rank).shape[-3] for x in (q, k))
    if kv_heads == 0 or heads % kv_heads:
        raise ArgumentError(
            f"attention of {shapes}: {heads} query heads cannot share {kv_heads} key-value heads. "
            "The layout is [..., heads, tokens, size]."
        )
    scores = (*broadcast(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], k.shape[-2])
    if mask is not None and broadcast(mask.shape, scores) != scores:
        raise ArgumentError(
            f"The mask {Spec.of(mask)} does not broadcast to the scores' shape {scores}."
        )
    if mask is not None and mask.dtype != BOOL:
        require_modelled(mask.dtype)

    def grouped(x: Array) -> Array:
        *batch, own_heads, rows, columns = with_rank(x, rank).shape
        groups = (1, 1) if own_heads == 1 else (kv_heads, own_heads // kv_heads)
        return lax.reshape(x, (*batch, *groups, rows, columns))

    if not isinstance(scale, int | float | np.floating | None):
        raise ArgumentError(f"scale={scale!r} must be a number.")
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    result = attention_p(
        launch, *(grouped(x) for x in (q, k, v, mask) if x is not None), scale=scale, causal=causal
    )
    return lax.reshape(result, (*scores[:-1], v.shape[-1]))


def attention(
    q: chex.Array,
    k: chex.Array,
    v: chex.Array,
    *,
    device: Device,
    mask: chex.Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(q @ k.T * scale + mask) @ v`, laid out as `[..., heads, tokens, size]`.

    Keys go by in blocks of 128 with a running maximum. Below level 3 they are first shared among the
    cores that the batch leaves free; at level 3 the cut depends on their count alone.

    Args:
        k, v: may have fewer heads than `q`; consecutive query heads then share one.
        mask: broadcasts to `[..., heads, queries, keys]`. True keeps a key; floats are added to the
            scores. A query that sees no key gives zeros.
        causal: the last query sees every key, so a chunk of queries can follow a cache.
        scale: `1 / sqrt(size)` by default.
    """
    return launch_op(_attention, device, None, q, k, v, mask, causal=bool(causal), scale=scale)
