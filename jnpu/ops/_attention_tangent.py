"""The derivative of unfused attention. The backward kernel's own order is not published."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import BOOL, F32, I32
from .._order.order import cdiv
from ._attention_kernel import Options
from ._elementwise import add_tangents, cast, compute
from ._matmul import Matmul
from ._op import Context
from ._softmax import Softmax
from ._sum import sum_over

QUERIES_AT_ONCE = 512

Inputs = dict[str, Array]
"""Some of "q", "k", "v", "mask" and "lengths"."""

_BY_QUERY = ("q", "mask")


def _weights(
    context: Context, options: Options, scores: Array, x: Inputs, first: Any, queries: int
) -> Array:
    """`scores` are those of some of the `queries`, from the `first` on."""
    query, key = (lax.broadcasted_iota(I32, scores.shape, scores.ndim + axis) for axis in (-2, -1))
    counts = jnp.split(x["lengths"], 2, -1) if "lengths" in x else (queries, scores.shape[-1])
    present = key < counts[1]
    visible = present & options.visibility.within_window(query + first, key, tuple(counts))
    mask = x.get("mask")
    if mask is not None and mask.dtype == BOOL:
        visible &= mask
    elif mask is not None:
        scores = compute(context, "add", scores, cast(context, mask, F32))
        visible &= mask != -np.inf
    lowest = np.finfo(F32).min  # Not -inf, so that a row with nothing visible stays finite.
    softmax = Softmax("softmax", -1, in_attention_backward=True)
    weights = softmax(context, jnp.where(visible, scores, lowest))
    return jnp.where(present if options.visibility.averages else visible, weights, 0)


def _of_some_queries(
    context: Context, options: Options, queries: int, first: Any, x: Inputs, moved: Inputs
) -> Array:
    """In float32."""
    dtype = x["q"].dtype
    mul = functools.partial(compute, context, "mul")

    def product(a: Array, b: Array, transposed: bool) -> Array:
        return Matmul(transposed, F32)(context, cast(context, a, dtype), cast(context, b, dtype))

    def scores_of(a: Array, b: Array) -> Array:
        return mul(product(a, b, transposed=True), options.scale)

    weights = _weights(context, options, scores_of(x["q"], x["k"]), x, first, queries)
    pairs = (moved.get("q"), x["k"]), (x["q"], moved.get("k"))
    dscores = [scores_of(a, b) for a, b in pairs if a is not None and b is not None]
    if "mask" in moved:
        dscores.append(moved["mask"])
    terms = []
    if dscores:
        change = add_tangents(context, weights, *dscores)
        centred = compute(context, "sub", change, sum_over(context, mul(change, weights), [-1]))
        terms.append(product(mul(centred, weights), x["v"], transposed=False))
    if "v" in moved:
        terms.append(product(weights, moved["v"], transposed=False))
    return functools.reduce(functools.partial(compute, context, "add"), terms)


def attention_tangent(context: Context, options: Options, x: Inputs, moved: Inputs) -> Array:
    """Queries go by in chunks, which a backward pass computes again. So its memory is linear."""
    queries = x["q"].shape[-2]
    tangent_of = functools.partial(_of_some_queries, context, options, queries)
    if queries <= QUERIES_AT_ONCE:
        return tangent_of(0, x, moved)
    chunks = cdiv(queries, QUERIES_AT_ONCE)
    height = cdiv(queries, chunks)

    def in_chunks(arrays: Inputs) -> tuple[Inputs, Inputs]:
        """Those that have a row for each query, as `[chunks, ..., height, D]`, and the others."""
        cut, shared = {}, {}
        for name, array in arrays.items():
            if name in _BY_QUERY and array.shape[-2] > 1:
                widths = [(0, 0)] * (array.ndim - 2) + [(0, chunks * height - queries), (0, 0)]
                shape = (*array.shape[:-2], chunks, height, array.shape[-1])
                cut[name] = jnp.moveaxis(jnp.pad(array, widths).reshape(shape), -3, 0)
            else:
                shared[name] = array
        return cut, shared

    (cut, shared), (moved_cut, moved_shared) = in_chunks(x), in_chunks(moved)
    # The chunks' parts of these gradients are added in float32.
    moved_shared = {name: cast(context, each, F32) for name, each in moved_shared.items()}

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, Inputs, Inputs]) -> Array:
        first, own, own_moved = chunk
        return tangent_of(first, own | shared, own_moved | moved_shared)

    firsts = lax.iota(I32, chunks) * height
    tangent = jnp.moveaxis(lax.map(of_chunk, (firsts, cut, moved_cut)), 0, -3)
    return tangent.reshape(*tangent.shape[:-3], -1, tangent.shape[-1])[..., :queries, :]
