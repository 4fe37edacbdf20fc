"""Attention's forward kernel: an online softmax over blocks of keys.

The running maximum is known for every block once the scores are. So all blocks are computed side by
side, and only their short merge runs in order.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BOOL, F32, I32, Spec
from .._numerics.elementwise import decay, fused
from .._numerics.rounding import narrow, past_ties, pin, to_float32
from .._order.additions import add, load_term, loaded
from .._order.axes import pad_axis, split_axis
from .._order.cube import contract
from .._order.form import Cut, even_slices, refusal
from .._order.hints import materialize
from .._order.order import cdiv, round_up
from .._order.platform import on_cpu
from .._order.row_blocks import fill_rows, own_rows
from .._order.vector import merge, sum_axis
from .._plan.attention import cuts_by_count, span_of_share
from .._plan.cube import cube_format
from .._plan.plan import Plan
from ._kernels import cube_load, finish

# These bound the memory, unless that leaves too few queries.
_SCORES_IN_CACHE = 2**20
_SCORES_ON_A_GPU = 2**26
_FEWEST_QUERIES = 64
_BLOCKS_IN_A_KERNEL = 32


class Visibility(NamedTuple):
    """Which keys a query sees, beside what a mask says.

    Attributes:
        before, after: how far from its own place; None is any distance.
        from_start: whether the first query's place is the first key, and not the last's the last.
        averages: whether a hidden score is the lowest finite one, so that a query that sees no key
            gives the mean of the values, and not zeros.
    """

    before: int | None = None
    after: int | None = None
    from_start: bool = False
    averages: bool = False

    def within_window(self, query: Array, key: Array, lengths: tuple[Array | int, ...]) -> Array:
        """`lengths` are the sequence's numbers of queries and of keys."""
        distance = key - query - (0 if self.from_start else lengths[1] - lengths[0])
        visible = jnp.ones((1,) * distance.ndim, BOOL)
        if self.before is not None:
            visible &= distance >= -self.before
        if self.after is not None:
            visible &= distance <= self.after
        return visible


class _Partial(NamedTuple):
    """For each query, over some keys: the largest score, and two sums scaled to it."""

    top: Array
    weight: Array
    value: Array


def _rescaling(own_top: Array, new_top: Array) -> Array:
    """`exp(own_top - new_top)`, and 0 while nothing is visible."""
    return materialize(decay(own_top, jnp.where(new_top == -np.inf, 0, new_top)))


class _Slots(NamedTuple):
    """Lays the keys out as `[spans, blocks, block]`. Blocks count from the start of their span.

    Attributes:
        span: the keys in a span: a number, or one for each sequence.
    """

    spans: int
    blocks: int
    block: int
    span: Array | int

    def key_numbers(self) -> tuple[Array, Array]:
        """Of each slot, as `[spans, blocks, 1, block]`, and whether it lies inside its span."""
        shape = (self.spans, self.blocks, 1, self.block)
        span, block, _, place = (lax.broadcasted_iota(I32, shape, axis) for axis in range(4))
        in_span = block * self.block + place
        return span * self.span + in_span, in_span < self.span

    def arrange(self, x: Array) -> Array:
        """`x[..., keys, D]` as `[..., spans, blocks, block, D]`, with zeros in the spare slots."""
        if isinstance(self.span, int):
            in_spans = split_axis(x, -2, self.span)
            return split_axis(pad_axis(in_spans, -2, self.blocks * self.block), -2, self.block)
        numbers, inside = self.key_numbers()
        wanted = jnp.where(inside, numbers, x.shape[-2]).reshape(*numbers.shape[:-4], -1, 1)
        taken = jnp.take_along_axis(x, wanted, -2, mode="fill", fill_value=0)
        return taken.reshape(*taken.shape[:-2], self.spans, self.blocks, self.block, -1)


def _slots(plan: Plan, own_counts: Array | None) -> _Slots:
    """With `own_counts`, each sequence is cut as if it were alone."""
    over_keys, block = plan.stages[0], plan.stages[-1].terms
    span = even_slices("attention", over_keys.form)
    if span.lanes > 1 or (isinstance(over_keys.form, Cut) and over_keys.form.merge != "chain"):
        raise refusal("attention", over_keys.form)
    keys, blocks = over_keys.terms, cdiv(span.terms, block)
    if own_counts is None:
        return _Slots(cdiv(keys, span.terms), blocks, block, span.terms)
    soc = plan.device.soc
    shares = soc.vector.attention_spans
    return _Slots(
        min(shares, cdiv(keys, block)), blocks, block, span_of_share(soc, own_counts, shares)
    )


