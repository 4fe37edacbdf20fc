"""One row times a matrix, on a CPU. Every window is summed first, in one pass over B."""

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import F64, U32
from .._numerics.rounding import bits, from_bits
from .additions import Load, step_sum
from .axes import pad_axis, split_axis
from .cube_layout import STRIP
from .cube_walk import WINDOW
from .hints import materialize, materialize_flat

# Sums that lie a multiple of this apart evict each other from cache.
_SAME_CACHE_SET = 64
# Up to this many of those are worth copying into the order in which they are added.
_WORTH_TURNING = 3 * 2**19


def _terms(b: Array, axis: int, depth: int) -> list[Array]:
    """Array `j` holds term `j` of each window in the first `depth` terms along the `axis`."""
    # XLA stores what more than 15 slices read. So half of them read B as another integer type.
    views = [from_bits(b, f"{kind}{b.dtype.itemsize}") for kind in "ui"]
    terms = []
    for term in range(WINDOW):
        view = views[0] if term < WINDOW // 2 else views[1]
        patterns = lax.slice_in_dim(view, term, depth, WINDOW, axis)
        terms.append(from_bits(patterns, b.dtype))
    return terms


def _of_whole_steps(a: Array, b: Array, step: int, load: Load, axis: int) -> Array:
    windows = split_axis(a.astype(F64), -1, WINDOW)
    by_term = materialize(jnp.moveaxis(windows, -1, 0))  # [terms, ..., 1, windows]
    is_transposed = axis == b.ndim - 1
    lefts = lax.unstack(by_term if is_transposed else by_term.mT, 0)
    rights = [load(term).astype(F64) for term in _terms(b, axis, a.shape[-1])]
    return step_sum([right * left for left, right in zip(lefts, rights)], step)


def _is_worth_turning(sums: Array) -> bool:
    *_, columns, windows = sums.shape
    return windows % _SAME_CACHE_SET == 0 and columns % STRIP == 0 and sums.size <= _WORTH_TURNING


def _turned(sums: Array) -> Array:
    """`sums.mT`, by strips, so that each is read from cache."""
    strips = materialize_flat(split_axis(materialize(sums), -2, STRIP).mT)
    return materialize_flat(jnp.swapaxes(strips, -2, -3)).reshape(sums.mT.shape)


def window_sums(a: Array, b: Array, step: int, load: Load, transposed: bool) -> tuple[Array, bool]:
    """`b`, with its K replaced by each window's part of a step, and whether it is still transposed.

    `a` is loaded already. A last axis holds each float64, as two words where that makes LLVM choose
    longer vectors.
    """
    axis = b.ndim - 1 if transposed else b.ndim - 2
    depth = a.shape[-1] // step * step
    parts = [_of_whole_steps(a[..., :depth], b, step, load, axis)] if depth else []
    if depth < a.shape[-1]:  # Padding only the short last step saves a copy of B.
        rest = lax.slice_in_dim(bits(b), depth, None, axis=axis)
        padded = from_bits(materialize(pad_axis(rest, axis, step)), b.dtype)
        parts.append(_of_whole_steps(pad_axis(a[..., depth:], -1, step), padded, step, load, axis))
    if transposed and len(parts) == 1 and _is_worth_turning(parts[0]):
        return _turned(parts[0])[..., None], False
    words = [materialize(from_bits(part, U32)) for part in parts]
    return lax.concatenate(words, axis), transposed