def _merged(blocks: _Partial) -> _Partial:
    """Merges `[..., spans, blocks, queries, 1 or D]`. Each block is scaled to its running top."""
    by_block = _Partial(*(jnp.moveaxis(each, -3, 0) for each in blocks))

    def add_block(so_far: _Partial, block: _Partial) -> tuple[_Partial, None]:
        shrink = _rescaling(so_far.top, block.top)
        weight = add(fused("mul", so_far.weight, shrink), block.weight)
        return _Partial(
            block.top, weight, add(fused("mul", so_far.value, shrink), block.value)
        ), None

    spans = _Partial(*(each[0] for each in by_block))
    if len(by_block.top) > 1:
        later = _Partial(*(each[1:] for each in by_block))
        spans, _ = lax.scan(add_block, spans, later, unroll=1 if on_cpu() else _BLOCKS_IN_A_KERNEL)
    if spans.top.shape[-3] == 1:
        return _Partial(*(each[..., 0, :, :] for each in spans))
    top = jnp.max(spans.top, -3, keepdims=True)
    shrink = _rescaling(spans.top, top)
    weight, value = (merge(fused("mul", each, shrink), -3, "chain") for each in spans[1:])
    return _Partial(top[..., 0, :, :], weight, value)


class Options(NamedTuple):
    """Those of the op that its kernel reads.

    Attributes:
        training: whether it is the training kernel, and not the inference one.
        with_statistics: give float32, with each query's largest score and sum after its result.
    """

    scale: float
    visibility: Visibility
    training: bool
    with_statistics: bool = False


def attend(
    plan: Plan,
    options: Options,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    lengths: Array | None,
) -> Array:
    """`lengths[..., 1, 2]` are each sequence's numbers of queries and keys. There is a key."""
    _, over_head, block_weights, block_values = plan.stages
    load = cube_load(plan.device, cube_format("batch_matmul", q.dtype, plan.device), q.dtype)
    to_be_narrowed = past_ties if options.training and q.dtype != F32 else loaded
    hidden = np.finfo(F32).min if options.visibility.averages else F32.type(-np.inf)
    queries, keys = q.shape[-2], k.shape[-2]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask, lengths) if x is not None))

    # From here on, arrays are [*batch, spans, blocks, queries, block].
    counts: tuple[Array | int, ...] = (queries, keys)
    own_counts = None
    if lengths is not None:
        counts = tuple(jnp.split(lengths[..., None, None, :, :], 2, -1))
        own_counts = (
            jnp.maximum(counts[1], 1) if cuts_by_count(plan.device, options.training) else None
        )
    slots = _slots(plan, own_counts)
    key_numbers, inside = slots.key_numbers()
    present = inside & (key_numbers < counts[1])
    k, v = slots.arrange(k), slots.arrange(v)
    if lengths is not None:  # Beyond a sequence, a cache may hold anything.
        v = jnp.where(present.mT, v, 0)

    def over_chunk(chunk: int, first: Array) -> Array:
        products = contract(
            own_rows(q, first, chunk)[..., None, None, :, :], k, over_head, load, True
        )
        scores = fused("mul", products, options.scale)
        query_numbers = first + lax.iota(I32, chunk)[:, None]
        visible = options.visibility.within_window(query_numbers, key_numbers, counts)
        if mask is not None:
            rows = own_rows(mask, first, chunk)
            rows = slots.arrange(jnp.broadcast_to(rows, (*rows.shape[:-1], keys)).mT).mT
            if mask.dtype != BOOL:
                scores = fused("add", scores, load_term(rows))
            visible &= rows if mask.dtype == BOOL else rows != -np.inf
        scores = materialize(jnp.where(present, jnp.where(visible, scores, hidden), -np.inf))

        top = materialize(lax.cummax(jnp.max(scores, -1, keepdims=True), scores.ndim - 3))
        weights = _rescaling(scores, top)
        weight = sum_axis(weights, -1, block_weights.form, load=loaded)[..., None]
        value = contract(narrow(to_be_narrowed(weights), q.dtype), v, block_values, load)
        total = _merged(_Partial(top, weight, value))
        mean = to_be_narrowed(load_term(fused("div", total.value, total.weight)))
        result = jnp.where(total.weight == 0, 0, mean)
        if not options.with_statistics:
            return finish(plan, result)
        statistics = [jnp.broadcast_to(pin(each), (*result.shape[:-1], 1)) for each in total[:2]]
        return jnp.concatenate([to_float32(narrow(result, q.dtype)), *statistics], -1)

    scores_at_once = _SCORES_IN_CACHE if on_cpu() else _SCORES_ON_A_GPU
    most = max(_FEWEST_QUERIES, scores_at_once // (math.prod(batch) * keys))
    chunk = min(queries, round_up(cdiv(queries, cdiv(queries, most)), 2))
    result = Spec((*batch, *plan.output.shape[-2:]), plan.output.dtype)
    return fill_rows(functools.partial(over_chunk, chunk), result, chunk)
